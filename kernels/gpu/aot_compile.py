"""Compiles kernels for a GPU architecture without needing that GPU, and reports their resource usage.

Triton's interpreter accepts code that the compiler rejects, and does not model shared memory or registers. This module
must run in a process without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from . import launch

MAX_SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # per thread block, by compute capability
WARP_SIZE = 32
_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}


class KernelVariant(NamedTuple):
    """One specialization of a kernel."""

    case: str  # the key in tiles.json
    kernel: triton.JITFunction
    signature: dict[str, str]  # the Triton type of each parameter
    constants: dict[str, int | None]  # constexpr values, arguments that are None, `num_warps` and `num_stages`
    aligned_indices: list[int]  # of the arguments that are multiples of `launch.ALIGNMENT`


class ResourceUsage(NamedTuple):
    """The field names are columns of triton-resources.csv."""

    shared_bytes: int
    registers: int  # per thread
    spilled_bytes: int
    wgmma: bool  # whether the kernel uses Hopper's warpgroup matrix instructions


def collect_variants(workload: Callable[[], object]) -> list[KernelVariant]:
    """Returns the distinct variants that `workload` launches. No kernel runs, so its tensors may be on the CPU."""
    variants: list[KernelVariant] = []

    def record_variant(
        case_name: str,
        kernel: triton.JITFunction,
        _program_count: int,
        arguments: launch.KernelArguments,
        constants: dict[str, int],
    ) -> None:
        variant = _make_variant(case_name, kernel, arguments, constants)
        if variant not in variants:
            variants.append(variant)

    with launch.intercept_launches(record_variant):
        workload()
    return variants


def _make_variant(
    case_name: str, kernel: triton.JITFunction, arguments: launch.KernelArguments, constants: dict[str, int]
) -> KernelVariant:
    """Specializes `kernel` on the types and alignment of `arguments`. Scalar arguments are taken to be int32."""
    signature = dict.fromkeys(kernel.arg_names, "constexpr")
    all_constants: dict[str, int | None] = dict(constants)
    aligned_indices = []
    for index, (parameter, argument) in enumerate(zip(kernel.params, arguments, strict=False)):
        if argument is None:
            all_constants[parameter.name] = None
            continue
        if isinstance(argument, torch.Tensor):
            signature[parameter.name] = _POINTER_TYPES[argument.dtype]
            is_aligned = argument.data_ptr() % launch.ALIGNMENT == 0
        else:
            signature[parameter.name] = "i32"
            is_aligned = argument % launch.ALIGNMENT == 0
        if is_aligned and not parameter.do_not_specialize:
            aligned_indices.append(index)
    return KernelVariant(case_name, kernel, signature, all_constants, aligned_indices)


def compile_variant(variant: KernelVariant, architecture: int) -> ResourceUsage:
    """Compiles `variant` for the compute capability `architecture`, such as 90 for sm_90."""
    constants = dict(variant.constants)
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    options |= launch.get_compile_options(constants)
    attributes = {(index,): [["tt.divisibility", launch.ALIGNMENT]] for index in variant.aligned_indices}
    source = ASTSource(variant.kernel, variant.signature, constants, attributes)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, WARP_SIZE), options)
    register_count, stack_bytes = _read_cubin_usage(compiled.asm["cubin"])
    return ResourceUsage(
        shared_bytes=compiled.metadata.shared,
        registers=register_count,
        spilled_bytes=stack_bytes,  # the stack holds only spilled registers
        wgmma="wgmma" in compiled.asm["ptx"],
    )


def _read_cubin_usage(cubin: bytes) -> tuple[int, int]:
    """Returns the register count and the stack size in bytes, both per thread, as cuobjdump reports them."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        cubin_path = Path(temporary_directory) / "kernel.cubin"
        cubin_path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(cubin_path)]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    register_count, stack_bytes = re.findall(r"REG:(\d+) STACK:(\d+)", report)[0]
    return int(register_count), int(stack_bytes)

"""Launches every Triton kernel, with tile sizes from tiles.json and less host overhead than Triton's own dispatch.

`radioformer bench --tune` tunes the sizes ahead of time, so no call autotunes. The file maps each launch case to its
"default" sizes, which fit every GPU from sm_80 on, and to overrides for specific architectures.
"""

import functools
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from radioformer_fast.kernels.extension import call_on_device
from radioformer_fast.kernels.self_check import suspend_checks

TILES_FILE = Path(__file__).with_name("tiles.json")
MAX_SAVED_LAUNCHES = 1024
ALIGNMENT = 16  # Triton specializes a kernel on whether each address and each integer is a multiple of this

TileConfig = dict[str, int]
KernelArguments = tuple[Tensor | int | float | None, ...]
# Takes the case name, the kernel, the program count, the arguments, and the constants including the tile sizes.
Interceptor = Callable[[str, triton.JITFunction, int, KernelArguments, dict[str, int]], None]


class _CompiledVariant(NamedTuple):
    """One specialization of a kernel, and the values of its constexpr parameters in declaration order."""

    kernel: CompiledKernel
    constant_values: list[object]

    def enqueue(self, program_count: int, values: list[object], stream: int) -> None:
        """Launches on `stream`. `values` holds all arguments and constants, with addresses in place of tensors."""
        kernel = self.kernel
        if getattr(_runtime_knobs.launch_enter_hook, "calls", _runtime_knobs.launch_enter_hook):
            kernel[program_count, 1, 1](*values, stream=stream)  # runs the hooks that a profiler has registered
        else:
            kernel.run(program_count, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *values)


class _SavedLaunch(NamedTuple):
    """A launch that `repeat_launch` can repeat with other tensor addresses."""

    variant: _CompiledVariant
    device_index: int
    program_count: int
    values: list[object]
    tensor_indices: list[int]  # of the arguments that are tensors or None


_runtime_knobs = triton.knobs.runtime
_interceptors: list[Interceptor] = []
_variants: dict[tuple[object, ...], _CompiledVariant] = {}
_saved_launches: dict[Hashable, _SavedLaunch] = {}


class KernelLauncher:
    """Launches a kernel on the current stream, with the tile sizes that tiles.json gives `case_name` on `device`.

    launch_key: if not None, the key under which `repeat_launch` finds this launch.
    """

    def __init__(self, case_name: str, device: torch.device, launch_key: Hashable = None) -> None:
        self.case_name = case_name
        self.tile_config = load_tile_configs(device)[case_name]
        self.launch_key = launch_key

    def count_tiles(self, row_count: int, block_name: str = "BLOCK_M") -> int:
        """Returns the number of tiles of size `block_name` that cover `row_count` rows, and at least 1."""
        return max(-(-row_count // self.tile_config[block_name]), 1)

    def launch(
        self, kernel: triton.JITFunction, program_count: int, *arguments: Tensor | float | None, **constants: int
    ) -> None:
        """Launches a 1-D grid of `program_count` programs. The tile sizes are added to `constants`."""
        constants |= self.tile_config
        if _interceptors:
            _interceptors[-1](self.case_name, kernel, program_count, arguments, constants)
        elif program_count:
            launch_kernel(kernel, program_count, arguments, constants, self.launch_key)


@functools.cache
def load_tile_configs(device: torch.device) -> dict[str, TileConfig]:
    """Returns each case's tile sizes on `device`. All launches share the result, so changing it affects them."""
    configs_by_architecture = json.loads(TILES_FILE.read_text())
    return configs_by_architecture["default"] | configs_by_architecture.get(get_architecture(device), {})


def get_architecture(device: torch.device) -> str:
    """Returns the key of `device` in tiles.json, such as "sm_90"."""
    if device.type != "cuda":
        return "cpu"
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def get_compile_options(constants: Mapping[str, object]) -> dict[str, bool]:
    return {"enable_fp_fusion": True, "launch_pdl": bool(constants.get("USE_PDL"))}


@contextmanager
def intercept_launches(interceptor: Interceptor) -> Iterator[None]:
    """Makes each launch call `interceptor` instead of `launch_kernel`, for ahead-of-time compilation and tuning."""
    _interceptors.append(interceptor)
    _saved_launches.clear()  # they would bypass the interceptor, and the tile sizes may change
    try:
        with suspend_checks():
            yield
    finally:
        _interceptors.pop()


def launch_kernel(
    kernel: triton.JITFunction,
    program_count: int,
    arguments: KernelArguments,
    constants: dict[str, int],
    launch_key: Hashable = None,
) -> None:
    """Launches `kernel` on the device of `arguments[0]`, which must be a tensor.

    Only a variant's first launch goes through Triton's dispatch, which is slow.
    launch_key: a key for `repeat_launch`. It must determine everything about this launch except the tensors' addresses.
    """
    device_index = arguments[0].get_device()  # type: ignore[union-attr]
    if device_index < 0:  # Triton's interpreter
        kernel[(program_count,)](*arguments, **constants)
        return

    # The key holds every property of the arguments that Triton may specialize on. This loop is on the path of
    # every launch, so it uses exact type tests, which are fast but do not narrow the type for mypy.
    key_parts: list[object] = [kernel.fn, device_index, *constants.values()]
    values: list[object] = []
    is_aligned = True
    for argument in arguments:
        if type(argument) is int:
            # One integer encodes divisibility, equality to 1, and the bits that do not fit int32.
            key_parts.append((argument % ALIGNMENT == 0) + 2 * (argument == 1) + 4 * (argument >> 31))
            values.append(argument)
        elif argument is None or type(argument) is float:
            key_parts.append(type(argument))
            values.append(argument)
        else:
            address = argument.data_ptr()  # type: ignore[union-attr]
            key_parts += (argument.dtype, address % ALIGNMENT)  # type: ignore[union-attr]
            values.append(address)
            if address % ALIGNMENT:
                is_aligned = False
    variant_key = tuple(key_parts)

    variant = _variants.get(variant_key)
    if variant is None:
        _variants[variant_key] = _compile_and_launch(kernel, program_count, arguments, constants, device_index)
        return
    values += variant.constant_values
    call_on_device(device_index, variant.enqueue, program_count, values)
    if launch_key is not None and is_aligned:
        if len(_saved_launches) >= MAX_SAVED_LAUNCHES:
            _saved_launches.clear()
        tensor_indices = [index for index, argument in enumerate(arguments) if type(argument) not in (int, float)]
        _saved_launches[launch_key] = _SavedLaunch(variant, device_index, program_count, values, tensor_indices)


def _compile_and_launch(
    kernel: triton.JITFunction,
    program_count: int,
    arguments: KernelArguments,
    constants: dict[str, int],
    device_index: int,
) -> _CompiledVariant:
    """Launches through Triton's dispatch, and returns the variant that it selected."""
    with torch.cuda.device(device_index):
        compiled = kernel[(program_count,)](*arguments, **constants, **get_compile_options(constants))
    constant_names = kernel.arg_names[len(arguments) :]
    return _CompiledVariant(compiled, [constants[name] for name in constant_names])


def repeat_launch(launch_key: Hashable, tensors: Sequence[Tensor | None]) -> bool:
    """Repeats the launch saved under `launch_key` on `tensors`, which are in the order of the kernel's parameters.

    Returns False, and launches nothing, if no such launch is saved or a tensor is misaligned.
    """
    saved_launch = _saved_launches.get(launch_key)
    if saved_launch is None:
        return False
    variant, device_index, program_count, saved_values, tensor_indices = saved_launch
    values = saved_values.copy()
    for index, tensor in zip(tensor_indices, tensors, strict=True):
        if tensor is not None:
            address = tensor.data_ptr()
            if address % ALIGNMENT:
                return False
            values[index] = address
    call_on_device(device_index, variant.enqueue, program_count, values)
    return True


@triton.jit
def wait_for_previous_kernel(USE_PDL: tl.constexpr) -> None:
    """Waits for the previous kernel's results, and lets the next kernel start.

    With programmatic dependent launch (USE_PDL, sm_90 and newer), a kernel starts before the previous one has ended.
    """
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

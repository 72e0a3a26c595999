"""Selects the build of the csrc/cpu kernels for this processor's instruction set."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

import torch

from radioformer_fast.kernels import extension
from radioformer_fast.kernels.varlen import VarlenLayout

if TYPE_CHECKING:
    from radioformer_fast._C import CpuKernelTable as CpuKernelTable

# The arithmetic of avx512_bf16, the least accurate build, in AVX2 instructions. It is slow, and never the default.
EMULATED_ISA = "avx2_emulated"
NULL_HEAD_TENSOR_VIEW = (0, 0, False)


@functools.cache
def get_builds() -> dict[str, CpuKernelTable]:
    """Returns the builds that this processor can run, by instruction set name, fastest first."""
    if extension.get_unavailable_reason():
        return {}
    return {build.name: build for build in extension.bindings.list_cpu_kernel_tables()}


def get_unavailable_reason() -> str | None:
    """Returns why the CPU backend cannot run, or None if it can."""
    if get_builds():
        return None
    return (
        extension.get_unavailable_reason() or "it needs an x86-64 processor with AVX2, and a build by GCC 11 or newer"
    )


def get_kernels() -> CpuKernelTable:
    """Returns the build that the environment variable RADIOFORMER_ISA names, or by default the fastest."""
    builds = get_builds()
    name = os.environ.get("RADIOFORMER_ISA") or next(iter(builds))
    if name not in builds:
        raise ValueError(f"RADIOFORMER_ISA must be one of {', '.join(builds)} on this processor, not {name!r}")
    return builds[name]


def check_model_dimensions(**dimensions: int) -> None:
    """Raises ValueError unless each of `dimensions` equals the one that the fused kernels were compiled for."""
    for name, actual in dimensions.items():
        expected = extension.bindings.MODEL_DIMENSIONS[name]
        if actual != expected:
            raise ValueError(
                f"the CPU kernels were compiled for {name}={expected}, but the model has {name}={actual}; "
                'use backend="reference"'
            )


def to_native_layout(layout: VarlenLayout) -> tuple[int, int, int]:
    """Returns the fields of `VarlenLayout` in csrc/cpu/kernel_params.h."""
    return layout.sequence_count, layout.max_seqlen, 0 if layout.cu_seqlens is None else layout.cu_seqlens.data_ptr()


def to_head_tensor_view(tensor: torch.Tensor) -> tuple[int, int, bool]:
    """Returns the fields of `HeadTensorView` in csrc/cpu/kernel_params.h, for fp32 or bf16 with contiguous rows."""
    return tensor.data_ptr(), tensor.stride(0), tensor.dtype == torch.bfloat16

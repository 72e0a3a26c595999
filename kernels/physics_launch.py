"""Launches the physics kernels of csrc/physics/kernel_table.h."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import cpu, extension

if TYPE_CHECKING:
    from radioformer_fast._C import PhysicsKernelTable, _PhysicsKernelParams


def launch_kernel(params: _PhysicsKernelParams, device: torch.device) -> None:
    """Runs the kernel of `params`, whose tensors are on `device`. On a GPU, enqueues it on the current stream."""
    if device.type == "cpu":
        params.launch(get_cpu_kernel_table(), None)
    else:
        extension.call_on_device(device.index, params.launch, extension.bindings.cuda_physics_kernels)


def to_batched(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """Returns a `Batched` of csrc/common/thread_group.h: a tensor whose maps are contiguous, and their stride.

    tensor: (map_count, ...), or (1, ...) if all maps share it.
    """
    if tensor is None:
        return None, 0
    if not tensor[0].is_contiguous():
        tensor = tensor.contiguous()
    return tensor, tensor.stride(0) if len(tensor) > 1 else 0


def list_active_maps(map_count: int, active: Tensor | None) -> list[int]:
    """Returns the indices where `active`, (map_count,) bool, is True, or all for None. Synchronizes with a GPU."""
    return list(range(map_count)) if active is None else active.nonzero()[:, 0].tolist()


def get_cpu_kernel_table() -> PhysicsKernelTable:
    """Returns the SIMD build of the physics kernels, or the scalar build if the processor supports none."""
    return cpu.get_kernels().physics_kernels if cpu.get_builds() else extension.bindings.scalar_physics_kernels

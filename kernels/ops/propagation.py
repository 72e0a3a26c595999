"""Path loss by the dominant-path model."""

import torch
from torch import Tensor

from radioformer_fast.kernels import extension, physics_launch
from radioformer_fast.kernels.reference import propagation as propagation_reference

MAX_SIDE_LENGTH = 4096  # a pixel's packed state has 12 bits for a row or a column


def to_occupancy_image(free_probability: Tensor) -> Tensor:
    """Converts each pixel's probability of being free to the uint8 `occupancy` of `compute_path_loss`."""
    return free_probability.mul(-255).add_(255.5).byte()


def compute_path_loss(
    occupancy: Tensor,
    sources: Tensor,
    path_loss_params: Tensor,
    *,
    active: Tensor | None = None,
    extend_into_walls: bool = True,
    sweep_count: int = 14,
    backend: str = "auto",
) -> Tensor:
    """Returns the loss from each of T sources in dB relative to 1 m: (T, H, W) fp32, on the device of `occupancy`.

    occupancy: (H, W) uint8, each pixel's probability of being a building × 255; or (n, H, W), each image for T / n
        consecutive sources.
    sources: (T, 3) row and col on the map, and 1 if the source is on a roof.
    path_loss_params: (T, 14), each row from `PathLossParams.to_kernel_row`.
    active: (T,) bool on the device of `occupancy`. A source where it is False is skipped, and its loss is
        uninitialized.
    extend_into_walls: if True, a building pixel with free neighbors takes their minimum loss. Every other building
        pixel has the loss on its roof.
    sweep_count: from 12, which reach every pixel, to 29. More than 14 change almost nothing.

    The CUDA kernel can be captured in a CUDA graph if `sources` and `path_loss_params` are on the device. It reads
    `active` on each replay.
    """
    device = occupancy.device
    source_count = len(sources)
    if active is not None and (active.dtype, active.shape, active.device) != (torch.bool, (source_count,), device):
        raise ValueError(
            f"active must be a bool tensor of shape ({source_count},) on {device}, "
            f"not {active.dtype} of shape {tuple(active.shape)} on {active.device}"
        )
    if backend == "auto" and occupancy.is_cuda and not extension.should_use_extension(backend, occupancy):
        # The extension's CPU kernel is far faster than the reference.
        return compute_path_loss(
            occupancy.cpu(),
            sources,
            path_loss_params,
            active=None if active is None else active.cpu(),
            extend_into_walls=extend_into_walls,
            sweep_count=sweep_count,
        ).to(device)
    height, width = occupancy.shape[-2:]
    images = occupancy.reshape(-1, height, width)
    if not extension.should_use_extension(backend, occupancy):
        return _run_reference(
            images, sources, path_loss_params, active, extend_into_walls=extend_into_walls, sweep_count=sweep_count
        ).to(device)
    path_loss_params = path_loss_params.to(device, torch.float32)
    loss = path_loss_params.new_empty(source_count, height, width)
    workspace = None
    if occupancy.is_cuda:
        workspace = loss.new_empty(source_count, extension.bindings.get_workspace_word_count(height, width))
    params = extension.bindings.PathLossKernelParams(
        images=images,
        sources=sources.to(device, torch.int32),
        path_loss_params=path_loss_params,
        active=active,
        source_count=source_count,
        sources_per_image=source_count // len(images),
        height=height,
        width=width,
        sweep_count=sweep_count,
        extend_into_walls=extend_into_walls,
        loss=loss,
        workspace=workspace,
    )
    physics_launch.launch_kernel(params, device)
    return loss


def _run_reference(
    images: Tensor,
    sources: Tensor,
    path_loss_params: Tensor,
    active: Tensor | None,
    *,
    extend_into_walls: bool,
    sweep_count: int,
) -> Tensor:
    """`compute_path_loss` in NumPy, on the CPU. images: (n, H, W)."""
    source_indices = torch.arange(len(sources), device="cpu")
    if active is not None:
        source_indices = source_indices[active.cpu()]
    image_indices = source_indices // (len(sources) // len(images))
    loss = torch.empty(len(sources), *images.shape[1:], dtype=torch.float32, device="cpu")
    for image_index in image_indices.unique():
        group_indices = source_indices[image_indices == image_index]
        group_loss = propagation_reference.compute_path_loss(
            images[image_index].numpy(force=True),
            sources[group_indices].numpy(force=True),
            path_loss_params[group_indices].float().numpy(force=True),
            extend_into_walls=extend_into_walls,
            sweep_count=sweep_count,
        )
        loss[group_indices] = torch.from_numpy(group_loss)
    return loss

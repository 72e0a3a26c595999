"""The paper's three point samplers, and gathering map values at points."""

import math
from typing import Protocol

import torch
from torch import Tensor

from radioformer_fast.kernels import extension
from radioformer_fast.kernels.reference import points as points_reference
from radioformer_fast.kernels.reference.points import UINT32_MASK, Box

SAMPLING_MODES = ("random", "constrained", "uniform")
MAX_SIDE_LENGTH = 1 << 15
BYTE_DTYPES = (torch.bool, torch.uint8, torch.int8)


def sample_points(
    buildings: Tensor,
    k: int,
    mode: str = "random",
    seed: int | Tensor = 0,
    region: Box | None = None,
    *,
    backend: str = "auto",
    check: bool = True,
) -> Tensor:
    """Samples k distinct free pixels from each map, and returns their row and col as (B, k, 2) int64.

    buildings: (B, H, W), non-zero at building pixels.
    mode: "random" samples from the whole map. "constrained" samples from `region`, which is (top, bottom, left,
        right) with the ends excluded, by default the central half of each side. "uniform" samples one pixel from
        each cell of a √k × √k grid; the point of a cell without a free pixel is a random free pixel of the map.
    seed: its low 32 bits determine the points, on every device and backend. It may be an int64 tensor on the device
        of `buildings`, which a CUDA graph can increment.
    check: if False, a map with fewer than k free pixels gets points of -1 instead of raising ValueError, and the call
        does not synchronize with a GPU.
    """
    if not isinstance(buildings, Tensor):
        raise _make_tensor_type_error("buildings", buildings)
    shape = buildings.shape
    if len(shape) != 3 or not (0 < shape[1] <= MAX_SIDE_LENGTH and 0 < shape[2] <= MAX_SIDE_LENGTH):
        raise ValueError(f"buildings must be (B, H, W) with sides of 1 to {MAX_SIDE_LENGTH}, not {tuple(shape)}")
    map_count, height, width = shape
    if not 1 <= k <= height * width:
        raise ValueError(f"k must be from 1 to the map's {height * width} pixels, not {k}")
    cells_per_side, box = _resolve_sampling_area(mode, k, region, height, width)
    if isinstance(seed, Tensor) and (seed.dtype != torch.int64 or seed.device != buildings.device or seed.ndim):
        seed = seed.to(buildings.device, torch.int64).reshape(())
    if extension.should_use_extension(backend, buildings):
        points, is_known_complete = _sample(buildings, k, cells_per_side, box, seed)
    else:
        points = points_reference.sample_points(buildings == 0, k, cells_per_side, box, seed)
        is_known_complete = False
    if check and not is_known_complete and map_count and points.min().item() < 0:
        map_index = int((points < 0).flatten(1).any(1).nonzero()[0])
        region_text = f" in region {box}" if mode == "constrained" else ""
        raise ValueError(f"map {map_index} has fewer than {k} free pixels{region_text}")
    return points


def gather_points(maps: Tensor, points: Tensor, *, backend: str = "auto", check: bool = True) -> Tensor:
    """Returns the value of each map at its points: (B, K), in the dtype of `maps`.

    maps: (B, H, W). points: (B, K, 2) integer row and col.
    check: if False, a point off the map gives 0 instead of raising ValueError, and the call does not synchronize with
        a GPU.
    """
    if not isinstance(maps, Tensor):
        raise _make_tensor_type_error("maps", maps)
    if not isinstance(points, Tensor):
        raise _make_tensor_type_error("points", points)
    maps_shape = maps.shape
    points_shape = points.shape
    if len(maps_shape) != 3 or len(points_shape) != 3 or points_shape[0] != maps_shape[0] or points_shape[2] != 2:
        raise ValueError(f"maps must be (B, H, W) and points (B, K, 2), not {tuple(maps.shape)}, {tuple(points.shape)}")
    points_dtype = points.dtype
    if points_dtype.is_floating_point or maps.dtype.is_complex:
        raise ValueError(f"points must be integers and maps real, not {points.dtype} and {maps.dtype}")
    if points.device != maps.device:
        raise ValueError(f"maps are on {maps.device} but points are on {points.device}")
    if points_dtype != torch.int64 or not points.is_contiguous():
        points = points.long().contiguous()
    if not extension.should_use_extension(backend, maps):
        values = points_reference.gather_points(maps, points)
        is_known_on_map = False
    elif maps.requires_grad and torch.is_grad_enabled():
        values, is_known_on_map = _GatherFunction.apply(maps, points)
    else:
        values, is_known_on_map = _gather(maps, points)
    if check and not is_known_on_map and not _are_on_map(points, maps_shape):
        raise ValueError(f"some points are off the {maps.shape[1]}×{maps.shape[2]} map")
    return values


def _make_tensor_type_error(parameter_name: str, value: object) -> TypeError:
    return TypeError(
        f"{parameter_name} must be a torch.Tensor, not {type(value).__name__}; convert it with torch.as_tensor"
    )


def _resolve_sampling_area(mode: str, k: int, region: Box | None, height: int, width: int) -> tuple[int, Box]:
    """Returns the grid's cells per side, which is 0 unless `mode` is "uniform", and the box to sample from."""
    if mode not in SAMPLING_MODES:
        raise ValueError(f"mode must be one of {', '.join(SAMPLING_MODES)}, not {mode!r}")
    if mode == "constrained":
        if region is None:
            region = (height // 4, height - height // 4, width // 4, width - width // 4)
        if len(region) != 4 or not (0 <= region[0] < region[1] <= height and 0 <= region[2] < region[3] <= width):
            raise ValueError(f"region must be (top, bottom, left, right) within {height}×{width}, not {region}")
        return 0, region
    if region is not None:
        raise ValueError(f'region applies to mode="constrained", not {mode!r}')
    cells_per_side = math.isqrt(k) if mode == "uniform" else 0
    if mode == "uniform" and (cells_per_side * cells_per_side != k or cells_per_side > min(height, width)):
        raise ValueError(f"uniform sampling needs a square k whose grid fits the map, not {k}")
    return cells_per_side, (0, height, 0, width)


def _sample(
    buildings: Tensor, point_count: int, cells_per_side: int, box: Box, seed: int | Tensor
) -> tuple[Tensor, bool]:
    """Runs the extension's sampler. Returns the points, and whether they are known to be complete."""
    map_count, height, width = buildings.shape
    # The kernel reads bytes. It reads a map that `expand` repeats without a copy.
    is_shared = buildings.stride()[0] == 0
    mask = buildings[:1] if is_shared else buildings
    if mask.dtype not in BYTE_DTYPES or not mask.is_contiguous():
        mask = mask.bool().contiguous()
    if isinstance(seed, Tensor):
        host_seed = 0
        seed_address = seed.data_ptr()
    else:
        host_seed = int(seed) & UINT32_MASK
        seed_address = 0
    points = mask.new_empty((map_count, point_count, 2), dtype=torch.int64)
    is_known_complete = extension.call_on_device(
        mask.get_device(),
        extension.bindings.sample_points,
        mask.data_ptr(),
        0 if is_shared else height * width,
        map_count,
        height,
        width,
        point_count,
        cells_per_side,
        box,
        host_seed,
        seed_address,
        points.data_ptr(),
    )
    return points, is_known_complete


def _gather(maps: Tensor, points: Tensor) -> tuple[Tensor, bool]:
    """Runs the extension's gather. Returns the values, and whether every point is known to be on the map."""
    map_count, height, width = maps.shape
    point_count = points.shape[1]
    values = maps.new_empty((map_count, point_count))
    is_known_on_map = extension.call_on_device(
        maps.get_device(),
        extension.bindings.gather_points,
        maps.data_ptr(),
        maps.stride(),
        maps.element_size(),
        map_count,
        height,
        width,
        point_count,
        points.data_ptr(),
        values.data_ptr(),
    )
    return values, is_known_on_map


def _are_on_map(points: Tensor, maps_shape: torch.Size) -> bool:
    """Checks the bounds of `points` with two kernel launches and one transfer to the host."""
    if points.numel() == 0:
        return True
    minima, maxima = torch.stack(points.view(-1, 2).aminmax(dim=0)).tolist()
    return min(minima) >= 0 and maxima[0] < maps_shape[1] and maxima[1] < maps_shape[2]


class _BackwardContext(Protocol):
    saved_tensors: tuple[Tensor, ...]


class _GatherFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, maps: Tensor, points: Tensor) -> tuple[Tensor, bool]:
        ctx.save_for_backward(maps, points)
        return _gather(maps, points)

    @staticmethod
    def backward(ctx: _BackwardContext, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        maps, points = ctx.saved_tensors
        flat_indices, on_map_mask = points_reference.compute_flat_indices(points, maps.shape)
        grad_maps = maps.new_zeros(maps.shape).flatten(1).scatter_add(1, flat_indices, grad_outputs[0] * on_map_mask)
        return grad_maps.view(maps.shape), None

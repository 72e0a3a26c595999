"""Point sampling and gathering in PyTorch. A seed gives the same points as in csrc/sampling/points.h."""

import itertools

import torch
from torch import Tensor

type Box = tuple[int, int, int, int]  # top, bottom, left, right, with the ends excluded

UINT32_MASK = 0xFFFFFFFF
FEISTEL_ROUND_COUNT = 8


def compute_flat_indices(points: Tensor, maps_shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Returns each point's index in its flattened map, or 0 if it is off the map, and whether it is on the map."""
    height, width = maps_shape[-2:]
    rows, cols = points.unbind(-1)
    on_map_mask = (points >= 0).all(-1) & (rows < height) & (cols < width)
    return (rows * width + cols) * on_map_mask, on_map_mask


def gather_points(maps: Tensor, points: Tensor) -> Tensor:
    """Returns (B, K) values of `maps`, (B, H, W), at `points`, (B, K, 2). A point off the map gives 0."""
    flat_indices, on_map_mask = compute_flat_indices(points, maps.shape)
    return maps.flatten(1).gather(1, flat_indices).masked_fill(~on_map_mask, 0)


def sample_points(free_mask: Tensor, point_count: int, cells_per_side: int, box: Box, seed: int | Tensor) -> Tensor:
    """Returns (B, point_count, 2) pixels of `free_mask`, (B, H, W) bool, padded with -1 if there are too few.

    cells_per_side: of the grid in uniform sampling; 0 samples from `box`.
    """
    map_count, height, width = free_mask.shape
    map_indices = torch.arange(map_count, device=free_mask.device)
    map_keys = hash_uint32(hash_uint32(torch.zeros_like(map_indices) + (seed & UINT32_MASK)) + map_indices)
    if not cells_per_side:
        return _select_free_pixels(free_mask, point_count, box, hash_uint32(map_keys))
    cell_points = [
        _select_free_pixels(free_mask, 1, cell_box, hash_uint32(map_keys + 1 + cell_index))
        for cell_index, cell_box in enumerate(_list_cell_boxes(height, width, cells_per_side))
    ]
    points = torch.cat(cell_points, 1)

    # The n-th cell without a free pixel takes the n-th free pixel of `box` that no cell has sampled.
    flat_indices, is_sampled = compute_flat_indices(points, free_mask.shape)
    sample_counts = torch.zeros(map_count, height * width, dtype=torch.int32, device=free_mask.device)
    sample_counts = sample_counts.scatter_add(1, flat_indices, is_sampled.int())
    unused_mask = free_mask & (sample_counts == 0).view_as(free_mask)
    fallback_points = _select_free_pixels(unused_mask, point_count, box, hash_uint32(map_keys))
    fallback_indices = ((~is_sampled).cumsum(1) - 1).clamp(min=0)
    return torch.where(is_sampled[..., None], points, fallback_points[map_indices[:, None], fallback_indices])


def hash_uint32(x: Tensor) -> Tensor:
    """Hashes the low 32 bits of each int64 to 32 bits."""
    x = x & UINT32_MASK
    x = (x ^ (x >> 16)) * 0x21F0AAAD & UINT32_MASK
    x = (x ^ (x >> 15)) * 0x735A2D97 & UINT32_MASK
    return x ^ (x >> 15)


def _list_cell_boxes(height: int, width: int, cells_per_side: int) -> list[Box]:
    row_edges = [index * height // cells_per_side for index in range(cells_per_side + 1)]
    col_edges = [index * width // cells_per_side for index in range(cells_per_side + 1)]
    return [
        (top, bottom, left, right)
        for top, bottom in itertools.pairwise(row_edges)
        for left, right in itertools.pairwise(col_edges)
    ]


def _get_padded_side(side_length: int) -> int:
    """Rounds up to a power of two of at least 8, as `FeistelPermutation` does."""
    return 1 << max(3, (side_length - 1).bit_length())


def _select_free_pixels(free_mask: Tensor, point_count: int, box: Box, keys: Tensor) -> Tensor:
    """Returns the first `point_count` free pixels in each map's Feistel permutation of `box`, padded with -1."""
    top, bottom, left, right = box
    row_count = _get_padded_side(bottom - top)
    col_count = _get_padded_side(right - left)
    positions = torch.arange(row_count * col_count, device=free_mask.device)
    rows = positions // col_count
    cols = positions % col_count
    for round_index in range(0, FEISTEL_ROUND_COUNT, 2):
        rows = (rows + hash_uint32(keys[:, None] ^ (cols << 3 | round_index))) % row_count
        cols = (cols + hash_uint32(keys[:, None] ^ (rows << 3 | round_index + 1))) % col_count
    is_free = gather_points(free_mask[:, top:bottom, left:right], torch.stack([rows, cols], -1))
    pixels = torch.stack([rows + top, cols + left], -1)  # no copy from the host, which a CUDA graph cannot capture
    # Every pixel that is not selected goes to one extra slot, which is then dropped.
    slots = torch.where(is_free, is_free.cumsum(1) - 1, point_count).clamp(max=point_count)
    points = pixels.new_full((len(free_mask), point_count + 1, 2), -1)
    return points.scatter(1, slots[..., None].expand_as(pixels), pixels)[:, :point_count]

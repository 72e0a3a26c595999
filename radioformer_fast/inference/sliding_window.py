"""Tiled inference for maps of any size: the network runs on overlapping windows, whose outputs are blended.

Window positions are in cells of CELL_SIZE × CELL_SIZE pixels.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from radioformer_fast.kernels.varlen import VarlenLayout, pack_sequences
from radioformer_fast.models.guided import (
    CELL_SIZE,
    CONTEXT_DIM,
    MAX_WINDOW_READINGS,
    GuidedRadioFormer,
    normalize_readings,
)
from radioformer_fast.models.radioformer import MAP_SIZE, BuildingFeatures, pad_to_map_size
from radioformer_fast.utils.batch_ops import build_valid_mask, gather_rows

from .reading_table import COORDINATE_COLUMNS
from .runners import EagerRunner

type Corner = tuple[int, int]  # a window's top row and left column, in cells

WINDOW_CELLS = MAP_SIZE // CELL_SIZE
MIN_OVERLAP = 12  # between adjacent windows, in cells


def encode_windows(building_mask: Tensor, runner: EagerRunner) -> BuildingFeatures:
    """Encodes the buildings of each window. Each tensor of the result has the leading dimensions (C, windows).

    building_mask: (C, H, W) uint8 of 0 and 1.
    """
    city_count, height, width = building_mask.shape
    corners = _list_corners(math.ceil(height / CELL_SIZE), math.ceil(width / CELL_SIZE))
    window_masks = torch.stack([_crop_window(building_mask, corner) for corner in corners], 1).flatten(0, 1)
    chunks = []
    for mask_chunk in window_masks.split(runner.max_map_count):
        features = runner.encode_buildings(mask_chunk)
        # The CPU backend reuses its output memory.
        chunks.append([tensor.clone() for tensor in features] if mask_chunk.is_cpu else features)
    tensors = chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))
    return BuildingFeatures(*(tensor.unflatten(0, (city_count, len(corners), -1)) for tensor in tensors))


def compute_context(
    model: GuidedRadioFormer,
    runner: EagerRunner,
    encoded: BuildingFeatures,
    pooled: Tensor,
    readings: Tensor,
    counts: Tensor,
) -> Tensor:
    """Returns the network's context for B maps of h × w cells, (B, h, w, CONTEXT_DIM).

    encoded: the result of `encode_windows`, for one building map or for B.
    pooled: (B, h, w, PRIOR_CHANNEL_COUNT), the result of `pool_features`.
    readings, counts: (B, K, columns) and (B,), as in `Prior`.
    """
    map_count, height, width, _ = pooled.shape
    corners = _list_corners(height, width)
    if min(height, width) < WINDOW_CELLS:
        pooled = F.pad(pooled, (0, 0, 0, max(WINDOW_CELLS - width, 0), 0, max(WINDOW_CELLS - height, 0)))

    def decode_windows(window_slice: slice) -> Tensor:
        """Returns (B, windows, WINDOW_CELLS, WINDOW_CELLS, CONTEXT_DIM)."""
        chunk_corners = corners[window_slice]
        features = _select_window_features(encoded, window_slice, map_count)
        table, layout = _pack_window_readings(readings, counts, chunk_corners)
        cell_features = torch.stack([_get_window_cells(pooled, corner) for corner in chunk_corners], 1).flatten(0, 1)
        with runner.use_backend_precision():
            context = model.compute_context(features, cell_features, table, layout)
        return context.unflatten(0, (map_count, len(chunk_corners)))

    if len(corners) == 1:
        return decode_windows(slice(None))[:, 0, :height, :width].float()
    weighted_sum = pooled.new_zeros(*pooled.shape[:3], CONTEXT_DIM)
    weight_sum = pooled.new_zeros(1, *pooled.shape[1:3], 1)
    weights = _build_blend_weights(pooled.dtype, pooled.device)
    chunk_size = max(runner.max_map_count // map_count, 1)
    for first_window in range(0, len(corners), chunk_size):
        window_slice = slice(first_window, first_window + chunk_size)
        for corner, context in zip(corners[window_slice], decode_windows(window_slice).unbind(1), strict=True):
            _get_window_cells(weighted_sum, corner).addcmul_(context, weights)
            _get_window_cells(weight_sum, corner).add_(weights)
    return (weighted_sum / weight_sum)[:, :height, :width]


def _list_corners(cell_row_count: int, cell_col_count: int) -> list[Corner]:
    return list(itertools.product(_list_window_starts(cell_row_count), _list_window_starts(cell_col_count)))


def _list_window_starts(cell_count: int) -> list[int]:
    """Returns the starts of the fewest evenly spaced windows that cover `cell_count` cells along one axis."""
    last_start = max(cell_count - WINDOW_CELLS, 0)
    step_count = math.ceil(last_start / (WINDOW_CELLS - MIN_OVERLAP))
    return [last_start * index // max(step_count, 1) for index in range(step_count + 1)]


def _crop_window(building_mask: Tensor, corner: Corner) -> Tensor:
    """(C, H, W) -> (C, MAP_SIZE, MAP_SIZE)."""
    top, left = (start * CELL_SIZE for start in corner)
    return pad_to_map_size(building_mask[:, top : top + MAP_SIZE, left : left + MAP_SIZE])


def _get_window_cells(cells: Tensor, corner: Corner) -> Tensor:
    """(B, h, w, channels) -> a view of (B, WINDOW_CELLS, WINDOW_CELLS, channels)."""
    top, left = corner
    return cells[:, top : top + WINDOW_CELLS, left : left + WINDOW_CELLS]


def _build_blend_weights(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns (WINDOW_CELLS, WINDOW_CELLS, 1) weights that taper toward the window's edges."""
    ramp = (torch.arange(WINDOW_CELLS, dtype=dtype, device=device) + 0.5).clamp(max=MIN_OVERLAP)
    taper = ramp * ramp.flip(0)
    return taper.outer(taper)[..., None]


def _select_window_features(encoded: BuildingFeatures, window_slice: slice, map_count: int) -> BuildingFeatures:
    """Returns the features of the windows in `window_slice` for each map, as `map_count` × windows building maps."""
    selected = (tensor[:, window_slice] for tensor in encoded)
    expanded = (tensor.expand(map_count, *tensor.shape[1:]) for tensor in selected)
    return BuildingFeatures(*(tensor.flatten(0, 2).contiguous() for tensor in expanded))


def _pack_window_readings(readings: Tensor, counts: Tensor, corners: list[Corner]) -> tuple[Tensor, VarlenLayout]:
    """Returns the network's packed readings and their layout, with one sequence for each map and window."""
    window_counts = counts[:, None].expand(-1, len(corners)).flatten()
    nearest = _select_nearest_readings(_shift_readings(readings, corners), window_counts)
    return pack_sequences(normalize_readings(nearest), window_counts.clamp(max=MAX_WINDOW_READINGS))


def _shift_readings(readings: Tensor, corners: list[Corner]) -> Tensor:
    """Returns (B × windows, K, columns): each map's readings, with coordinates relative to each window's corner."""
    shifted = readings[:, None].repeat(1, len(corners), 1, 1)
    for window_index, corner in enumerate(corners):
        for axis, start in enumerate(corner):
            if start:
                shifted[:, window_index, :, axis].sub_(start * CELL_SIZE)
    return shifted.flatten(0, 1)


def _select_nearest_readings(readings: Tensor, counts: Tensor) -> Tensor:
    """Returns up to MAX_WINDOW_READINGS per window: those inside it, in their order, then the nearest outside it."""
    half_size = MAP_SIZE / 2
    distances = ((readings[..., COORDINATE_COLUMNS] - half_size).abs_().amax(2) - half_size).relu_()
    distances.masked_fill_(~build_valid_mask(counts, readings.shape[1]), torch.inf)
    return gather_rows(readings, distances.argsort(dim=1, stable=True)[:, :MAX_WINDOW_READINGS])

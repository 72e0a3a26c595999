"""A linear layer on square windows of a uint8 building mask, for the patch embedding and the skip encoder.

The windows are gathered directly into the left operand of the matrix product, so no im2col copy of the mask exists.
A packed layer's input features are a window's pixels in row-major order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import KernelLauncher
from .tile_io import load_bias, make_tile_pointers
from .transformer_ops import MAP_SIZE

MAX_BLOCK_COLUMNS = 64
MAX_SMALL_CITY_COUNT = 4  # the upper limit of the size class "small" in tiles.json


@triton.jit
def make_clamped_pointers(mask_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Returns pointers to the pixels (rows, cols) of one mask, with the coordinates clamped to the map."""
    row_ptrs = mask_ptr + tl.minimum(tl.maximum(rows, 0), MAP_SIZE - 1) * MAP_SIZE
    return row_ptrs + tl.minimum(tl.maximum(cols, 0), MAP_SIZE - 1)


@triton.jit
def project_windows(
    mask_ptr: tl.tensor,
    top_rows: tl.tensor,
    left_cols: tl.tensor,
    weight_ptr: tl.tensor,
    WINDOW_SIZE: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    REPLICATE_PADDING: tl.constexpr,
) -> tl.tensor:
    """Computes BLOCK_COLUMNS outputs of a packed layer on the windows whose top left pixels are (top_rows, left_cols).

    `weight_ptr` points to the first of those columns. A pixel outside the map is 0, or with REPLICATE_PADDING the
    nearest pixel. Each matrix product takes one chunk of the window, whose pixel count must be a power of two: 64
    pixels in whole rows, or 4×4 pixels if WINDOW_SIZE is 12.
    """
    CHUNK_WIDTH: tl.constexpr = 4 if WINDOW_SIZE == 12 else WINDOW_SIZE
    CHUNK_HEIGHT: tl.constexpr = 4 if WINDOW_SIZE == 12 else 64 // CHUNK_WIDTH
    acc = tl.zeros([top_rows.shape[0], BLOCK_COLUMNS], tl.float32)
    chunk_pixels = tl.arange(0, CHUNK_HEIGHT * CHUNK_WIDTH)
    chunk_rows = chunk_pixels // CHUNK_WIDTH
    chunk_cols = chunk_pixels % CHUNK_WIDTH
    for chunk_top in tl.static_range(0, WINDOW_SIZE, CHUNK_HEIGHT):
        for chunk_left in tl.static_range(0, WINDOW_SIZE, CHUNK_WIDTH):
            rows = top_rows[:, None] + chunk_top + chunk_rows[None, :]
            cols = left_cols[:, None] + chunk_left + chunk_cols[None, :]
            if REPLICATE_PADDING:
                inputs = tl.load(make_clamped_pointers(mask_ptr, rows, cols))
            else:
                input_ptrs = mask_ptr + rows * MAP_SIZE + cols
                in_bounds = (rows >= 0) & (rows < MAP_SIZE) & (cols >= 0) & (cols < MAP_SIZE)
                inputs = tl.load(input_ptrs, mask=in_bounds, other=0)
            weight_rows = (chunk_top + chunk_rows) * WINDOW_SIZE + chunk_left + chunk_cols
            weight = tl.load(make_tile_pointers(weight_ptr, OUT_FEATURES, weight_rows, BLOCK_COLUMNS))
            acc = tl.dot(inputs.to(tl.float16), weight, acc=acc)
    return acc + load_bias(weight_ptr + WINDOW_SIZE * WINDOW_SIZE * OUT_FEATURES, BLOCK_COLUMNS)


@triton.jit
def window_linear_kernel(
    buildings_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WINDOW_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes a zero-padded strided convolution of the building masks, plus the position encodings if there are any.

    Layout: buildings is (cities, MAP_SIZE, MAP_SIZE) uint8, positions is (GRID_SIZE², OUT_FEATURES), and out is
    (cities, GRID_SIZE, GRID_SIZE, OUT_FEATURES). The grid is (pixel tile, column tile), flattened.

    Tiles: BLOCK_M output pixels of one city, by BLOCK_COLUMNS outputs. BLOCK_M is 16 for a few cities, which gives more
    programs, and otherwise the 64 that wgmma needs.
    """
    GRID_SIZE: tl.constexpr = MAP_SIZE // STRIDE
    PIXEL_COUNT: tl.constexpr = GRID_SIZE * GRID_SIZE
    PADDING: tl.constexpr = (WINDOW_SIZE - STRIDE) // 2
    COLUMN_TILE_COUNT: tl.constexpr = OUT_FEATURES // BLOCK_COLUMNS
    pid = tl.program_id(0)
    start_column = pid % COLUMN_TILE_COUNT * BLOCK_COLUMNS
    start_m = pid // COLUMN_TILE_COUNT * BLOCK_M
    city_index = (start_m // PIXEL_COUNT).to(tl.int64)
    pixels = start_m % PIXEL_COUNT + tl.arange(0, BLOCK_M)
    top_rows = pixels // GRID_SIZE * STRIDE - PADDING
    left_cols = pixels % GRID_SIZE * STRIDE - PADDING
    mask_ptr = buildings_ptr + city_index * MAP_SIZE * MAP_SIZE
    weight_ptr = layer_ptr + start_column
    out = project_windows(
        mask_ptr, top_rows, left_cols, weight_ptr, WINDOW_SIZE, OUT_FEATURES, BLOCK_COLUMNS, REPLICATE_PADDING=False
    )
    if positions_ptr is not None:
        out += tl.load(make_tile_pointers(positions_ptr + start_column, OUT_FEATURES, pixels, BLOCK_COLUMNS))
    out_tile_ptr = out_ptr + city_index * PIXEL_COUNT * OUT_FEATURES + start_column
    tl.store(make_tile_pointers(out_tile_ptr, OUT_FEATURES, pixels, BLOCK_COLUMNS), out)


def apply_window_linear(
    buildings: Tensor, layer: Tensor, window_size: int, stride: int, positions: Tensor | None = None
) -> Tensor:
    """Applies the packed `layer` to windows of `buildings` (cities, MAP_SIZE, MAP_SIZE), `stride` pixels apart.

    Returns (cities, MAP_SIZE / stride, MAP_SIZE / stride, out_features): fp16, or fp32 with `positions` added.
    """
    city_count = len(buildings)
    grid_size = MAP_SIZE.value // stride
    out_features = len(layer) // (window_size * window_size + 1)
    out_dtype = torch.float16 if positions is None else torch.float32
    out = buildings.new_empty(city_count, grid_size, grid_size, out_features, dtype=out_dtype)
    size_class = "small" if city_count <= MAX_SMALL_CITY_COUNT else "large"
    launcher = KernelLauncher(f"windows of {window_size}: {size_class}", out.device)
    block_columns = min(out_features, MAX_BLOCK_COLUMNS)
    launcher.launch(
        window_linear_kernel,
        launcher.count_tiles(city_count * grid_size * grid_size) * (out_features // block_columns),
        buildings,
        layer,
        positions,
        out,
        WINDOW_SIZE=window_size,
        STRIDE=stride,
        OUT_FEATURES=out_features,
        BLOCK_COLUMNS=block_columns,
    )
    return out

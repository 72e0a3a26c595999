"""`WindowWallClassifier` in one launch, which evaluates its MLP only on boundary pixels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import KernelLauncher
from .tile_io import load_bias, load_weight_tile
from .transformer_ops import MAP_NUMEL, MAP_SIZE
from .window_linear import make_clamped_pointers, project_windows

WINDOW_SIZE = tl.constexpr(12)
WINDOW_TOP_MARGIN = tl.constexpr(5)  # rows of a pixel's window above the pixel
WINDOW_LEFT_MARGIN = tl.constexpr(6)  # columns of the window to its left
HIDDEN_DIM = tl.constexpr(32)
HIDDEN_LAYER_OFFSET = tl.constexpr((WINDOW_SIZE.value**2 + 1) * HIDDEN_DIM.value)
OUTPUT_LAYER_OFFSET = tl.constexpr(HIDDEN_LAYER_OFFSET.value + (HIDDEN_DIM.value + 1) * HIDDEN_DIM.value)
MIN_LOGIT = tl.constexpr(-80.0)  # keeps the sigmoid's exp(-logit) finite in fp32


@triton.jit
def is_boundary_pixel(mask_ptr: tl.tensor, rows: tl.tensor, cols: tl.tensor, is_building: tl.tensor) -> tl.tensor:
    """Whether the four mask pixels in rows (row, row + 1) and columns (col - 1, col) disagree."""
    building_count = is_building + tl.load(make_clamped_pointers(mask_ptr, rows, cols - 1))
    building_count += tl.load(make_clamped_pointers(mask_ptr, rows + 1, cols))
    building_count += tl.load(make_clamped_pointers(mask_ptr, rows + 1, cols - 1))
    return (building_count > 0) & (building_count < 4)


@triton.jit
def compute_logits(
    mask_ptr: tl.tensor,
    pixels: tl.tensor,
    input_layer_ptr: tl.tensor,
    hidden_layer_ptr: tl.tensor,
    output_layer_ptr: tl.tensor,
) -> tl.tensor:
    """Evaluates the MLP on the window of each of `pixels`, which are flat indices into one mask."""
    top_rows = pixels // MAP_SIZE - WINDOW_TOP_MARGIN
    left_cols = pixels % MAP_SIZE - WINDOW_LEFT_MARGIN
    hidden = project_windows(
        mask_ptr, top_rows, left_cols, input_layer_ptr, WINDOW_SIZE, HIDDEN_DIM, HIDDEN_DIM, REPLICATE_PADDING=True
    )
    hidden = tl.maximum(hidden, 0.0)
    hidden = tl.dot(hidden.to(tl.float16), load_weight_tile(hidden_layer_ptr, HIDDEN_DIM, HIDDEN_DIM, HIDDEN_DIM))
    hidden = tl.maximum(hidden + load_bias(hidden_layer_ptr + HIDDEN_DIM * HIDDEN_DIM, HIDDEN_DIM), 0.0)
    output_weight = load_bias(output_layer_ptr, HIDDEN_DIM)  # a single column, so it has the layout of a bias
    return tl.sum(hidden * output_weight, axis=1) + tl.load(output_layer_ptr + HIDDEN_DIM).to(tl.float32)


@triton.jit
def wall_classifier_kernel(
    buildings_ptr: tl.tensor,
    layers_ptr: tl.tensor,
    boundary_pixels_ptr: tl.tensor,
    out_ptr: tl.tensor,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes each pixel's probability of being free: the MLP's output on a boundary, and 1 - buildings elsewhere.

    Layout: buildings (uint8), the workspace boundary_pixels (int32) and out (fp32) are (cities, MAP_SIZE, MAP_SIZE).
    `layers_ptr` is the three packed layers. The grid is the tiles of BLOCK_PIXELS consecutive pixels.

    Tiles: a program compacts the indices of its boundary pixels into its part of the workspace, and evaluates BLOCK_M
    of them at a time. Few pixels are on a boundary, so BLOCK_PIXELS is much larger than BLOCK_M.
    """
    start = tl.program_id(0).to(tl.int64) * BLOCK_PIXELS
    pixels = (start % MAP_NUMEL).to(tl.int32) + tl.arange(0, BLOCK_PIXELS)
    city_offset = start // MAP_NUMEL * MAP_NUMEL
    mask_ptr = buildings_ptr + city_offset
    city_out_ptr = out_ptr + city_offset
    rows = pixels // MAP_SIZE
    cols = pixels % MAP_SIZE
    is_building = tl.load(buildings_ptr + start + tl.arange(0, BLOCK_PIXELS))
    is_boundary = is_boundary_pixel(mask_ptr, rows, cols, is_building).to(tl.int32)
    tl.store(out_ptr + start + tl.arange(0, BLOCK_PIXELS), 1 - is_building.to(tl.float32))
    tl.store(boundary_pixels_ptr + start + tl.cumsum(is_boundary, axis=0) - 1, pixels, mask=is_boundary > 0)
    boundary_count = tl.sum(is_boundary)
    hidden_layer_ptr = layers_ptr + HIDDEN_LAYER_OFFSET
    output_layer_ptr = layers_ptr + OUTPUT_LAYER_OFFSET

    tl.debug_barrier()  # the loop reads indices that other threads stored, and overwrites their outputs
    for start_m in tl.range(0, boundary_count, BLOCK_M, num_stages=1):
        indices = start_m + tl.arange(0, BLOCK_M)
        boundary_pixels = tl.load(boundary_pixels_ptr + start + indices, mask=indices < boundary_count, other=0)
        logits = compute_logits(mask_ptr, boundary_pixels, layers_ptr, hidden_layer_ptr, output_layer_ptr)
        out_ptrs = city_out_ptr + boundary_pixels
        tl.store(out_ptrs, tl.sigmoid(tl.maximum(logits, MIN_LOGIT)), mask=indices < boundary_count)


def classify_walls(buildings: Tensor, layers: Tensor) -> Tensor:
    """Maps uint8 `buildings` (cities, MAP_SIZE, MAP_SIZE) to each pixel's fp32 probability of being free."""
    out = torch.empty_like(buildings, dtype=torch.float32)
    boundary_pixels = torch.empty_like(buildings, dtype=torch.int32)
    launcher = KernelLauncher("walls", buildings.device)
    program_count = buildings.numel() // launcher.tile_config["BLOCK_PIXELS"]
    launcher.launch(wall_classifier_kernel, program_count, buildings, layers, boundary_pixels, out)
    return out

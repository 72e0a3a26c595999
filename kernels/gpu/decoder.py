"""The decoder in four launches, on channels-last fp16 feature maps.

1. Upsample the patches to the coarse feature map (32, 32, 64), and add the coarse skip features.
2. Apply the first convolution of the residual block.
3. Apply its second convolution, upsample to the fine feature map (64, 64, 32), and add the fine skip features.
4. Apply the last convolution, and upsample to the gray map (256, 256).

Each upsampling is a 1×1 layer whose outputs are stored directly in depth-to-space order, so the gray map is the only
full-resolution tensor that the decoder allocates.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import KernelLauncher, wait_for_previous_kernel
from .tile_io import load_bias, load_weight_tile, make_tile_pointers
from .transformer_ops import (
    EMBED_DIM,
    MAP_NUMEL,
    PATCH_COUNT,
    PATCH_GRID_SIZE,
    apply_layer_norm,
    get_size_class,
    load_tokens,
    project_tokens,
)

COARSE_CHANNELS = tl.constexpr(64)
FINE_CHANNELS = tl.constexpr(32)
FEATURE_SCALE = tl.constexpr(2)  # the upsampling factor from patches to coarse, and from coarse to fine
PIXEL_SCALE = tl.constexpr(4)  # the upsampling factor from fine to the gray map
TO_COARSE_FEATURES = tl.constexpr(FEATURE_SCALE.value**2 * COARSE_CHANNELS.value)
TO_FINE_FEATURES = tl.constexpr(FEATURE_SCALE.value**2 * FINE_CHANNELS.value)
TO_PIXELS_FEATURES = tl.constexpr(PIXEL_SCALE.value**2)
COARSE_NUMEL = tl.constexpr(PATCH_COUNT.value * TO_COARSE_FEATURES.value)
TAP_COUNT = tl.constexpr(9)  # of a 3×3 convolution


class PackedDecoder(NamedTuple):
    """The packed layers of each launch."""

    to_coarse: Tensor
    first_coarse_convolution: Tensor
    second_coarse_convolution: Tensor  # followed by the 1×1 layer `to_fine`
    fine_convolution: Tensor  # followed by the 1×1 layer `to_pixels`


@triton.jit
def compute_depth_to_space_offsets(
    pixels: tl.tensor, columns: tl.tensor, GRID_SIZE: tl.constexpr, SCALE: tl.constexpr, OUT_CHANNELS: tl.constexpr
) -> tl.tensor:
    """Returns where each of `columns` of each of `pixels` is stored after depth-to-space: (pixels, columns) offsets.

    The input is (GRID_SIZE, GRID_SIZE, SCALE² * OUT_CHANNELS), and `pixels` are flat indices into its grid. The output
    is (GRID_SIZE * SCALE, GRID_SIZE * SCALE, OUT_CHANNELS), so a pixel becomes SCALE runs of contiguous elements.
    """
    RUN_LENGTH: tl.constexpr = SCALE * OUT_CHANNELS
    pixel_offsets = ((pixels // GRID_SIZE * SCALE * GRID_SIZE + pixels % GRID_SIZE) * RUN_LENGTH)[:, None]
    column_offsets = (columns // RUN_LENGTH * GRID_SIZE * RUN_LENGTH + columns % RUN_LENGTH)[None, :]
    return pixel_offsets + column_offsets


@triton.jit
def store_skip_relu(features: tl.tensor, offsets: tl.tensor, skip_ptr: tl.tensor, out_ptr: tl.tensor) -> None:
    """Stores out[offsets] = relu(features + skip[offsets])."""
    tl.store(out_ptr + offsets, tl.maximum(features + tl.load(skip_ptr + offsets), 0.0))


@triton.jit
def apply_pointwise_layer(features: tl.tensor, layer_ptr: tl.tensor, OUT_FEATURES: tl.constexpr) -> tl.tensor:
    """Applies a packed 1×1 layer to `features` (BLOCK_M, channels)."""
    CHANNELS: tl.constexpr = features.shape[1]
    acc = tl.dot(features.to(tl.float16), load_weight_tile(layer_ptr, OUT_FEATURES, CHANNELS, OUT_FEATURES))
    return acc + load_bias(layer_ptr + CHANNELS * OUT_FEATURES, OUT_FEATURES)


@triton.jit(do_not_specialize=["maps_per_city"])
def upsample_kernel(
    patches_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    out_ptr: tl.tensor,
    maps_per_city: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    SPLIT_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes the coarse feature map relu(depth_to_space(linear(layer_norm(patches))) + skip).

    Layout: patches is (maps * PATCH_COUNT, EMBED_DIM) fp32; skip is (cities, 32, 32, 64) and out (maps, 32, 32, 64),
    both fp16. The grid is (patch tile, SPLIT_N), flattened.

    Tiles: BLOCK_M patches by BLOCK_COLUMNS outputs. BLOCK_M divides PATCH_COUNT, so a tile is within one map. For a
    small batch, SPLIT_N programs divide a tile's outputs, which occupies more of the GPU.
    """
    pid = tl.program_id(0)
    start_m = pid // SPLIT_N * BLOCK_M
    split_index = pid % SPLIT_N
    wait_for_previous_kernel(USE_PDL)
    map_index = (start_m // PATCH_COUNT).to(tl.int64)
    rows = start_m % PATCH_COUNT + tl.arange(0, BLOCK_M)
    normalized = apply_layer_norm(load_tokens(patches_ptr + map_index * PATCH_COUNT * EMBED_DIM, rows, PATCH_COUNT))
    for step in range(TO_COARSE_FEATURES // BLOCK_COLUMNS // SPLIT_N):
        start_column = (step * SPLIT_N + split_index) * BLOCK_COLUMNS
        features = project_tokens(normalized, layer_ptr + start_column, TO_COARSE_FEATURES, BLOCK_COLUMNS)
        columns = start_column + tl.arange(0, BLOCK_COLUMNS)
        offsets = compute_depth_to_space_offsets(rows, columns, PATCH_GRID_SIZE, FEATURE_SCALE, COARSE_CHANNELS)
        city_index = map_index // maps_per_city
        store_skip_relu(features, offsets, skip_ptr + city_index * COARSE_NUMEL, out_ptr + map_index * COARSE_NUMEL)


@triton.jit(do_not_specialize=["maps_per_city"])
def convolution_kernel(
    features_ptr: tl.tensor,
    layers_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    city_features_ptr: tl.tensor,
    out_ptr: tl.tensor,
    maps_per_city: tl.tensor,
    GRID_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes y, the zero-padded 3×3 convolution of `features`, and one of three epilogues.

    - Without city features: relu(y).
    - With a residual, the city features are the fine skip: relu(depth_to_space(to_fine(y + residual)) + skip).
    - Otherwise they are the free probability: clamp(depth_to_space(to_pixels(relu(y))), 0, 1) * free_probability.

    Layout: features and residual are (maps, GRID_SIZE, GRID_SIZE, CHANNELS) fp16. `layers_ptr` is the packed
    convolution, then the epilogue's 1×1 layer. The grid is the pixel tiles.

    Tiles: BLOCK_M consecutive pixels of one map, by all CHANNELS, so that the 1×1 layer can run on the same tile. The
    convolution is nine matrix products on shifted pixels.
    """
    PIXEL_COUNT: tl.constexpr = GRID_SIZE * GRID_SIZE
    FEATURES_NUMEL: tl.constexpr = PIXEL_COUNT * CHANNELS
    start_m = tl.program_id(0) * BLOCK_M
    map_index = (start_m // PIXEL_COUNT).to(tl.int64)
    pixels = start_m % PIXEL_COUNT + tl.arange(0, BLOCK_M)
    acc = tl.zeros([BLOCK_M, CHANNELS], tl.float32)
    wait_for_previous_kernel(USE_PDL)
    for tap in range(TAP_COUNT):
        rows = pixels // GRID_SIZE + tap // 3 - 1
        cols = pixels % GRID_SIZE + tap % 3 - 1
        in_bounds = (rows >= 0) & (rows < GRID_SIZE) & (cols >= 0) & (cols < GRID_SIZE)
        map_ptr = features_ptr + map_index * FEATURES_NUMEL
        input_ptrs = make_tile_pointers(map_ptr, CHANNELS, rows * GRID_SIZE + cols, CHANNELS)
        inputs = tl.load(input_ptrs, mask=in_bounds[:, None], other=0.0)
        weight = load_weight_tile(layers_ptr + tap * CHANNELS * CHANNELS, CHANNELS, CHANNELS, CHANNELS)
        acc = tl.dot(inputs, weight, acc=acc)
    acc += load_bias(layers_ptr + TAP_COUNT * CHANNELS * CHANNELS, CHANNELS)
    pointwise_layer_ptr = layers_ptr + (TAP_COUNT * CHANNELS + 1) * CHANNELS
    city_index = map_index // maps_per_city

    if city_features_ptr is None:
        out_ptrs = make_tile_pointers(out_ptr + map_index * FEATURES_NUMEL, CHANNELS, pixels, CHANNELS)
        tl.store(out_ptrs, tl.maximum(acc, 0.0))
    elif residual_ptr is not None:
        FINE_NUMEL: tl.constexpr = PIXEL_COUNT * TO_FINE_FEATURES
        acc += tl.load(make_tile_pointers(residual_ptr + map_index * FEATURES_NUMEL, CHANNELS, pixels, CHANNELS))
        fine = apply_pointwise_layer(acc, pointwise_layer_ptr, TO_FINE_FEATURES)
        columns = tl.arange(0, TO_FINE_FEATURES)
        offsets = compute_depth_to_space_offsets(pixels, columns, GRID_SIZE, FEATURE_SCALE, FINE_CHANNELS)
        store_skip_relu(fine, offsets, city_features_ptr + city_index * FINE_NUMEL, out_ptr + map_index * FINE_NUMEL)
    else:
        gray = apply_pointwise_layer(tl.maximum(acc, 0.0), pointwise_layer_ptr, TO_PIXELS_FEATURES)
        columns = tl.arange(0, TO_PIXELS_FEATURES)
        offsets = compute_depth_to_space_offsets(pixels, columns, GRID_SIZE, PIXEL_SCALE, OUT_CHANNELS=1)
        out_ptrs = out_ptr + map_index * MAP_NUMEL + offsets
        gray = tl.clamp(gray, 0.0, 1.0)
        free_probability = tl.load(city_features_ptr + city_index * MAP_NUMEL + offsets)
        tl.store(out_ptrs, gray * free_probability)


def decode_patches(
    patches: Tensor, coarse_skip: Tensor, fine_skip: Tensor, free_probability: Tensor, weights: PackedDecoder
) -> Tensor:
    """Maps fp32 `patches` (maps * PATCH_COUNT, EMBED_DIM) to fp32 gray maps (maps, MAP_SIZE, MAP_SIZE).

    coarse_skip: (cities, 32, 32, 64) fp16. fine_skip: (cities, 64, 64, 32) fp16.
    free_probability: (cities, MAP_SIZE, MAP_SIZE) fp32. Each city has the same number of consecutive maps.
    """
    map_count = len(patches) // PATCH_COUNT.value
    maps_per_city = map_count // len(free_probability)
    size_class = "small" if get_size_class(len(patches)) == "small" else "large"
    coarse = coarse_skip.new_empty(map_count, *coarse_skip.shape[1:])
    hidden = coarse_skip.new_empty(map_count, *coarse_skip.shape[1:])
    fine = fine_skip.new_empty(map_count, *fine_skip.shape[1:])
    gray = patches.new_empty(map_count, *free_probability.shape[1:], dtype=torch.float32)

    def launch_upsample() -> None:
        launcher = KernelLauncher(f"lift: {size_class}", patches.device)
        split_n = TO_COARSE_FEATURES.value // launcher.tile_config["BLOCK_COLUMNS"] if size_class == "small" else 1
        program_count = launcher.count_tiles(len(patches)) * split_n
        arguments = (patches, weights.to_coarse, coarse_skip, coarse, maps_per_city)
        launcher.launch(upsample_kernel, program_count, *arguments, SPLIT_N=split_n)

    def launch_convolution(
        features: Tensor,
        layers: Tensor,
        *,
        residual: Tensor | None = None,
        city_features: Tensor | None = None,
        out: Tensor,
    ) -> None:
        _, grid_size, _, channel_count = features.shape
        launcher = KernelLauncher(f"convolution at {grid_size}: {size_class}", patches.device)
        program_count = launcher.count_tiles(map_count * grid_size * grid_size)
        arguments = (features, layers, residual, city_features, out, maps_per_city)
        launcher.launch(convolution_kernel, program_count, *arguments, GRID_SIZE=grid_size, CHANNELS=channel_count)

    launch_upsample()
    launch_convolution(coarse, weights.first_coarse_convolution, out=hidden)
    launch_convolution(hidden, weights.second_coarse_convolution, residual=coarse, city_features=fine_skip, out=fine)
    launch_convolution(fine, weights.fine_convolution, city_features=free_probability, out=gray)
    return gray

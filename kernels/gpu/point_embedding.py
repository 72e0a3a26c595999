"""The embedding of readings: a linear layer on the sinusoids of each reading's row, col and gray level."""

import math

import triton
import triton.language as tl
from torch import Tensor

from .launch import KernelLauncher
from .transformer_ops import (
    EMBED_DIM,
    SplitTile,
    accumulate_projection,
    add_bias,
    make_zero_tokens,
    store_tokens,
)

READING_DIM = tl.constexpr(3)  # row, col and gray
GRAY_COLUMN = tl.constexpr(2)
GRAY_SCALE = tl.constexpr(256.0)  # gives a gray level the range of a pixel coordinate
FREQUENCY_COUNT = tl.constexpr(48)
FEATURES_PER_COLUMN = tl.constexpr(2 * FREQUENCY_COUNT.value)  # the sines, then the cosines
FEATURE_COUNT = tl.constexpr(READING_DIM.value * FEATURES_PER_COLUMN.value)
BLOCK_FEATURES = tl.constexpr(32)  # divides FEATURES_PER_COLUMN, so that a tile of features reads one column
EMBEDDING_NUMEL = tl.constexpr((FEATURE_COUNT.value + 1) * EMBED_DIM.value)  # the size of the packed layer
TWO_PI = tl.constexpr(math.tau)


@triton.jit
def embed_tile(
    readings_ptr: tl.tensor, frequencies_ptr: tl.tensor, layer_ptr: tl.tensor, rows: tl.tensor, row_count: tl.tensor
) -> "SplitTile":
    """Returns the fp32 tokens of `rows` of the readings. Rows at or beyond `row_count` embed a reading of zeros."""
    acc = make_zero_tokens(rows.shape[0])
    for feature_start in range(0, FEATURE_COUNT, BLOCK_FEATURES):
        features = feature_start + tl.arange(0, BLOCK_FEATURES)
        column = feature_start // FEATURES_PER_COLUMN
        inputs = tl.load(readings_ptr + rows * READING_DIM + column, mask=rows < row_count, other=0.0)
        inputs = (inputs * tl.where(column == GRAY_COLUMN, GRAY_SCALE, 1.0))[:, None]
        cycles = inputs * tl.load(frequencies_ptr + features % FREQUENCY_COUNT)[None, :]
        cycles += (features // FREQUENCY_COUNT % 2 * 0.25)[None, :]  # a cosine is a sine a quarter of a cycle ahead
        sinusoids = tl.sin((cycles - tl.floor(cycles)) * TWO_PI)
        acc = accumulate_projection(acc, sinusoids, layer_ptr + feature_start * EMBED_DIM)
    return add_bias(acc, layer_ptr + EMBEDDING_NUMEL - EMBED_DIM)


@triton.jit(do_not_specialize=["row_count"])
def point_embedding_kernel(
    readings_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_count: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes out = linear(sinusoids(readings)), without storing the sinusoids.

    Layout: readings is (row_count, READING_DIM) and out is (row_count, EMBED_DIM), both fp32. The grid is the row
    tiles.

    Tiles: BLOCK_M readings. It is the minimum for a tensor core, 16, because a map usually has few readings.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    store_tokens(out_ptr, rows, row_count, embed_tile(readings_ptr, frequencies_ptr, layer_ptr, rows, row_count))


def embed_readings(readings: Tensor, frequencies: Tensor, layer: Tensor) -> Tensor:
    """Maps `readings` (rows, 3) to tokens (rows, EMBED_DIM). `frequencies` are in cycles per pixel."""
    row_count = len(readings)
    out = readings.new_empty(row_count, EMBED_DIM.value)
    launcher = KernelLauncher("point embedding", readings.device)
    program_count = launcher.count_tiles(row_count)
    launcher.launch(point_embedding_kernel, program_count, readings, frequencies, layer, out, row_count)
    return out

"""The transformer operations that the fused kernels apply to a tile of tokens in registers.

Tokens: a tile's dimensions must be powers of two, so the 192 channels are a `SplitTile`: 128 low and 64 high channels.

Weights: a packed layer is an fp16 matrix (in_features + 1, out_features) whose last row is the bias, with any preceding
layer norm's gain and bias folded in. A packed block is four consecutive layers: query projection, output projection,
MLP up-projection and MLP down-projection.

Precision: matrix products take fp16 operands. Their accumulators and the residual stream are fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention import attend_tile
from .tile_io import load_bias, load_tile, load_weight_tile, store_tile

MAP_SIZE = tl.constexpr(256)
MAP_NUMEL = tl.constexpr(MAP_SIZE.value**2)
PATCH_GRID_SIZE = tl.constexpr(16)
PATCH_COUNT = tl.constexpr(PATCH_GRID_SIZE.value**2)
HEAD_COUNT = tl.constexpr(6)
HEAD_DIM = tl.constexpr(32)
EMBED_DIM = tl.constexpr(HEAD_COUNT.value * HEAD_DIM.value)
LOW_DIM = tl.constexpr(128)
HIGH_DIM = tl.constexpr(EMBED_DIM.value - LOW_DIM.value)
KEY_VALUE_DIM = tl.constexpr(2 * EMBED_DIM.value)  # a token's keys, then its values
HIDDEN_DIM = tl.constexpr(4 * EMBED_DIM.value)
LAYER_NORM_EPS = tl.constexpr(1e-5)

# Sizes of packed layers, and offsets in a packed block.
PROJECTION_NUMEL = tl.constexpr((EMBED_DIM.value + 1) * EMBED_DIM.value)
KEY_VALUE_PROJECTION_NUMEL = tl.constexpr((EMBED_DIM.value + 1) * KEY_VALUE_DIM.value)
OUTPUT_PROJECTION_OFFSET = tl.constexpr(PROJECTION_NUMEL.value)
MLP_UP_OFFSET = tl.constexpr(2 * PROJECTION_NUMEL.value)
MLP_DOWN_OFFSET = tl.constexpr(MLP_UP_OFFSET.value + (EMBED_DIM.value + 1) * HIDDEN_DIM.value)
BLOCK_WEIGHTS_NUMEL = tl.constexpr(MLP_DOWN_OFFSET.value + (HIDDEN_DIM.value + 1) * EMBED_DIM.value)

MAX_SMALL_ROW_COUNT = 1024
MAX_MEDIUM_ROW_COUNT = 8192

# (rows, LOW_DIM) and (rows, HIGH_DIM). Annotations quote this name, because Triton would try to compile it.
SplitTile = tuple[tl.tensor, tl.tensor]


def pack_layers(*layers: tuple[Tensor, Tensor]) -> Tensor:
    """Packs each (weight (out_features, in_features), bias) and concatenates them into one flat fp16 tensor."""
    return torch.cat([torch.cat([weight.T, bias[None]]).flatten() for weight, bias in layers]).half()


def get_size_class(row_count: int) -> str:
    """Returns the size class in tiles.json. Small tiles occupy more of the GPU; large ones reload fewer weights."""
    if row_count <= MAX_SMALL_ROW_COUNT:
        return "small"
    return "medium" if row_count <= MAX_MEDIUM_ROW_COUNT else "large"


@triton.jit
def make_zero_tokens(BLOCK_M: tl.constexpr) -> "SplitTile":
    return tl.zeros([BLOCK_M, LOW_DIM], tl.float32), tl.zeros([BLOCK_M, HIGH_DIM], tl.float32)


@triton.jit
def load_tokens(tokens_ptr: tl.tensor, rows: tl.tensor, row_count: tl.tensor) -> "SplitTile":
    """Loads `rows` of a contiguous (row_count, EMBED_DIM) matrix. Rows at or beyond `row_count` read as zeros."""
    low = load_tile(tokens_ptr, EMBED_DIM, rows, row_count, LOW_DIM)
    high = load_tile(tokens_ptr + LOW_DIM, EMBED_DIM, rows, row_count, HIGH_DIM)
    return low, high


@triton.jit
def store_tokens(tokens_ptr: tl.tensor, rows: tl.tensor, row_count: tl.tensor, tokens: "SplitTile") -> None:
    """Stores `rows` of a contiguous (row_count, EMBED_DIM) matrix. Rows at or beyond `row_count` are skipped."""
    low, high = tokens
    store_tile(tokens_ptr, EMBED_DIM, rows, row_count, low)
    store_tile(tokens_ptr + LOW_DIM, EMBED_DIM, rows, row_count, high)


@triton.jit
def add_bias(tokens: "SplitTile", bias_ptr: tl.tensor) -> "SplitTile":
    low, high = tokens
    return low + load_bias(bias_ptr, LOW_DIM), high + load_bias(bias_ptr + LOW_DIM, HIGH_DIM)


@triton.jit
def apply_layer_norm(tokens: "SplitTile") -> "SplitTile":
    """Normalizes fp32 tokens to fp16. The gain and bias are folded into the next layer."""
    low, high = tokens
    mean = (tl.sum(low, axis=1) + tl.sum(high, axis=1))[:, None] / EMBED_DIM
    low = low - mean
    high = high - mean
    variance = (tl.sum(low * low, axis=1) + tl.sum(high * high, axis=1)) / EMBED_DIM
    rstd = tl.rsqrt(variance + LAYER_NORM_EPS)[:, None]
    return (low * rstd).to(tl.float16), (high * rstd).to(tl.float16)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """x * sigmoid(polynomial(x)): within 3e-5 of the exact GELU, in a third of the instructions of erf."""
    square = tl.minimum(x * x, 36.0)
    return tl.fdiv(x, 1 + tl.exp2(x * (-2.3011213 + square * (-0.10677573 + square * 0.0010142630))))


@triton.jit
def project_tokens(
    tokens: "SplitTile", weight_ptr: tl.tensor, OUT_FEATURES: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    """Computes BLOCK_COLUMNS outputs, bias included, of a packed layer on fp16 `tokens`.

    `weight_ptr` points to the first of those columns, in the layer's first row.
    """
    low, high = tokens
    low_weight = load_weight_tile(weight_ptr, OUT_FEATURES, LOW_DIM, BLOCK_COLUMNS)
    acc = tl.dot(low, low_weight)
    high_weight = load_weight_tile(weight_ptr + LOW_DIM * OUT_FEATURES, OUT_FEATURES, HIGH_DIM, BLOCK_COLUMNS)
    acc = tl.dot(high, high_weight, acc=acc)
    return acc + load_bias(weight_ptr + EMBED_DIM * OUT_FEATURES, BLOCK_COLUMNS)


@triton.jit
def accumulate_projection(acc: "SplitTile", inputs: tl.tensor, weight_ptr: tl.tensor) -> "SplitTile":
    """Returns acc + inputs @ weight, where weight is the (inputs.shape[1], EMBED_DIM) matrix at `weight_ptr`."""
    BLOCK_K: tl.constexpr = inputs.shape[1]
    low, high = acc
    inputs_fp16 = inputs.to(tl.float16)
    low = tl.dot(inputs_fp16, load_weight_tile(weight_ptr, EMBED_DIM, BLOCK_K, LOW_DIM), acc=low)
    high = tl.dot(inputs_fp16, load_weight_tile(weight_ptr + LOW_DIM, EMBED_DIM, BLOCK_K, HIGH_DIM), acc=high)
    return low, high


@triton.jit
def project_queries(normalized: "SplitTile", block_ptr: tl.tensor, head_index: tl.tensor) -> tl.tensor:
    """Returns one head's fp16 queries (rows, HEAD_DIM), for the packed block at `block_ptr`."""
    return project_tokens(normalized, block_ptr + head_index * HEAD_DIM, EMBED_DIM, HEAD_DIM).to(tl.float16)


@triton.jit
def accumulate_head_output(
    acc: "SplitTile", head_output: tl.tensor, block_ptr: tl.tensor, head_index: tl.tensor
) -> "SplitTile":
    """Adds one head's term of the output projection of the packed block at `block_ptr`, without the bias."""
    weight_ptr = block_ptr + OUTPUT_PROJECTION_OFFSET + head_index * HEAD_DIM * EMBED_DIM
    return accumulate_projection(acc, head_output, weight_ptr)


@triton.jit
def add_output_bias(tokens: "SplitTile", block_ptr: tl.tensor) -> "SplitTile":
    """Adds the bias of the output projection, which is the last row before the block's MLP."""
    return add_bias(tokens, block_ptr + MLP_UP_OFFSET - EMBED_DIM)


@triton.jit
def apply_attention(
    tokens: "SplitTile", block_ptr: tl.tensor, key_values_ptr: tl.tensor, seqlen_k: tl.tensor, BLOCK_N: tl.constexpr
) -> "SplitTile":
    """Returns tokens + attention(layer_norm(tokens)). `key_values_ptr` is (seqlen_k, KEY_VALUE_DIM) fp16."""
    normalized = apply_layer_norm(tokens)
    for head_index in range(HEAD_COUNT):
        q = project_queries(normalized, block_ptr, head_index)
        k_ptr = key_values_ptr + head_index * HEAD_DIM
        v_ptr = k_ptr + EMBED_DIM
        head_output, _ = attend_tile(q, k_ptr, v_ptr, KEY_VALUE_DIM, KEY_VALUE_DIM, seqlen_k, BLOCK_N)
        tokens = accumulate_head_output(tokens, head_output, block_ptr, head_index)
    return add_output_bias(tokens, block_ptr)


@triton.jit
def apply_mlp(tokens: "SplitTile", block_ptr: tl.tensor, BLOCK_HIDDEN: tl.constexpr) -> "SplitTile":
    """Returns tokens + mlp(layer_norm(tokens)), computing BLOCK_HIDDEN hidden units at a time."""
    normalized = apply_layer_norm(tokens)
    for hidden_start in range(0, HIDDEN_DIM, BLOCK_HIDDEN):
        hidden = project_tokens(normalized, block_ptr + MLP_UP_OFFSET + hidden_start, HIDDEN_DIM, BLOCK_HIDDEN)
        tokens = accumulate_projection(tokens, gelu(hidden), block_ptr + MLP_DOWN_OFFSET + hidden_start * EMBED_DIM)
    return add_bias(tokens, block_ptr + BLOCK_WEIGHTS_NUMEL - EMBED_DIM)

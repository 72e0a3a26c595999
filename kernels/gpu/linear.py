"""One linear layer on tokens, fused with the layer norm before it and the GELU or residual addition after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import KernelLauncher, wait_for_previous_kernel
from .tile_io import load_bias, load_tile, load_weight_tile, store_tile
from .transformer_ops import KEY_VALUE_DIM, apply_layer_norm, gelu, get_size_class, load_tokens, project_tokens


@triton.jit(do_not_specialize=["row_count"])
def linear_kernel(
    x_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_count: tl.tensor,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    USE_GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes linear(layer_norm(x)) if `residual_ptr` is None, else residual + linear(x); then GELU if USE_GELU.

    Layout: x is (row_count, IN_FEATURES), and residual and out are (row_count, OUT_FEATURES), all contiguous. The grid
    is (row tile, column tile), flattened.

    Tiles: BLOCK_M rows by BLOCK_COLUMNS outputs, small so that a few rows still give many programs. There is no loop
    over the inputs: 192 or 768 split 2:1 into two powers of two, so all of a program's loads are in flight at once.
    """
    HIGH_FEATURES: tl.constexpr = IN_FEATURES // 3
    LOW_FEATURES: tl.constexpr = 2 * HIGH_FEATURES
    COLUMN_TILE_COUNT: tl.constexpr = OUT_FEATURES // BLOCK_COLUMNS
    pid = tl.program_id(0)
    start_column = pid % COLUMN_TILE_COUNT * BLOCK_COLUMNS
    rows = pid // COLUMN_TILE_COUNT * BLOCK_M + tl.arange(0, BLOCK_M)

    # The weights do not depend on the previous kernel, so they are loaded before the wait.
    weight_ptr = layer_ptr + start_column
    low_weight = load_weight_tile(weight_ptr, OUT_FEATURES, LOW_FEATURES, BLOCK_COLUMNS)
    high_weight = load_weight_tile(weight_ptr + LOW_FEATURES * OUT_FEATURES, OUT_FEATURES, HIGH_FEATURES, BLOCK_COLUMNS)
    out = load_bias(weight_ptr + IN_FEATURES * OUT_FEATURES, BLOCK_COLUMNS)
    wait_for_previous_kernel(USE_PDL)

    low = load_tile(x_ptr, IN_FEATURES, rows, row_count, LOW_FEATURES)
    high = load_tile(x_ptr + LOW_FEATURES, IN_FEATURES, rows, row_count, HIGH_FEATURES)
    if residual_ptr is None:
        low, high = apply_layer_norm((low, high))
    else:
        out = out + load_tile(residual_ptr + start_column, OUT_FEATURES, rows, row_count, BLOCK_COLUMNS)
    acc = tl.dot(low, low_weight)
    out = out + tl.dot(high, high_weight, acc=acc)
    store_tile(out_ptr + start_column, OUT_FEATURES, rows, row_count, gelu(out) if USE_GELU else out)


@triton.jit(do_not_specialize=["row_count"])
def key_value_kernel(
    tokens_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_count: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Computes the keys and values linear(layer_norm(tokens)), for a large `row_count`.

    Layout: tokens is (row_count, EMBED_DIM) fp32 and out is (row_count, KEY_VALUE_DIM) fp16. The grid is the row tiles.

    Tiles: BLOCK_M rows, at least the 64 that wgmma needs. A program loads and normalizes them once, and then loops
    over the outputs, BLOCK_COLUMNS at a time.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    normalized = apply_layer_norm(load_tokens(tokens_ptr, rows, row_count))
    for start_column in range(0, KEY_VALUE_DIM, BLOCK_COLUMNS):
        out_tile_ptr = out_ptr + start_column
        out = project_tokens(normalized, layer_ptr + start_column, KEY_VALUE_DIM, BLOCK_COLUMNS)
        store_tile(out_tile_ptr, KEY_VALUE_DIM, rows, row_count, out)


def apply_linear(x: Tensor, layer: Tensor, residual: Tensor | None = None, *, use_gelu: bool = False) -> Tensor:
    """Applies the packed `layer` to `x` (rows, in_features), and returns (rows, out_features).

    Without `residual`, x is fp32 and is layer-normalized first, and the result is fp16. With it, x is fp16, and the
    result is fp32 with `residual` added.
    """
    row_count, in_features = x.shape
    out_features = len(layer) // (in_features + 1)
    if residual is None:
        out_dtype = torch.float16
        layer_class = "normed"
    else:
        out_dtype = torch.float32
        layer_class = "merge" if in_features == out_features else "down"
    size_class = "small" if get_size_class(row_count) == "small" else "medium"
    out = x.new_empty(row_count, out_features, dtype=out_dtype)
    launcher = KernelLauncher(f"linear, {layer_class}: {size_class}", x.device)
    column_tile_count = out_features // launcher.tile_config["BLOCK_COLUMNS"]
    launcher.launch(
        linear_kernel,
        launcher.count_tiles(row_count) * column_tile_count,
        x,
        layer,
        residual,
        out,
        row_count,
        IN_FEATURES=in_features,
        OUT_FEATURES=out_features,
        USE_GELU=use_gelu,
    )
    return out


def project_key_values(tokens: Tensor, layer: Tensor) -> Tensor:
    """Maps fp32 tokens (rows, EMBED_DIM) to their fp16 keys and values (rows, KEY_VALUE_DIM)."""
    row_count = len(tokens)
    if get_size_class(row_count) != "large":
        return apply_linear(tokens, layer)
    out = tokens.new_empty(row_count, KEY_VALUE_DIM.value, dtype=torch.float16)
    launcher = KernelLauncher("memory", tokens.device)
    launcher.launch(key_value_kernel, launcher.count_tiles(row_count), tokens, layer, out, row_count)
    return out

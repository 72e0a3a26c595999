"""A transformer block whose keys and values are already computed: one launch for many tokens, or four for few.

Every program of the single launch reads all the weights, which is slow if there are few programs. The four launches
instead divide the heads, and each layer's outputs, among the programs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radioformer_fast.kernels.varlen import VarlenLayout

from .attention import SHORT_SEQLEN, attend_tile
from .launch import KernelLauncher, wait_for_previous_kernel
from .linear import apply_linear
from .tile_io import load_bias, load_sequence_bounds, load_weight_tile, store_tile
from .transformer_ops import (
    EMBED_DIM,
    HEAD_COUNT,
    HEAD_DIM,
    HIGH_DIM,
    KEY_VALUE_DIM,
    LOW_DIM,
    apply_attention,
    apply_layer_norm,
    apply_mlp,
    get_size_class,
    load_tokens,
    pack_layers,
    store_tokens,
)

MIN_SINGLE_LAUNCH_SEQLEN = 128  # a shorter query sequence would not fill a tile of `block_kernel`


class PackedBlock(NamedTuple):
    """A block's packed layers. They are consecutive views of one buffer, which starts at `query_projection`."""

    query_projection: Tensor
    output_projection: Tensor
    mlp_up: Tensor | None = None
    mlp_down: Tensor | None = None


def pack_block(layers: list[tuple[Tensor, Tensor]]) -> PackedBlock:
    """Packs two or four pairs of weight and bias, given in the order of the fields of `PackedBlock`."""
    layer_sizes = [weight.numel() + len(bias) for weight, bias in layers]
    return PackedBlock(*pack_layers(*layers).split(layer_sizes))


@triton.jit(do_not_specialize=["max_seqlen_q", "max_seqlen_k", "q_tile_count"])
def attention_heads_kernel(
    tokens_ptr: tl.tensor,
    key_values_ptr: tl.tensor,
    query_layer_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cu_seqlens_q_ptr: tl.tensor,
    cu_seqlens_k_ptr: tl.tensor,
    max_seqlen_q: tl.tensor,
    max_seqlen_k: tl.tensor,
    q_tile_count: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes the layer norm, the query projection and attention, up to but excluding the output projection.

    Layout: tokens is (rows, EMBED_DIM) fp32, key_values is (key rows, KEY_VALUE_DIM) fp16, and out is
    (rows, EMBED_DIM) fp16. The grid is (sequence, query tile, head), flattened.

    Tiles: BLOCK_M queries of one head, by BLOCK_N keys. BLOCK_M is the minimum, 16, so one map gives many programs.
    """
    pid = tl.program_id(0)
    head_offset = pid % HEAD_COUNT * HEAD_DIM
    sequence_tile_index = pid // HEAD_COUNT
    start_m = sequence_tile_index % q_tile_count * BLOCK_M
    sequence_index = sequence_tile_index // q_tile_count

    # The weights do not depend on the previous kernel, so they are loaded before the wait.
    weight_ptr = query_layer_ptr + head_offset
    low_weight = load_weight_tile(weight_ptr, EMBED_DIM, LOW_DIM, HEAD_DIM)
    high_weight = load_weight_tile(weight_ptr + LOW_DIM * EMBED_DIM, EMBED_DIM, HIGH_DIM, HEAD_DIM)
    bias = load_bias(weight_ptr + EMBED_DIM * EMBED_DIM, HEAD_DIM)
    wait_for_previous_kernel(USE_PDL)

    q_start, seqlen_q = load_sequence_bounds(cu_seqlens_q_ptr, sequence_index, max_seqlen_q)
    k_start, seqlen_k = load_sequence_bounds(cu_seqlens_k_ptr, sequence_index, max_seqlen_k)
    if start_m < seqlen_q:
        rows = start_m + tl.arange(0, BLOCK_M)
        k_ptr = key_values_ptr + k_start * KEY_VALUE_DIM + head_offset
        low, high = apply_layer_norm(load_tokens(tokens_ptr + q_start * EMBED_DIM, rows, seqlen_q))
        acc = tl.dot(low, low_weight)
        q = (tl.dot(high, high_weight, acc=acc) + bias).to(tl.float16)
        v_ptr = k_ptr + EMBED_DIM
        out, _ = attend_tile(q, k_ptr, v_ptr, KEY_VALUE_DIM, KEY_VALUE_DIM, seqlen_k, BLOCK_N)
        store_tile(out_ptr + q_start * EMBED_DIM + head_offset, EMBED_DIM, rows, seqlen_q, out)


@triton.jit(do_not_specialize=["max_seqlen_q", "max_seqlen_k", "q_tile_count"])
def block_kernel(
    tokens_ptr: tl.tensor,
    key_values_ptr: tl.tensor,
    block_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cu_seqlens_q_ptr: tl.tensor,
    cu_seqlens_k_ptr: tl.tensor,
    max_seqlen_q: tl.tensor,
    max_seqlen_k: tl.tensor,
    q_tile_count: tl.tensor,
    HAS_MLP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    """Computes a whole block in registers: neither the queries nor the MLP's hidden units are written to memory.

    Layout: tokens and out are (rows, EMBED_DIM) fp32, key_values is (key rows, KEY_VALUE_DIM) fp16, and `block_ptr` is
    a packed block. The grid is (sequence, query tile), flattened.

    Tiles: BLOCK_M tokens, by BLOCK_N keys or BLOCK_HIDDEN hidden units. BLOCK_M is large because each program reads
    all the weights; registers and shared memory limit it.
    """
    pid = tl.program_id(0)
    start_m = pid % q_tile_count * BLOCK_M
    sequence_index = pid // q_tile_count
    q_start, seqlen_q = load_sequence_bounds(cu_seqlens_q_ptr, sequence_index, max_seqlen_q)
    k_start, seqlen_k = load_sequence_bounds(cu_seqlens_k_ptr, sequence_index, max_seqlen_k)
    if start_m < seqlen_q:
        rows = start_m + tl.arange(0, BLOCK_M)
        tokens = load_tokens(tokens_ptr + q_start * EMBED_DIM, rows, seqlen_q)
        tokens = apply_attention(tokens, block_ptr, key_values_ptr + k_start * KEY_VALUE_DIM, seqlen_k, BLOCK_N)
        if HAS_MLP:
            tokens = apply_mlp(tokens, block_ptr, BLOCK_HIDDEN)
        store_tokens(out_ptr + q_start * EMBED_DIM, rows, seqlen_q, tokens)


def apply_block(
    tokens: Tensor, queries: VarlenLayout, key_values: Tensor, keys: VarlenLayout, weights: PackedBlock
) -> Tensor:
    """Applies a block to fp32 `tokens` (rows, EMBED_DIM), which attend to fp16 `key_values` (key rows, KEY_VALUE_DIM).

    Output rows past the last sequence are undefined. No kernel lets them affect a valid row.
    """
    if get_size_class(len(tokens)) == "large" and queries.max_seqlen >= MIN_SINGLE_LAUNCH_SEQLEN:
        return _launch_block(tokens, queries, key_values, keys, weights)
    head_outputs = _launch_attention_heads(tokens, queries, key_values, keys, weights)
    tokens = apply_linear(head_outputs, weights.output_projection, residual=tokens)
    if weights.mlp_up is None or weights.mlp_down is None:
        return tokens
    hidden = apply_linear(tokens, weights.mlp_up, use_gelu=True)
    return apply_linear(hidden, weights.mlp_down, residual=tokens)


def _launch_block(
    tokens: Tensor, queries: VarlenLayout, key_values: Tensor, keys: VarlenLayout, weights: PackedBlock
) -> Tensor:
    out = torch.empty_like(tokens)
    launcher = KernelLauncher(f"block: {_get_key_class(keys)}", tokens.device)
    q_tile_count = launcher.count_tiles(queries.max_seqlen)
    launcher.launch(
        block_kernel,
        queries.sequence_count * q_tile_count,
        tokens,
        key_values,
        weights.query_projection,
        out,
        queries.cu_seqlens,
        keys.cu_seqlens,
        queries.max_seqlen,
        keys.max_seqlen,
        q_tile_count,
        HAS_MLP=weights.mlp_up is not None,
    )
    return out


def _launch_attention_heads(
    tokens: Tensor, queries: VarlenLayout, key_values: Tensor, keys: VarlenLayout, weights: PackedBlock
) -> Tensor:
    out = torch.empty_like(tokens, dtype=torch.float16)
    launcher = KernelLauncher(f"heads: {_get_key_class(keys)}", tokens.device)
    q_tile_count = launcher.count_tiles(queries.max_seqlen)
    launcher.launch(
        attention_heads_kernel,
        queries.sequence_count * q_tile_count * HEAD_COUNT.value,
        tokens,
        key_values,
        weights.query_projection,
        out,
        queries.cu_seqlens,
        keys.cu_seqlens,
        queries.max_seqlen,
        keys.max_seqlen,
        q_tile_count,
    )
    return out


def _get_key_class(keys: VarlenLayout) -> str:
    """Returns the suffix of the "block" and "heads" cases in tiles.json."""
    return "few keys" if keys.max_seqlen <= SHORT_SEQLEN else "many keys"

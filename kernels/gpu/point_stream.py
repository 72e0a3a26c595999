"""The whole point stream in two launches, for maps with at most 16 readings.

The first launch computes each map's point tokens and folds their keys and values into the reverse block's weights: for
each head, K W_queryᵀ and V W_output, both (16, 192). The second launch then applies the reverse block to the 256
patches without any 192×192 matrix product.

The weights are one buffer of packed layers, in this order:
1. the point embedding;
2. for each of the two point blocks, the packed block and then its key-value projection;
3. the cross block, and then the key-value projection of the points;
4. the reverse block's query and output projections.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radioformer_fast.kernels.varlen import VarlenLayout

from .attention import LOG2_E, MASK_VALUE
from .launch import KernelLauncher
from .point_embedding import EMBEDDING_NUMEL, READING_DIM, embed_tile
from .tile_io import load_bias, load_sequence_bounds, load_weight_tile, store_tile
from .transformer_ops import (
    BLOCK_WEIGHTS_NUMEL,
    EMBED_DIM,
    HEAD_COUNT,
    HEAD_DIM,
    HIGH_DIM,
    KEY_VALUE_DIM,
    KEY_VALUE_PROJECTION_NUMEL,
    LOW_DIM,
    PATCH_COUNT,
    SplitTile,
    accumulate_head_output,
    accumulate_projection,
    add_bias,
    add_output_bias,
    apply_attention,
    apply_layer_norm,
    apply_mlp,
    load_tokens,
    make_zero_tokens,
    project_queries,
    project_tokens,
    store_tokens,
)

MAX_READING_COUNT = tl.constexpr(16)  # per map
POINT_BLOCK_COUNT = tl.constexpr(2)
BLOCK_STRIDE = tl.constexpr(BLOCK_WEIGHTS_NUMEL.value + KEY_VALUE_PROJECTION_NUMEL.value)  # in the weights
SCORE_SCALE = tl.constexpr(LOG2_E.value / HEAD_DIM.value**0.5)  # for a base-2 softmax


@triton.jit
def softmax_base2(scores: tl.tensor) -> tl.tensor:
    p = tl.exp2(scores - tl.max(scores, axis=1)[:, None])
    return p / tl.sum(p, axis=1)[:, None]


@triton.jit
def project_head_key_values(
    normalized: "SplitTile", block_ptr: tl.tensor, head_index: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns one head's fp16 keys and values, each (rows, HEAD_DIM), by the projection that follows `block_ptr`."""
    layer_ptr = block_ptr + BLOCK_WEIGHTS_NUMEL
    k = project_tokens(normalized, layer_ptr + head_index * HEAD_DIM, KEY_VALUE_DIM, HEAD_DIM).to(tl.float16)
    v = project_tokens(normalized, layer_ptr + EMBED_DIM + head_index * HEAD_DIM, KEY_VALUE_DIM, HEAD_DIM)
    return k, v.to(tl.float16)


@triton.jit
def apply_self_attention(
    tokens: "SplitTile", block_ptr: tl.tensor, rows: tl.tensor, reading_count: tl.tensor
) -> "SplitTile":
    """Returns tokens + attention(layer_norm(tokens)), where the keys are the tile's first `reading_count` rows."""
    normalized = apply_layer_norm(tokens)
    for head_index in range(HEAD_COUNT):
        q = project_queries(normalized, block_ptr, head_index)
        k, v = project_head_key_values(normalized, block_ptr, head_index)
        scores = tl.where(rows[None, :] < reading_count, tl.dot(q, tl.trans(k)) * SCORE_SCALE, MASK_VALUE)
        head_output = tl.dot(softmax_base2(scores).to(tl.float16), v)
        tokens = accumulate_head_output(tokens, head_output, block_ptr, head_index)
    return add_output_bias(tokens, block_ptr)


@triton.jit
def store_folded_keys(
    out_ptr: tl.tensor, rows: tl.tensor, k: tl.tensor, query_weight_ptr: tl.tensor, BLOCK_COLUMNS: tl.constexpr
) -> None:
    """Stores BLOCK_COLUMNS columns of K W_queryᵀ * SCORE_SCALE, for the rows of W_query from `query_weight_ptr` on."""
    query_weight = load_weight_tile(query_weight_ptr, EMBED_DIM, BLOCK_COLUMNS, HEAD_DIM)
    store_tile(out_ptr, EMBED_DIM, rows, MAX_READING_COUNT, tl.dot(k, tl.trans(query_weight)) * SCORE_SCALE)


@triton.jit(do_not_specialize=["max_seqlen", "maps_per_city"])
def point_stream_kernel(
    readings_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    patch_key_values_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    score_bias_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    max_seqlen: tl.tensor,
    maps_per_city: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
) -> None:
    """Computes a map's point embedding, point blocks and cross block, and folds the result into the reverse block.

    Layout: patch_key_values is (cities * PATCH_COUNT, KEY_VALUE_DIM) fp16. The output `folded` is (maps, HEAD_COUNT, 2,
    MAX_READING_COUNT, EMBED_DIM) fp16, with the keys before the values. The output `score_bias` is (maps, HEAD_COUNT,
    MAX_READING_COUNT) fp32: the query bias's term of each score, or MASK_VALUE for padding. The grid is the maps.

    Tiles: a map's readings are one tile of 16 rows, the minimum for a tensor core, so its tokens stay in registers.
    They attend to BLOCK_N patches at a time, and the MLPs compute BLOCK_HIDDEN hidden units at a time.
    """
    map_index = tl.program_id(0).to(tl.int64)
    rows = tl.arange(0, MAX_READING_COUNT)
    start_row, reading_count = load_sequence_bounds(cu_seqlens_ptr, map_index, max_seqlen)
    tokens = embed_tile(readings_ptr + start_row * READING_DIM, frequencies_ptr, weights_ptr, rows, reading_count)

    for block_index in range(POINT_BLOCK_COUNT):
        block_ptr = weights_ptr + EMBEDDING_NUMEL + block_index * BLOCK_STRIDE
        tokens = apply_self_attention(tokens, block_ptr, rows, reading_count)
        tokens = apply_mlp(tokens, block_ptr, BLOCK_HIDDEN)

    cross_block_ptr = weights_ptr + EMBEDDING_NUMEL + POINT_BLOCK_COUNT * BLOCK_STRIDE
    city_key_values_ptr = patch_key_values_ptr + map_index // maps_per_city * PATCH_COUNT * KEY_VALUE_DIM
    tokens = apply_attention(tokens, cross_block_ptr, city_key_values_ptr, PATCH_COUNT, BLOCK_N)
    tokens = apply_mlp(tokens, cross_block_ptr, BLOCK_HIDDEN)

    normalized = apply_layer_norm(tokens)
    reverse_block_ptr = cross_block_ptr + BLOCK_STRIDE
    for head_index in range(HEAD_COUNT):
        k, v = project_head_key_values(normalized, cross_block_ptr, head_index)
        query_weight_ptr = reverse_block_ptr + head_index * HEAD_DIM
        score_offset = (map_index * HEAD_COUNT + head_index) * MAX_READING_COUNT
        folded_keys_ptr = folded_ptr + score_offset * KEY_VALUE_DIM
        store_folded_keys(folded_keys_ptr, rows, k, query_weight_ptr, LOW_DIM)
        store_folded_keys(folded_keys_ptr + LOW_DIM, rows, k, query_weight_ptr + LOW_DIM * EMBED_DIM, HIGH_DIM)

        bias_products = k.to(tl.float32) * load_bias(query_weight_ptr + EMBED_DIM * EMBED_DIM, HEAD_DIM)
        score_bias = tl.sum(bias_products, axis=1) * SCORE_SCALE
        tl.store(score_bias_ptr + score_offset + rows, tl.where(rows < reading_count, score_bias, MASK_VALUE))

        folded_values_ptr = folded_keys_ptr + MAX_READING_COUNT * EMBED_DIM
        folded_values = accumulate_head_output(make_zero_tokens(MAX_READING_COUNT), v, reverse_block_ptr, head_index)
        store_tokens(folded_values_ptr, rows, MAX_READING_COUNT, folded_values)


@triton.jit(do_not_specialize=["maps_per_city"])
def folded_attention_kernel(
    patches_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    score_bias_ptr: tl.tensor,
    output_bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    maps_per_city: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Computes the reverse block, in which a city's patches attend to a map's folded keys and values.

    Layout: patches is (cities * PATCH_COUNT, EMBED_DIM) and out is (maps * PATCH_COUNT, EMBED_DIM), both fp32. `folded`
    and `score_bias` are the outputs of `point_stream_kernel`. The grid is the row tiles of out.

    Tiles: BLOCK_M patches, at least the 64 that wgmma needs. BLOCK_M divides PATCH_COUNT, so a tile is within one map.
    All keys fit one tile, so the softmax takes one pass.
    """
    start_m = tl.program_id(0).to(tl.int64) * BLOCK_M
    map_index = start_m // PATCH_COUNT
    rows = start_m % PATCH_COUNT + tl.arange(0, BLOCK_M)
    tokens = load_tokens(patches_ptr + map_index // maps_per_city * PATCH_COUNT * EMBED_DIM, rows, PATCH_COUNT)
    low, high = apply_layer_norm(tokens)
    for head_index in range(HEAD_COUNT):
        score_offset = (map_index * HEAD_COUNT + head_index) * MAX_READING_COUNT
        folded_keys_ptr = folded_ptr + score_offset * KEY_VALUE_DIM
        low_keys = load_weight_tile(folded_keys_ptr, EMBED_DIM, MAX_READING_COUNT, LOW_DIM)
        scores = tl.dot(low, tl.trans(low_keys))
        high_keys = load_weight_tile(folded_keys_ptr + LOW_DIM, EMBED_DIM, MAX_READING_COUNT, HIGH_DIM)
        scores = tl.dot(high, tl.trans(high_keys), acc=scores)
        p = softmax_base2(scores + load_bias(score_bias_ptr + score_offset, MAX_READING_COUNT))
        folded_values_ptr = folded_keys_ptr + MAX_READING_COUNT * EMBED_DIM
        tokens = accumulate_projection(tokens, p, folded_values_ptr)
    store_tokens(out_ptr + map_index * PATCH_COUNT * EMBED_DIM, rows, PATCH_COUNT, add_bias(tokens, output_bias_ptr))


def run_point_stream(
    readings: Tensor,
    layout: VarlenLayout,
    patches: Tensor,
    patch_key_values: Tensor,
    frequencies: Tensor,
    weights: Tensor,
) -> Tensor:
    """Returns each map's patches after the reverse block, (maps * PATCH_COUNT, EMBED_DIM) fp32.

    readings: (rows, 3), with one sequence of `layout` per map, of at most MAX_READING_COUNT rows.
    patches, patch_key_values: (cities * PATCH_COUNT, EMBED_DIM) fp32 and (cities * PATCH_COUNT, KEY_VALUE_DIM) fp16.
    """
    map_count = layout.sequence_count
    embed_dim = EMBED_DIM.value
    out = patches.new_empty(map_count * PATCH_COUNT.value, embed_dim)
    score_bias = patches.new_empty(map_count, HEAD_COUNT.value, MAX_READING_COUNT.value)
    folded = patches.new_empty(map_count, HEAD_COUNT.value, 2, MAX_READING_COUNT.value, embed_dim, dtype=torch.float16)
    maps_per_city = len(out) // len(patches)
    KernelLauncher("point stream", out.device).launch(
        point_stream_kernel,
        map_count,
        readings,
        frequencies,
        weights,
        patch_key_values,
        folded,
        score_bias,
        layout.cu_seqlens,
        layout.max_seqlen,
        maps_per_city,
    )
    output_bias = weights[-embed_dim:]
    launcher = KernelLauncher("folded attention", out.device)
    program_count = launcher.count_tiles(len(out))
    launcher.launch(
        folded_attention_kernel, program_count, patches, folded, score_bias, output_bias, out, maps_per_city
    )
    return out

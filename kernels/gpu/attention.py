"""The forward pass of attention on packed variable-length sequences, which never stores the scores."""

from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor

from radioformer_fast.kernels.varlen import VarlenLayout

from .launch import KernelLauncher, repeat_launch
from .tile_io import load_sequence_bounds, load_tile, store_tile, zero_padding_rows

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
HEAD_DIMS = (16, 32, 64, 128)
SHORT_SEQLEN = 16  # the upper limit of the length class "few" in tiles.json
MEDIUM_SEQLEN = 128  # the upper limit of "some"; longer sequences are "many"
MAX_NARROW_HEAD_BYTES = 64  # larger heads use the case "wide", whose small tiles fit any GPU's shared memory
LOG2_E = tl.constexpr(1.4426950408889634)
MASK_VALUE = tl.constexpr(-1e30)  # the score of a masked key; not -inf, because -inf minus -inf is NaN


@triton.jit
def attend_tile(
    q: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    seqlen_k: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attention of the tile `q` (BLOCK_M, HEAD_DIM) over `seqlen_k` keys, BLOCK_N at a time, by online softmax.

    Returns the fp32 output (BLOCK_M, HEAD_DIM) and the base-2 log-sum-exp of the scores (BLOCK_M,).
    """
    BLOCK_M: tl.constexpr = q.shape[0]
    HEAD_DIM: tl.constexpr = q.shape[1]
    row_max = tl.full([BLOCK_M], MASK_VALUE, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for start_n in range(0, seqlen_k, BLOCK_N):
        k_rows = start_n + tl.arange(0, BLOCK_N)
        k = load_tile(k_ptr, k_stride, k_rows, seqlen_k, HEAD_DIM)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.where(k_rows[None, :] < seqlen_k, scores * (LOG2_E / HEAD_DIM**0.5), MASK_VALUE)
        new_row_max = tl.maximum(row_max, tl.max(scores, axis=1))
        p = tl.exp2(scores - new_row_max[:, None])
        rescale = tl.exp2(row_max - new_row_max)
        v = load_tile(v_ptr, v_stride, k_rows, seqlen_k, HEAD_DIM)
        acc = tl.dot(p.to(q.dtype), v, acc=acc * rescale[:, None], input_precision="ieee")
        row_max = new_row_max
        row_sum = row_sum * rescale + tl.sum(p, axis=1)
    row_sum = tl.maximum(row_sum, 1.0)  # it is below 1 only if there are no keys
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit(do_not_specialize=["max_seqlen_q", "max_seqlen_k", "q_tile_count", "sequence_count", "q_row_count"])
def attention_forward_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    cu_seqlens_q_ptr: tl.tensor,
    cu_seqlens_k_ptr: tl.tensor,
    max_seqlen_q: tl.tensor,
    max_seqlen_k: tl.tensor,
    q_tile_count: tl.tensor,
    sequence_count: tl.tensor,
    q_row_count: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Computes out = softmax(q kᵀ / √HEAD_DIM) v and the scores' base-2 log-sum-exp. fp32 is not rounded to TF32.

    Layout: q, k and v are (rows, HEAD_COUNT, HEAD_DIM) with any row stride; out, and lse (rows, HEAD_COUNT), are
    contiguous. The grid is (sequence, head, query tile), flattened. A program strides over its sequence by
    `q_tile_count` tiles, so a stale `max_seqlen_q`, as in a replayed CUDA graph, costs time but omits no rows.

    Tiles: BLOCK_M queries by BLOCK_N keys. A few readings use 16, the minimum for a tensor core; the 256 patches use
    64, the minimum for Hopper's wgmma.
    """
    pid = tl.program_id(0)
    tile_index = pid % q_tile_count
    head_index = pid // q_tile_count % HEAD_COUNT
    sequence_index = pid // q_tile_count // HEAD_COUNT
    q_start, seqlen_q = load_sequence_bounds(cu_seqlens_q_ptr, sequence_index, max_seqlen_q)
    k_start, seqlen_k = load_sequence_bounds(cu_seqlens_k_ptr, sequence_index, max_seqlen_k)
    q_ptr += q_start * q_stride + head_index * HEAD_DIM
    k_ptr += k_start * k_stride + head_index * HEAD_DIM
    v_ptr += k_start * v_stride + head_index * HEAD_DIM
    lse_offset = q_start * HEAD_COUNT + head_index
    zero_padding_rows(out_ptr, cu_seqlens_q_ptr, sequence_count, q_row_count, HEAD_COUNT * HEAD_DIM)
    for start_m in range(tile_index * BLOCK_M, seqlen_q, q_tile_count * BLOCK_M):
        q_rows = start_m + tl.arange(0, BLOCK_M)
        q = load_tile(q_ptr, q_stride, q_rows, seqlen_q, HEAD_DIM)
        out, lse = attend_tile(q, k_ptr, v_ptr, k_stride, v_stride, seqlen_k, BLOCK_N)
        store_tile(out_ptr + lse_offset * HEAD_DIM, HEAD_COUNT * HEAD_DIM, q_rows, seqlen_q, out)
        store_tile(lse_ptr + lse_offset, HEAD_COUNT, q_rows, seqlen_q, lse[:, None])


def get_shape_class(q: Tensor, queries: VarlenLayout, keys: VarlenLayout) -> str:
    """Returns the suffix of the attention case in tiles.json, such as "few to many" or "wide"."""
    if q.shape[2] * q.element_size() > MAX_NARROW_HEAD_BYTES:
        return "wide"
    return f"{_get_length_class(queries)} to {_get_length_class(keys)}"


def _get_length_class(layout: VarlenLayout) -> str:
    if layout.max_seqlen <= SHORT_SEQLEN:
        return "few"
    return "some" if layout.max_seqlen <= MEDIUM_SEQLEN else "many"


def make_launch_key(q: Tensor, strides: tuple[int, ...], queries: VarlenLayout, keys: VarlenLayout) -> Hashable:
    """Returns everything that determines a forward launch, except the tensors' addresses."""
    layout_key = (
        queries.sequence_count,
        queries.max_seqlen,
        keys.max_seqlen,
        queries.cu_seqlens is None,
        keys.cu_seqlens is None,
    )
    return q.get_device(), q.dtype, q.shape, strides, layout_key


def launch(tensors: tuple[Tensor, ...], lse: Tensor, queries: VarlenLayout, keys: VarlenLayout) -> None:
    """Launches the forward kernel. `tensors` is (q, k, v, out); the kernel writes out and `lse`."""
    q, k, v, out = tensors
    strides = (q.stride()[0], k.stride()[0], v.stride()[0])  # faster than stride(0), which parses its argument
    launch_key = make_launch_key(q, strides, queries, keys)
    if repeat_launch(launch_key, (q, k, v, out, lse, queries.cu_seqlens, keys.cu_seqlens)):
        return
    q_row_count, head_count, head_dim = q.shape
    launcher = KernelLauncher(f"attention: {get_shape_class(q, queries, keys)}", q.device, launch_key)
    q_tile_count = launcher.count_tiles(queries.max_seqlen)
    launcher.launch(
        attention_forward_kernel,
        queries.sequence_count * head_count * q_tile_count,
        *tensors,
        lse,
        *strides,
        queries.cu_seqlens,
        keys.cu_seqlens,
        queries.max_seqlen,
        keys.max_seqlen,
        q_tile_count,
        queries.sequence_count,
        q_row_count,
        HEAD_COUNT=head_count,
        HEAD_DIM=head_dim,
    )

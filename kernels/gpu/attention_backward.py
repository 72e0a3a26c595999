"""The backward pass of attention.py, in one launch. It uses no atomics, so the gradients are deterministic."""

import triton
import triton.language as tl
from torch import Tensor

from radioformer_fast.kernels.varlen import VarlenLayout

from .attention import LOG2_E, MASK_VALUE, get_shape_class, make_launch_key
from .launch import KernelLauncher, repeat_launch
from .tile_io import load_sequence_bounds, load_tile, store_tile, zero_padding_rows

INPUT_COUNT = 5  # q, k, v, out and d_out, which precede the gradients in the `tensors` of `launch`


@triton.jit
def load_query_tiles(
    q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_stride: tl.tensor,
    out_stride: tl.tensor,
    d_out_stride: tl.tensor,
    q_rows: tl.tensor,
    seqlen_q: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns q and d_out (BLOCK_M, HEAD_DIM), and lse and delta (BLOCK_M,), where delta is rowsum(d_out * out)."""
    d_out = load_tile(d_out_ptr, d_out_stride, q_rows, seqlen_q, HEAD_DIM)
    d_out_fp32 = d_out.to(tl.float32)
    out_fp32 = load_tile(out_ptr, out_stride, q_rows, seqlen_q, HEAD_DIM).to(tl.float32)
    delta = tl.sum(d_out_fp32 * out_fp32, axis=1)
    lse = tl.load(lse_ptr + q_rows.to(tl.int64) * HEAD_COUNT, mask=q_rows < seqlen_q, other=0.0)
    q = load_tile(q_ptr, q_stride, q_rows, seqlen_q, HEAD_DIM)
    return q, d_out, lse, delta


@triton.jit
def compute_score_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, d_out: tl.tensor, lse: tl.tensor, delta: tl.tensor, key_mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the softmax probabilities and the gradient of q kᵀ, both (BLOCK_M, BLOCK_N) in the dtype of `k`."""
    HEAD_DIM: tl.constexpr = k.shape[1]
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (LOG2_E / HEAD_DIM**0.5)
    p = tl.exp2(tl.where(key_mask[None, :], scores, MASK_VALUE) - lse[:, None])
    d_p = tl.dot(d_out, tl.trans(v), input_precision="ieee")
    return p.to(k.dtype), (p * (d_p - delta[:, None]) / HEAD_DIM**0.5).to(k.dtype)


@triton.jit(
    do_not_specialize=[
        "max_seqlen_q",
        "max_seqlen_k",
        "q_tile_count",
        "k_tile_count",
        "sequence_count",
        "q_row_count",
        "k_row_count",
    ]
)
def attention_backward_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    d_out_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    out_stride: tl.tensor,
    d_out_stride: tl.tensor,
    cu_seqlens_q_ptr: tl.tensor,
    cu_seqlens_k_ptr: tl.tensor,
    max_seqlen_q: tl.tensor,
    max_seqlen_k: tl.tensor,
    q_tile_count: tl.tensor,
    k_tile_count: tl.tensor,
    sequence_count: tl.tensor,
    q_row_count: tl.tensor,
    k_row_count: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Computes dq, dk and dv, recomputing the softmax probabilities from the saved `lse`.

    Layout: as in the forward kernel; the gradients are contiguous. The grid is (sequence, head, tile), flattened.
    Of a head's programs, the first `q_tile_count` each accumulate dq for BLOCK_M queries over all keys, and the other
    `k_tile_count` each accumulate dk and dv for BLOCK_N keys over all queries.

    Tiles: as in the forward kernel, 16 for a few readings and 64 for the 256 patches.
    """
    pid = tl.program_id(0)
    tile_index = pid % (q_tile_count + k_tile_count)
    sequence_head_index = pid // (q_tile_count + k_tile_count)
    head_index = sequence_head_index % HEAD_COUNT
    sequence_index = sequence_head_index // HEAD_COUNT
    q_start, seqlen_q = load_sequence_bounds(cu_seqlens_q_ptr, sequence_index, max_seqlen_q)
    k_start, seqlen_k = load_sequence_bounds(cu_seqlens_k_ptr, sequence_index, max_seqlen_k)
    q_ptr += q_start * q_stride + head_index * HEAD_DIM
    k_ptr += k_start * k_stride + head_index * HEAD_DIM
    v_ptr += k_start * v_stride + head_index * HEAD_DIM
    out_ptr += q_start * out_stride + head_index * HEAD_DIM
    d_out_ptr += q_start * d_out_stride + head_index * HEAD_DIM
    lse_ptr += q_start * HEAD_COUNT + head_index
    ROW_NUMEL: tl.constexpr = HEAD_COUNT * HEAD_DIM
    zero_padding_rows(dq_ptr, cu_seqlens_q_ptr, sequence_count, q_row_count, ROW_NUMEL)
    zero_padding_rows(dk_ptr, cu_seqlens_k_ptr, sequence_count, k_row_count, ROW_NUMEL)
    zero_padding_rows(dv_ptr, cu_seqlens_k_ptr, sequence_count, k_row_count, ROW_NUMEL)

    if tile_index < q_tile_count:
        for start_m in range(tile_index * BLOCK_M, seqlen_q, q_tile_count * BLOCK_M):
            q_rows = start_m + tl.arange(0, BLOCK_M)
            q, d_out, lse, delta = load_query_tiles(
                q_ptr,
                out_ptr,
                d_out_ptr,
                lse_ptr,
                q_stride,
                out_stride,
                d_out_stride,
                q_rows,
                seqlen_q,
                HEAD_COUNT,
                HEAD_DIM,
            )
            dq_acc = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
            for start_n in range(0, seqlen_k, BLOCK_N):
                k_rows = start_n + tl.arange(0, BLOCK_N)
                k = load_tile(k_ptr, k_stride, k_rows, seqlen_k, HEAD_DIM)
                v = load_tile(v_ptr, v_stride, k_rows, seqlen_k, HEAD_DIM)
                _, d_scores = compute_score_gradients(q, k, v, d_out, lse, delta, k_rows < seqlen_k)
                dq_acc = tl.dot(d_scores, k, acc=dq_acc, input_precision="ieee")
            store_tile(dq_ptr + (q_start * HEAD_COUNT + head_index) * HEAD_DIM, ROW_NUMEL, q_rows, seqlen_q, dq_acc)
    else:
        for start_n in range((tile_index - q_tile_count) * BLOCK_N, seqlen_k, k_tile_count * BLOCK_N):
            k_rows = start_n + tl.arange(0, BLOCK_N)
            k = load_tile(k_ptr, k_stride, k_rows, seqlen_k, HEAD_DIM)
            v = load_tile(v_ptr, v_stride, k_rows, seqlen_k, HEAD_DIM)
            dk_acc = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
            dv_acc = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
            for start_m in range(0, seqlen_q, BLOCK_M):
                q_rows = start_m + tl.arange(0, BLOCK_M)
                q, d_out, lse, delta = load_query_tiles(
                    q_ptr,
                    out_ptr,
                    d_out_ptr,
                    lse_ptr,
                    q_stride,
                    out_stride,
                    d_out_stride,
                    q_rows,
                    seqlen_q,
                    HEAD_COUNT,
                    HEAD_DIM,
                )
                p, d_scores = compute_score_gradients(q, k, v, d_out, lse, delta, k_rows < seqlen_k)
                dk_acc = tl.dot(tl.trans(d_scores), q, acc=dk_acc, input_precision="ieee")
                dv_acc = tl.dot(tl.trans(p), d_out, acc=dv_acc, input_precision="ieee")
            store_tile(dk_ptr + (k_start * HEAD_COUNT + head_index) * HEAD_DIM, ROW_NUMEL, k_rows, seqlen_k, dk_acc)
            store_tile(dv_ptr + (k_start * HEAD_COUNT + head_index) * HEAD_DIM, ROW_NUMEL, k_rows, seqlen_k, dv_acc)


def launch(tensors: tuple[Tensor, ...], lse: Tensor, queries: VarlenLayout, keys: VarlenLayout) -> None:
    """Launches the backward kernel. `tensors` is (q, k, v, out, d_out, dq, dk, dv); it writes the last three."""
    q = tensors[0]
    k = tensors[1]
    k_row_count = k.shape[0]
    strides = tuple([tensor.stride()[0] for tensor in tensors[:INPUT_COUNT]])
    launch_key = (make_launch_key(q, strides, queries, keys), k_row_count)
    if repeat_launch(launch_key, (*tensors, lse, queries.cu_seqlens, keys.cu_seqlens)):
        return
    q_row_count, head_count, head_dim = q.shape
    launcher = KernelLauncher(f"attention backward: {get_shape_class(q, queries, keys)}", q.device, launch_key)
    q_tile_count = launcher.count_tiles(queries.max_seqlen)
    k_tile_count = launcher.count_tiles(keys.max_seqlen, "BLOCK_N")
    launcher.launch(
        attention_backward_kernel,
        queries.sequence_count * head_count * (q_tile_count + k_tile_count),
        *tensors,
        lse,
        *strides,
        queries.cu_seqlens,
        keys.cu_seqlens,
        queries.max_seqlen,
        keys.max_seqlen,
        q_tile_count,
        k_tile_count,
        queries.sequence_count,
        q_row_count,
        k_row_count,
        HEAD_COUNT=head_count,
        HEAD_DIM=head_dim,
    )

"""softmax(Q Kᵀ / √dim) V on packed variable-length sequences: input validation and backend dispatch."""

import itertools
import reprlib

import torch
from torch import Tensor

from radioformer_fast.kernels import attention_check, backends, self_check
from radioformer_fast.kernels.reference.attention import compute_reference_attention
from radioformer_fast.kernels.varlen import VarlenLayout

from . import attention_autograd, attention_external


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    backend: str = "auto",
) -> Tensor:
    """Sequence i's queries attend to sequence i's keys. Differentiable in q, k and v.

    q: (query rows, heads, dim). k, v: (key rows, heads, dim). The result has the shape and dtype of q.
    cu_seqlens_*: (sequences + 1,) integers; sequence i is rows cu_seqlens[i] to cu_seqlens[i + 1].
    max_seqlen_*: at least the longest sequence's length.
    The values of cu_seqlens_* are not validated on a GPU, because reading them would synchronize with it.

    The output is zero for a query that has no keys, and for rows past the last sequence.
    """
    q_shape = q.shape
    k_shape = k.shape
    if not (
        len(q_shape) == len(k_shape) == 3
        and k_shape == v.shape
        and q_shape[1] == k_shape[1]
        and q_shape[2] == k_shape[2]
    ):
        raise ValueError(
            "q must be (query rows, heads, dim), and k and v both (key rows, heads, dim), "
            f"not {tuple(q_shape)}, {tuple(k_shape)} and {tuple(v.shape)}"
        )
    dtype = q.dtype
    if not (dtype == k.dtype == v.dtype and dtype.is_floating_point):
        raise ValueError(f"q, k and v must have the same floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device == cu_seqlens_q.device == cu_seqlens_k.device:
        devices = ", ".join(str(tensor.device) for tensor in (q, k, v, cu_seqlens_q, cu_seqlens_k))
        raise ValueError(f"q, k, v, cu_seqlens_q and cu_seqlens_k must be on one device, not {devices}")
    cu_seqlens_shape = cu_seqlens_q.shape
    if len(cu_seqlens_shape) != 1 or cu_seqlens_shape != cu_seqlens_k.shape or cu_seqlens_shape[0] < 2:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must both be (sequences + 1,) with at least one sequence, "
            f"not {tuple(cu_seqlens_shape)} and {tuple(cu_seqlens_k.shape)}"
        )
    sequence_count = cu_seqlens_shape[0] - 1
    queries = _validate_layout("q", q_shape[0], cu_seqlens_q, sequence_count, max_seqlen_q)
    keys = _validate_layout("k", k_shape[0], cu_seqlens_k, sequence_count, max_seqlen_k)
    return compute_attention(q, k, v, queries, keys, backend)


def compute_attention(
    q: Tensor, k: Tensor, v: Tensor, queries: VarlenLayout, keys: VarlenLayout, backend: str
) -> Tensor:
    """Like `attention`, without validating the arguments."""
    if backend == "reference":
        return compute_reference_attention(q, k, v, queries, keys)
    is_compiling = torch.compiler.is_compiling()
    differentiable = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if is_compiling:
        resolved = _fall_back_if_unsupported(backend, backends.select_training_backend(backend, q.device), q)
    elif (
        backend in ("auto", "triton")
        and (attention_check.SUBJECT, q.device, (q.dtype, q.shape[2], differentiable)) in self_check.passed
    ):
        resolved = "triton"  # the fast path: a passed self-check implies that the backend supports this input
    else:
        resolved = _resolve_and_verify_backend(backend, q, queries, keys, differentiable)

    if resolved == "reference":
        return compute_reference_attention(q, k, v, queries, keys)
    if resolved in ("flash", "xformers"):
        return attention_external.compute_external_attention(q, k, v, queries, keys, resolved)
    # The operator's dispatch takes longer than a small launch, so it is used only under torch.compile.
    if is_compiling:
        return attention_autograd.call_operator(q, k, v, queries, keys, resolved)
    if differentiable:
        return attention_autograd.EagerAttention.apply(q, k, v, (queries, keys, resolved))
    return attention_autograd.run_inference(q, k, v, queries, keys, resolved)


def _resolve_and_verify_backend(
    backend: str, q: Tensor, queries: VarlenLayout, keys: VarlenLayout, differentiable: bool
) -> str:
    """Returns the backend for an eager call, after running Triton's self-check if it is pending."""
    resolved = _fall_back_if_unsupported(backend, backends.resolve_backend(backend, q.device), q)
    if resolved != "triton" or q.numel() == 0:
        return resolved
    config = attention_check.AttentionConfig(q.dtype, q.shape[1], q.shape[2], queries, keys, differentiable)
    return "triton" if attention_check.verify_attention(config, q.device, required=backend != "auto") else "reference"


def _fall_back_if_unsupported(backend: str, resolved: str, q: Tensor) -> str:
    """Returns `resolved` if it supports the dtype and head size of `q`. If not, "auto" falls back and others raise."""
    if resolved not in ("cpu", "triton"):
        return resolved
    launcher = attention_autograd.get_launcher(resolved)
    if q.dtype in launcher.DTYPES and q.shape[2] in launcher.HEAD_DIMS:
        return resolved
    if backend != "auto":
        supported = f"{launcher.DTYPES} at head sizes {launcher.HEAD_DIMS}"
        raise ValueError(f"backend {backend!r} supports {supported}, not {q.dtype} at head size {q.shape[2]}")
    return "reference"


def _validate_layout(
    name: str, row_count: int, cu_seqlens: Tensor, sequence_count: int, max_seqlen: int
) -> VarlenLayout:
    """Validates the layout of the `row_count` rows of `name`, "q" or "k", and converts it to what the kernels take."""
    dtype = cu_seqlens.dtype
    if dtype.is_floating_point:
        raise ValueError(f"cu_seqlens_{name} must have an integer dtype, not {dtype}")
    if cu_seqlens.is_cpu and not torch.compiler.is_compiling():
        offsets = cu_seqlens.tolist()
        seqlens = [end - start for start, end in itertools.pairwise(offsets)]
        if offsets[0] != 0 or min(seqlens) < 0 or offsets[-1] > row_count:
            raise ValueError(
                f"cu_seqlens_{name} must be non-decreasing from 0 to at most the {row_count} rows of {name}, "
                f"not {reprlib.repr(offsets)}"
            )
        if max(seqlens) > max_seqlen:
            raise ValueError(f"max_seqlen_{name} is {max_seqlen}, but a sequence has {max(seqlens)} rows")
        if min(seqlens) * sequence_count == row_count:  # equal lengths and no padding
            return VarlenLayout(sequence_count, seqlens[0])
    if dtype != torch.int32 or not cu_seqlens.is_contiguous():
        cu_seqlens = cu_seqlens.int().contiguous()
    if type(max_seqlen) is not int and not isinstance(max_seqlen, torch.SymInt):
        max_seqlen = int(max_seqlen)  # a tensor, such as `lengths.max()`, would reach the kernel as an address
    return VarlenLayout(sequence_count, max_seqlen, cu_seqlens)

"""Attention on packed sequences through other libraries' GPU kernels: PyTorch's FlashAttention, and xformers."""

import contextlib
import threading

import torch
from torch import Tensor

from radioformer_fast.kernels.varlen import VarlenLayout

# `sdpa_kernel` saves and restores process-wide flags, so overlapping calls would leave the other kernels disabled.
_SDPA_FLAGS_LOCK = threading.Lock()


def compute_external_attention(
    q: Tensor, k: Tensor, v: Tensor, queries: VarlenLayout, keys: VarlenLayout, backend: str
) -> Tensor:
    """Like `compute_attention`, for the `backend` "flash" or "xformers"."""
    cu_seqlens_q = queries.get_cu_seqlens(q.device)
    cu_seqlens_k = keys.get_cu_seqlens(q.device)
    # Neither library writes the rows past the last sequence, in the output or in the gradients.
    may_have_padding = queries.cu_seqlens is not None or keys.cu_seqlens is not None
    if may_have_padding:
        q = _zero_padding_rows(q, cu_seqlens_q)
        k = _zero_padding_rows(k, cu_seqlens_k)
        v = _zero_padding_rows(v, cu_seqlens_k)
    if backend == "flash":
        out = _run_flash(q, k, v, cu_seqlens_q, cu_seqlens_k, queries.max_seqlen, keys.max_seqlen)
    else:
        out = _run_xformers(q, k, v, cu_seqlens_q, cu_seqlens_k)
    return _zero_padding_rows(out, cu_seqlens_q) if may_have_padding else out


def _zero_padding_rows(packed: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Zeroes the rows of `packed` past the last sequence, and in the backward pass their gradients."""
    valid_mask = torch.arange(len(packed), device=packed.device)[:, None, None] < cu_seqlens[-1]
    return torch.where(valid_mask, packed, 0)


def _run_flash(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int
) -> Tensor:
    from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

    if q.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"backend 'flash' supports fp16 and bf16, not {q.dtype}")
    lock = contextlib.nullcontext() if torch.compiler.is_compiling() else _SDPA_FLAGS_LOCK
    with lock, sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # otherwise PyTorch selects cuDNN on an H100
        out = varlen.varlen_attn(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    assert isinstance(out, Tensor)
    return out


def _run_xformers(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Tensor:
    from xformers.ops import fmha, memory_efficient_attention

    # The mask is built from lengths on the host, so this backend synchronizes with the GPU.
    seqlens_q = cu_seqlens_q.diff().tolist()
    seqlens_k = cu_seqlens_k.diff().tolist()
    mask = fmha.BlockDiagonalMask.from_seqlens(seqlens_q, seqlens_k, device=q.device)
    return memory_efficient_attention(q[None], k[None], v[None], attn_bias=mask)[0]

"""The known-answer check of the Triton attention kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from . import self_check
from .ops import attention_autograd
from .reference.attention import compute_reference_attention
from .varlen import VarlenLayout

SUBJECT = "Triton attention"
SEQUENCE_COUNT = 2
MIN_SEQLEN = 2
MAX_SEQLEN = 129  # all longer sequences use the same compiled kernel
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class AttentionConfig(NamedTuple):
    """The properties that select a compiled kernel. Checking the caller's configuration avoids compiling another."""

    dtype: torch.dtype
    head_count: int = 6
    head_dim: int = 32
    queries: VarlenLayout = VarlenLayout(1, 9)
    keys: VarlenLayout = VarlenLayout(1, 9)
    differentiable: bool = True


def verify_attention(config: AttentionConfig, device: torch.device, *, required: bool) -> bool:
    """See `self_check.verify_subject`. Each dtype and head size is checked once with gradients and once without."""
    variant = (config.dtype, config.head_dim, config.differentiable)
    check = functools.partial(check_attention, config, device)
    return self_check.verify_subject(SUBJECT, device, check, required=required, variant=variant)


def check_attention(config: AttentionConfig, device: torch.device) -> None:
    """Raises if the kernels for `config` fail on `device` or disagree with the fp64 reference."""
    input_sets = [_make_inputs(config, seed) for seed in range(2)]
    run_kernels = functools.partial(_run_kernels, config)
    run_reference = functools.partial(_run_reference, config)
    self_check.compare_replays(run_kernels, run_reference, input_sets, device, TOLERANCES[config.dtype])


def _get_check_seqlen(caller_layout: VarlenLayout) -> int:
    return min(max(caller_layout.max_seqlen, MIN_SEQLEN), MAX_SEQLEN)


def _make_inputs(config: AttentionConfig, seed: int) -> list[Tensor]:
    """Returns q, k, v, d_out, cu_seqlens_q and cu_seqlens_k. `seed` is 0 or 1, and also changes the lengths."""
    generator = torch.Generator().manual_seed(seed)
    seqlen_q = _get_check_seqlen(config.queries)
    seqlen_k = _get_check_seqlen(config.keys)
    inputs = []
    for seqlen in (seqlen_q, seqlen_k, seqlen_k, seqlen_q):
        shape = (SEQUENCE_COUNT * seqlen, config.head_count, config.head_dim)
        inputs.append(torch.randn(shape, generator=generator, dtype=config.dtype))
    for seqlen in (seqlen_q, seqlen_k):
        inputs.append(torch.tensor([0, seqlen - seed, 2 * seqlen - 1], dtype=torch.int32))  # the last row is padding
    return inputs


def _make_layout(caller_layout: VarlenLayout, cu_seqlens: Tensor) -> VarlenLayout:
    """Returns a layout that selects the same kernel as `caller_layout`."""
    has_cu_seqlens = caller_layout.cu_seqlens is not None
    return VarlenLayout(SEQUENCE_COUNT, _get_check_seqlen(caller_layout), cu_seqlens if has_cu_seqlens else None)


def _run_kernels(
    config: AttentionConfig, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> dict[str, Tensor]:
    queries = _make_layout(config.queries, cu_seqlens_q)
    keys = _make_layout(config.keys, cu_seqlens_k)
    layout_arguments = attention_autograd.flatten_layouts(queries, keys)
    out, lse = attention_autograd.run_forward(q, k, v, *layout_arguments, "triton")
    if not config.differentiable:
        return {"out": out}
    dq, dk, dv = attention_autograd.run_backward(d_out, out, lse, q, k, v, *layout_arguments, "triton")
    return {"out": out, "dq": dq, "dk": dk, "dv": dv}


@torch.enable_grad()
def _run_reference(
    config: AttentionConfig, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor
) -> dict[str, Tensor]:
    queries = _make_layout(config.queries, cu_seqlens_q)
    keys = _make_layout(config.keys, cu_seqlens_k)
    q = q.double().requires_grad_()
    k = k.double().requires_grad_()
    v = v.double().requires_grad_()
    out = compute_reference_attention(q, k, v, queries, keys)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), d_out.double())
    return {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}

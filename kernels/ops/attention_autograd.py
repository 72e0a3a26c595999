"""The "cpu" and "triton" attention kernels with autograd support, through three entry points.

- `run_inference`: no gradients.
- `EagerAttention`: gradients in eager mode, with less host overhead than an operator.
- `call_operator`: the custom operator `radioformer::attention`, which torch.compile can trace.

`lse` is the log-sum-exp of each query's scores, (query rows, heads) fp32, which the backward pass reads.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from radioformer_fast.kernels.cpu import attention as cpu_attention
from radioformer_fast.kernels.varlen import VarlenLayout

SHARED_LSE_NUMEL = 1 << 19
_shared_lse_buffers: dict[int, Tensor] = {}  # by device index; never freed, because captured graphs write to them

# cu_seqlens_q, cu_seqlens_k, sequence_count, max_seqlen_q and max_seqlen_k: an operator cannot take a NamedTuple.
FlatLayouts = tuple[Tensor | None, Tensor | None, int, int, int]
EagerOptions = tuple[VarlenLayout, VarlenLayout, str]  # queries, keys and backend


class _AutogradContext(Protocol):
    """The members of autograd's `ctx` that this module uses."""

    saved_tensors: tuple[Tensor, ...]
    save_for_backward: Callable[..., None]
    mark_non_differentiable: Callable[..., None]
    eager_options: EagerOptions
    scalar_arguments: tuple[object, ...]


def get_launcher(backend: str) -> ModuleType:
    """Returns the module with the forward `launch`, DTYPES and HEAD_DIMS of `backend`."""
    if backend == "cpu":
        return cpu_attention
    from radioformer_fast.kernels.gpu import attention as gpu_attention  # imports Triton

    return gpu_attention


_get_cached_launcher = functools.cache(get_launcher)  # Dynamo traces `get_launcher`, and warns about a cached function


@functools.cache
def _get_backward_launcher(backend: str) -> ModuleType:
    """Returns the module with the backward `launch` of `backend`."""
    if backend == "cpu":
        return cpu_attention
    from radioformer_fast.kernels.gpu import attention_backward  # imports Triton

    return attention_backward


def _make_heads_contiguous(tensor: Tensor) -> Tensor:
    """Copies `tensor` only if its last two dimensions are not contiguous: the kernels take any row stride."""
    if tensor.is_contiguous() or tensor.stride()[1:] == (tensor.shape[2], 1):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _allocate_output(template: Tensor, cu_seqlens: Tensor | None = None, backend: str | None = None) -> Tensor:
    """Returns a contiguous tensor like `template`. The CPU kernels do not write padding rows, so it zeroes those."""
    allocate = torch.zeros_like if cu_seqlens is not None and backend == "cpu" else torch.empty_like
    return allocate(template, memory_format=torch.contiguous_format)


def _allocate_lse(q: Tensor) -> Tensor:
    row_count, head_count, _ = q.shape
    return q.new_empty((row_count, head_count), dtype=torch.float32)


def _launch_forward(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor, queries: VarlenLayout, keys: VarlenLayout, backend: str
) -> Tensor:
    """Writes `lse`, and returns the output."""
    out = _allocate_output(q, queries.cu_seqlens, backend)
    tensors = (_make_heads_contiguous(q), _make_heads_contiguous(k), _make_heads_contiguous(v), out)
    _get_cached_launcher(backend).launch(tensors, lse, queries, keys)
    return out


def _launch_backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: VarlenLayout,
    keys: VarlenLayout,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    dq = _allocate_output(q, queries.cu_seqlens, backend)
    dk = _allocate_output(k, keys.cu_seqlens, backend)
    dv = _allocate_output(v, keys.cu_seqlens, backend)
    tensors = (*map(_make_heads_contiguous, (q, k, v, out, d_out)), dq, dk, dv)
    _get_backward_launcher(backend).launch(tensors, lse.contiguous(), queries, keys)
    return dq, dk, dv


def run_inference(q: Tensor, k: Tensor, v: Tensor, queries: VarlenLayout, keys: VarlenLayout, backend: str) -> Tensor:
    """Runs the forward pass. Nothing reads `lse`, so calls on a GPU share one buffer, which saves an allocation."""
    device_index = q.get_device()
    if device_index < 0 or q.numel() > SHARED_LSE_NUMEL * q.shape[2]:
        lse = _allocate_lse(q)
    elif device_index in _shared_lse_buffers:
        lse = _shared_lse_buffers[device_index]
    elif torch.cuda.is_current_stream_capturing():  # the shared buffer must not be in a graph's memory pool
        lse = _allocate_lse(q)
    else:
        lse = _shared_lse_buffers.setdefault(device_index, q.new_empty(SHARED_LSE_NUMEL, dtype=torch.float32))
    return _launch_forward(q, k, v, lse, queries, keys, backend)


class EagerAttention(torch.autograd.Function):
    """Does not return `lse`, because autograd would allocate zeros as its gradient."""

    @staticmethod
    def forward(ctx: _AutogradContext, q: Tensor, k: Tensor, v: Tensor, options: EagerOptions) -> Tensor:
        queries, keys, backend = options
        lse = _allocate_lse(q)
        out = _launch_forward(q, k, v, lse, queries, keys, backend)
        # Both cu_seqlens are saved only so that autograd detects an in-place change.
        ctx.save_for_backward(out, lse, q, k, v, queries.cu_seqlens, keys.cu_seqlens)
        ctx.eager_options = options
        return out

    @staticmethod
    def backward(ctx: _AutogradContext, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (d_out,) = output_gradients
        out, lse, q, k, v, _, _ = ctx.saved_tensors
        queries, keys, backend = ctx.eager_options
        if torch.is_grad_enabled():  # with create_graph=True, the operator makes a second derivative raise an error
            dq, dk, dv = _backward_op(d_out, out, lse, q, k, v, *flatten_layouts(queries, keys), backend)
        else:
            dq, dk, dv = _launch_backward(d_out, out, lse, q, k, v, queries, keys, backend)
        return dq, dk, dv, None


def call_operator(q: Tensor, k: Tensor, v: Tensor, queries: VarlenLayout, keys: VarlenLayout, backend: str) -> Tensor:
    out, _ = _forward_op(q, k, v, *flatten_layouts(queries, keys), backend)
    return out


def flatten_layouts(queries: VarlenLayout, keys: VarlenLayout) -> FlatLayouts:
    return queries.cu_seqlens, keys.cu_seqlens, queries.sequence_count, queries.max_seqlen, keys.max_seqlen


def run_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    sequence_count: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The implementation of the forward operator. Returns the output and `lse`."""
    lse = _allocate_lse(q)
    queries = VarlenLayout(sequence_count, max_seqlen_q, cu_seqlens_q)
    keys = VarlenLayout(sequence_count, max_seqlen_k, cu_seqlens_k)
    return _launch_forward(q, k, v, lse, queries, keys, backend), lse


def run_backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    sequence_count: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The implementation of the backward operator. Returns dq, dk and dv."""
    queries = VarlenLayout(sequence_count, max_seqlen_q, cu_seqlens_q)
    keys = VarlenLayout(sequence_count, max_seqlen_k, cu_seqlens_k)
    return _launch_backward(d_out, out, lse, q, k, v, queries, keys, backend)


_forward_op = torch.library.custom_op("radioformer::attention", run_forward, mutates_args=())
_backward_op = torch.library.custom_op("radioformer::attention_backward", run_backward, mutates_args=())


@_forward_op.register_fake
def _run_fake_forward(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _allocate_output(q), _allocate_lse(q)


@_backward_op.register_fake
def _run_fake_backward(
    d_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return _allocate_output(q), _allocate_output(k), _allocate_output(v)


def _setup_context(ctx: _AutogradContext, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, cu_seqlens_q, cu_seqlens_k, *scalar_arguments = inputs
    out, lse = output
    ctx.save_for_backward(out, lse, q, k, v, cu_seqlens_q, cu_seqlens_k)
    ctx.mark_non_differentiable(lse)
    ctx.scalar_arguments = tuple(scalar_arguments)


def _compute_gradients(ctx: _AutogradContext, d_out: Tensor, _d_lse: Tensor) -> tuple[Tensor | None, ...]:
    """Returns one gradient for each argument of `run_forward`. Only q, k and v have one."""
    dq, dk, dv = _backward_op(d_out, *ctx.saved_tensors, *ctx.scalar_arguments)
    return dq, dk, dv, None, None, None, None, None, None


_forward_op.register_autograd(_compute_gradients, setup_context=_setup_context)

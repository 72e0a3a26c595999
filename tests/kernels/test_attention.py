"""`attention` on every backend, against the formula in fp64."""

import functools
import itertools
from typing import NamedTuple

import pytest
import torch
from helpers import HAS_GPU, get_backend_device, needs_gpu
from hypothesis import given
from hypothesis import strategies as st

from radioformer_fast.kernels import attention
from radioformer_fast.kernels.ops import attention_autograd

# Query lengths and key lengths: the network's attention shapes, then edge cases.
SEQLENS = {
    "points": ([9, 1, 16], [9, 1, 16]),
    "points to patches": ([9, 5], [256, 256]),
    "one map's points to patches": ([9], [256]),
    "patches to points": ([256, 256], [9, 3]),
    "patches": ([256], [256]),
    "many points": ([150, 33], [150, 33]),
    "empty sequences": ([0, 7, 4, 0], [5, 0, 20, 0]),
}
CUSTOM_BACKENDS = ["cpu", "triton"]
BACKENDS_AND_DTYPES = [
    ("reference", torch.float32),
    ("cpu", torch.float32),
    ("cpu", torch.bfloat16),
    pytest.param("triton", torch.float32, marks=pytest.mark.slow),
    pytest.param("triton", torch.float16, marks=pytest.mark.slow),
    pytest.param("triton", torch.bfloat16, marks=needs_gpu),  # the interpreter computes bf16 incorrectly
    ("flash", torch.float16),
    ("flash", torch.bfloat16),
    ("xformers", torch.float16),
]


class AttentionInputs(NamedTuple):
    """The positional arguments of `attention`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int

    def map_qkv(self, function):
        return self._replace(q=function(self.q), k=function(self.k), v=function(self.v))


def make_inputs(seqlens_q, seqlens_k, device, dtype=torch.float32, head_count=2, head_dim=32, padding_row_count=0):
    """Returns random `AttentionInputs`, and a gradient for the output."""
    generator = torch.Generator().manual_seed(0)

    def make_rows(seqlens):
        row_count = sum(seqlens) + padding_row_count
        return torch.randn(row_count, head_count, head_dim, generator=generator).to(device, dtype)

    def make_cu_seqlens(seqlens):
        return torch.tensor([0, *itertools.accumulate(seqlens)], dtype=torch.int32, device=device)

    inputs = AttentionInputs(
        q=make_rows(seqlens_q),
        k=make_rows(seqlens_k),
        v=make_rows(seqlens_k),
        cu_seqlens_q=make_cu_seqlens(seqlens_q),
        cu_seqlens_k=make_cu_seqlens(seqlens_k),
        max_seqlen_q=max(seqlens_q),
        max_seqlen_k=max(seqlens_k),
    )
    return inputs, make_rows(seqlens_q)


def compute_naive_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, *_max_seqlens):
    out = torch.zeros_like(q)
    q_bounds = itertools.pairwise(cu_seqlens_q.tolist())
    k_bounds = itertools.pairwise(cu_seqlens_k.tolist())
    for (q_start, q_end), (k_start, k_end) in zip(q_bounds, k_bounds, strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[q_start:q_end], k[k_start:k_end]) / q.shape[2] ** 0.5
        out[q_start:q_end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[k_start:k_end])
    return out


def compute_output_and_gradients(function, inputs, d_out):
    leaves = inputs.map_qkv(lambda tensor: tensor.detach().requires_grad_())
    out = function(*leaves)
    dq, dk, dv = torch.autograd.grad(out, (leaves.q, leaves.k, leaves.v), d_out)
    return {"out": out, "dq": dq, "dk": dk, "dv": dv}


def bind_backend(backend):
    return functools.partial(attention, backend=backend)


def assert_matches_formula(function, inputs, d_out):
    """The error of the output and of each gradient is at most twice that of plain PyTorch at the same precision."""
    inputs_fp64 = inputs.map_qkv(torch.Tensor.double)
    expected_results = compute_output_and_gradients(compute_naive_attention, inputs_fp64, d_out.double())
    baseline_results = compute_output_and_gradients(compute_naive_attention, inputs, d_out)
    actual_results = compute_output_and_gradients(function, inputs, d_out)
    for name, expected in expected_results.items():
        actual = actual_results[name]
        baseline = baseline_results[name]
        assert (actual.shape, actual.dtype) == (baseline.shape, baseline.dtype)
        # With one key, plain PyTorch's gradients are exactly zero, but a fused kernel's have a rounding error.
        rounding_error = torch.finfo(actual.dtype).eps * max(expected.norm(), d_out.float().norm())
        rounding_error *= 4 if actual.dtype == torch.float32 else 1
        assert (actual - expected).norm() <= 2 * (baseline - expected).norm() + rounding_error, name


@pytest.mark.parametrize("case_name", SEQLENS)
@pytest.mark.parametrize(("backend", "dtype"), BACKENDS_AND_DTYPES, ids=str)
@pytest.mark.sanitize
def test_attention_output_and_gradients_match_formula(backend, dtype, case_name, nan_filled_allocations):
    inputs, d_out = make_inputs(*SEQLENS[case_name], get_backend_device(backend), dtype)
    assert_matches_formula(bind_backend(backend), inputs, d_out)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
@given(
    seqlen_pairs=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 300)), min_size=1, max_size=4),
    head_count=st.integers(1, 3),
    head_dim=st.sampled_from([32, 64, 96, 128]),
)
def test_cpu_attention_supports_any_lengths_on_every_isa(
    isa, dtype, seqlen_pairs, head_count, head_dim, nan_filled_allocations
):
    seqlens_q, seqlens_k = zip(*seqlen_pairs, strict=True)
    inputs, d_out = make_inputs(seqlens_q, seqlens_k, "cpu", dtype, head_count, head_dim, padding_row_count=1)
    assert_matches_formula(bind_backend("cpu"), inputs, d_out)


@pytest.mark.parametrize("head_dim", [16, 64, 128])
@pytest.mark.sanitize
def test_triton_attention_supports_other_head_sizes(head_dim, nan_filled_allocations):
    inputs, d_out = make_inputs([20, 3], [40, 17], get_backend_device("triton"), head_dim=head_dim, padding_row_count=2)
    assert_matches_formula(bind_backend("triton"), inputs, d_out)


@pytest.mark.parametrize("backend", CUSTOM_BACKENDS)
def test_attention_supports_strided_inputs_and_gradients(backend):
    inputs, d_out = make_inputs([9, 20], [9, 20], get_backend_device(backend))
    interleaved_q, interleaved_k = torch.stack([inputs.q, inputs.k], 1).unbind(1)
    strided_inputs = inputs._replace(q=interleaved_q, k=interleaved_k, v=inputs.v.mT.contiguous().mT)
    assert_matches_formula(bind_backend(backend), strided_inputs, d_out[:1, :1].expand_as(d_out))


@pytest.mark.parametrize("backend", CUSTOM_BACKENDS)
def test_attention_does_not_overflow_on_large_scores(backend):
    inputs, _ = make_inputs([20], [200], get_backend_device(backend))
    inputs = inputs._replace(q=inputs.q * 300)
    actual = attention(*inputs, backend=backend)
    expected = compute_naive_attention(*inputs)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", CUSTOM_BACKENDS)
@pytest.mark.slow
def test_attention_operator_passes_opcheck(backend):
    inputs, _ = make_inputs([3, 5], [4, 2], get_backend_device(backend))
    *tensors, max_seqlen_q, max_seqlen_k = inputs.map_qkv(torch.Tensor.requires_grad_)
    sequence_count = 2
    arguments = (*tensors, sequence_count, max_seqlen_q, max_seqlen_k, backend)
    statuses = torch.library.opcheck(torch.ops.radioformer.attention, arguments)
    assert set(statuses.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", CUSTOM_BACKENDS)
@pytest.mark.slow
def test_attention_compiles_once_for_any_lengths(backend):
    device = get_backend_device(backend)
    torch.compiler.reset()
    compiler = "inductor" if HAS_GPU else "aot_eager"
    compiled = torch.compile(bind_backend(backend), fullgraph=True, dynamic=True, backend=compiler)
    assert_matches_formula(compiled, *make_inputs([9, 5], [20, 7], device, head_count=6))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_formula(compiled, *make_inputs([4, 13, 8], [3, 30, 11], device, head_count=6))


def test_triton_attention_tolerates_stale_max_seqlen():
    """A replayed CUDA graph keeps the `max_seqlen` that it was captured with."""
    inputs, _ = make_inputs([40, 3], [70, 5], get_backend_device("triton"))
    *tensors, _, _ = inputs
    actual, _ = attention_autograd.run_forward(
        *tensors, sequence_count=2, max_seqlen_q=9, max_seqlen_k=9, backend="triton"
    )
    expected = compute_naive_attention(*inputs)
    torch.testing.assert_close(actual, expected)


@needs_gpu
def test_triton_attention_supports_offsets_beyond_int32():
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < 12e9:
        pytest.skip("needs 12 GB on the GPU")
    seqlen = 16
    rows = torch.randn(seqlen * 700_000, 6, 32, device="cuda", dtype=torch.float16)
    cu_seqlens = torch.arange(0, len(rows) + 1, seqlen, device="cuda")
    actual = attention(rows, rows, rows, cu_seqlens, cu_seqlens, seqlen, seqlen, backend="triton")[-seqlen:]
    last_rows = rows[-seqlen:]
    expected = compute_naive_attention(last_rows, last_rows, last_rows, cu_seqlens[:2], cu_seqlens[:2])
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)


@needs_gpu
def test_triton_attention_runs_on_current_stream():
    inputs, _ = make_inputs([256], [256], "cuda")
    expected = attention(*inputs._replace(q=2 * inputs.q), backend="triton")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would read q before it is doubled
        inputs.q.mul_(2)
        actual = attention(*inputs, backend="triton")
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"k": torch.zeros(6, 3, 32)}, r"k and v both \(key rows, heads, dim\), not .*\(6, 3, 32\)"),
        ({"v": torch.zeros(6, 2, 32, dtype=torch.float16)}, "same floating-point dtype"),
        ({"v": torch.zeros(6, 2, 32, device="meta")}, "on one device, not cpu, cpu, meta"),
        ({"cu_seqlens_q": torch.tensor([0, 3, 99])}, r"cu_seqlens_q must be non-decreasing .* not \[0, 3, 99\]"),
        ({"cu_seqlens_q": torch.tensor([0, 5, 3])}, "cu_seqlens_q must be non-decreasing"),
        ({"cu_seqlens_q": torch.tensor([0.0, 3, 8])}, "cu_seqlens_q must have an integer dtype"),
        ({"cu_seqlens_k": torch.tensor([0, 6])}, r"sequences \+ 1"),
        ({"max_seqlen_k": 3}, "max_seqlen_k is 3"),
        ({"backend": "fast"}, "backend must be"),
    ],
)
def test_attention_rejects_invalid_arguments(overrides, message):
    inputs, _ = make_inputs([3, 5], [4, 2], "cpu")
    with pytest.raises(ValueError, match=message):
        attention(**inputs._asdict() | overrides)


def test_attention_falls_back_only_for_auto():
    inputs, _ = make_inputs([3], [4], get_backend_device("cpu"), head_dim=20)
    torch.testing.assert_close(attention(*inputs), compute_naive_attention(*inputs))
    with pytest.raises(ValueError, match="head sizes"):
        attention(*inputs, backend="cpu")
    with pytest.raises(RuntimeError, match="needs a CUDA GPU"):
        attention(*inputs, backend="flash")

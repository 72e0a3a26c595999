"""The attention op alone, in the network's four shapes. SDPA gets inputs that are already padded."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from radioformer_fast.bench.competitors import get_fastest_dtype
from radioformer_fast.bench.harness import PACKAGE_RUNNER, BenchmarkConfig, Call, CallBuilder, Case, CaseSpec
from radioformer_fast.kernels import attention
from radioformer_fast.kernels.varlen import VarlenLayout, pad_sequences
from radioformer_fast.models.radioformer import EMBED_DIM, HEAD_COUNT, HEAD_DIM, PATCH_COUNT
from radioformer_fast.training.data.workloads import sample_point_counts

# For each pattern, whether the queries and the keys are points. Otherwise they are patches.
ATTENTION_PATTERNS = {
    "points": (True, True),
    "points to patches": (True, False),
    "patches to points": (False, True),
    "patches": (False, False),
}
DEFAULT_POINT_COUNT = 9
# The cost of the forward and backward passes together, relative to the forward pass.
BACKWARD_FLOP_FACTOR = 3.5
BACKWARD_BYTE_FACTOR = 3


@dataclass(frozen=True)
class AttentionInputs:
    qkv: list[Tensor]  # packed, (rows, HEAD_COUNT, HEAD_DIM)
    query_lengths: list[int]
    key_lengths: list[int]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    has_backward: bool

    @property
    def varlen_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        return self.cu_seqlens_q, self.cu_seqlens_k, max(self.query_lengths), max(self.key_lengths)


def generate_case_specs(config: BenchmarkConfig) -> Iterator[CaseSpec]:
    shapes: list[tuple[int, int | None]] = [(1, DEFAULT_POINT_COUNT)]  # map count and point count; None is ragged
    if not config.quick:
        batch_size = 256 if config.device.type == "cuda" else 16
        shapes += [(batch_size, DEFAULT_POINT_COUNT), (batch_size, None), (1, 1000)]
    for pattern, (map_count, point_count), has_backward in itertools.product(ATTENTION_PATTERNS, shapes, (False, True)):
        name = f"{pattern}, batch {map_count}"
        if any(ATTENTION_PATTERNS[pattern]):
            name += f", K {point_count or 'ragged'}"
        elif point_count != DEFAULT_POINT_COUNT:
            continue  # attention among patches does not depend on the point count
        if has_backward:
            name += ", with backward"
        yield CaseSpec(name, partial(_build_case, pattern, map_count, point_count, has_backward, config))


def _build_case(
    pattern: str, map_count: int, point_count: int | None, has_backward: bool, config: BenchmarkConfig
) -> Case:
    query_lengths, key_lengths = (
        sample_point_counts(map_count, point_count if is_points else PATCH_COUNT)
        for is_points in ATTENTION_PATTERNS[pattern]
    )
    inputs = _sample_inputs(query_lengths, key_lengths, has_backward, config)
    builders: dict[str, CallBuilder] = {
        PACKAGE_RUNNER: partial(_build_package_call, inputs, config.backend),
        "SDPA": partial(_build_sdpa_call, inputs, None),
    }
    if config.device.type == "cuda":
        builders |= {
            "SDPA flash": partial(_build_sdpa_call, inputs, SDPBackend.FLASH_ATTENTION),
            "SDPA cuDNN": partial(_build_sdpa_call, inputs, SDPBackend.CUDNN_ATTENTION),
            "varlen_attn": partial(_build_varlen_attn_call, inputs),
            "varlen_attn flash": partial(_build_package_call, inputs, "flash"),
            "xformers": partial(_build_package_call, inputs, "xformers"),
        }
    fp32_inputs = replace(inputs, qkv=[tensor.float() for tensor in inputs.qkv])
    q, k, v = inputs.qkv
    score_count = sum(queries * keys for queries, keys in zip(query_lengths, key_lengths, strict=True))
    forward_byte_count = 2 * q.nbytes + k.nbytes + v.nbytes  # the output has the size of q
    return Case(
        builders,
        _build_package_call(fp32_inputs, "reference"),
        flop_count=4 * EMBED_DIM * score_count * (BACKWARD_FLOP_FACTOR if has_backward else 1),
        byte_count=forward_byte_count * (BACKWARD_BYTE_FACTOR if has_backward else 1),
    )


def _sample_inputs(
    query_lengths: list[int], key_lengths: list[int], has_backward: bool, config: BenchmarkConfig
) -> AttentionInputs:
    device = config.device
    dtype = torch.float16 if config.backend == "triton" else get_fastest_dtype(device)  # the interpreter has no bf16
    generator = torch.Generator().manual_seed(0)
    qkv = [
        torch.randn(sum(lengths), HEAD_COUNT, HEAD_DIM, generator=generator).to(device, dtype)
        for lengths in (query_lengths, key_lengths, key_lengths)
    ]
    cu_seqlens_q, cu_seqlens_k = (
        torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (query_lengths, key_lengths)
    )
    return AttentionInputs(qkv, query_lengths, key_lengths, cu_seqlens_q, cu_seqlens_k, has_backward)


def _bind_inputs(function: Callable[..., Tensor], qkv: Sequence[Tensor], has_backward: bool) -> Callable[[], Tensor]:
    """Returns a call that gives the output of `function`, or with `has_backward` the gradient of the queries."""
    if not has_backward:
        return lambda: function(*qkv)
    leaves = [tensor.clone().requires_grad_() for tensor in qkv]
    output_gradient = torch.ones_like(qkv[0])
    return lambda: torch.autograd.grad(function(*leaves), leaves, output_gradient)[0]


def _build_package_call(inputs: AttentionInputs, backend: str) -> Call:
    arguments = inputs.varlen_arguments
    return _bind_inputs(
        lambda q, k, v: attention(q, k, v, *arguments, backend=backend), inputs.qkv, inputs.has_backward
    )


def _build_varlen_attn_call(inputs: AttentionInputs) -> Call:
    from torch.nn.attention.varlen import varlen_attn

    arguments = inputs.varlen_arguments
    function: Callable[..., Tensor] = varlen_attn  # type: ignore[assignment]
    return _bind_inputs(lambda q, k, v: function(q, k, v, *arguments), inputs.qkv, inputs.has_backward)


def _build_sdpa_call(inputs: AttentionInputs, sdpa_backend: SDPBackend | None) -> Call:
    """sdpa_backend: None lets PyTorch select the kernel."""
    packed_q, packed_k, packed_v = inputs.qkv
    key_layout = _build_layout(inputs.key_lengths, inputs.cu_seqlens_k)
    padded_q, query_mask = pad_sequences(packed_q, _build_layout(inputs.query_lengths, inputs.cu_seqlens_q))
    padded_k, key_mask = pad_sequences(packed_k, key_layout)
    padded_v, _ = pad_sequences(packed_v, key_layout)
    attention_mask = None if key_mask is None else key_mask[:, None, None]

    def apply_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(sdpa_backend) if sdpa_backend else contextlib.nullcontext():
            return F.scaled_dot_product_attention(q, k, v, attention_mask)

    heads_first = [tensor.transpose(1, 2) for tensor in (padded_q, padded_k, padded_v)]
    padded_call = _bind_inputs(apply_sdpa, heads_first, inputs.has_backward)
    call_indices = itertools.count()

    def run_sdpa() -> Tensor:
        """Only the first output is compared with the reference, so the timed calls skip the unpadding."""
        if next(call_indices) > 0:
            return padded_call()
        output = padded_call().transpose(1, 2)
        return output if query_mask is None else output[query_mask]

    return run_sdpa


def _build_layout(lengths: list[int], cu_seqlens: Tensor) -> VarlenLayout:
    is_ragged = min(lengths) != max(lengths)
    return VarlenLayout(len(lengths), max(lengths), cu_seqlens if is_ragged else None)

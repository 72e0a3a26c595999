"""Calls that together launch every Triton kernel, for tile tuning and for the resource report."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from radioformer_fast.inference.fused import gpu as fused_gpu
from radioformer_fast.kernels.ops import attention_autograd
from radioformer_fast.kernels.varlen import VarlenLayout
from radioformer_fast.models.radioformer import HEAD_COUNT, HEAD_DIM, PATCH_COUNT, RadioFormer
from radioformer_fast.models.serialization import load_model
from radioformer_fast.training.data.workloads import make_workload

type KernelWorkload = Callable[[], Tensor | Sequence[Tensor]]

# One sequence length for each class of attention tile configs.
SHORT_SEQLEN = 9
MEDIUM_SEQLEN = 25
LONG_SEQLEN = PATCH_COUNT
MAX_HEAD_DIM = 128  # in fp32, this needs the most shared memory


def generate_kernel_workloads(device: torch.device, batch_size: int, *, all_dtypes: bool) -> Iterator[KernelWorkload]:
    """Yields calls that launch every case of tiles.json, provided that `batch_size` is at least 64.

    all_dtypes: also covers bf16 attention and the largest head dimension.
    """
    for query_length, key_length in itertools.product((SHORT_SEQLEN, MEDIUM_SEQLEN, LONG_SEQLEN), repeat=2):
        if all_dtypes and MEDIUM_SEQLEN not in (query_length, key_length):
            yield _build_attention_workload(device, batch_size, query_length, key_length, torch.bfloat16)
        yield _build_attention_workload(device, batch_size, query_length, key_length, torch.float16)
    yield _build_attention_workload(device, batch_size, LONG_SEQLEN, LONG_SEQLEN, torch.float32)
    if all_dtypes:
        yield _build_attention_workload(device, batch_size, LONG_SEQLEN, LONG_SEQLEN, torch.float32, MAX_HEAD_DIM)

    model = load_model("paper", device=device, backend="reference").requires_grad_(False)
    fused_gpu.fuse_modules(model)
    network_shapes = (
        (1, SHORT_SEQLEN),
        (batch_size, SHORT_SEQLEN),
        (1, 100),
        (min(batch_size, 16), MEDIUM_SEQLEN),
        (batch_size, MEDIUM_SEQLEN),
        (min(batch_size, 48), SHORT_SEQLEN),  # too few maps for the fused point stream
    )
    for map_count, point_count in network_shapes:
        yield _build_network_workload(model, device, map_count, point_count)


def _build_attention_workload(
    device: torch.device,
    sequence_count: int,
    query_length: int,
    key_length: int,
    dtype: torch.dtype,
    head_dim: int = HEAD_DIM,
) -> KernelWorkload:
    """Returns a call of the forward and backward attention kernels."""
    q, k, v = (
        torch.randn(sequence_count * length, HEAD_COUNT, head_dim, device=device, dtype=dtype)
        for length in (query_length, key_length, key_length)
    )
    cu_seqlens_q = VarlenLayout(sequence_count, query_length).get_cu_seqlens(device)
    cu_seqlens_k = VarlenLayout(sequence_count, key_length).get_cu_seqlens(device)
    layout = (cu_seqlens_q, cu_seqlens_k, sequence_count, query_length, key_length, "triton")

    def run_attention() -> Sequence[Tensor]:
        output, lse = attention_autograd.run_forward(q, k, v, *layout)
        output_gradient = q
        return attention_autograd.run_backward(output_gradient, output, lse, q, k, v, *layout)

    return run_attention


def _build_network_workload(
    model: RadioFormer, device: torch.device, map_count: int, point_count: int
) -> KernelWorkload:
    inputs = make_workload(map_count, point_count).to_padded_inputs()
    buildings, points, values = (tensor.to(device) for tensor in inputs)
    building_mask = buildings.byte()
    readings = torch.cat([points, values[..., None]], -1).flatten(0, 1)
    layout = VarlenLayout(map_count, point_count, VarlenLayout(map_count, point_count).get_cu_seqlens(device))
    return lambda: model.decode(model.encode_buildings(building_mask), readings, layout)

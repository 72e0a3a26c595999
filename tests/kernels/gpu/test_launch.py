"""The launcher that bypasses Triton's dispatch."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from helpers import get_backend_device

from radioformer_fast.kernels import attention
from radioformer_fast.kernels.varlen import VarlenLayout

launch = pytest.importorskip("radioformer_fast.kernels.gpu.launch", reason="needs Triton")


def test_max_seqlen_accepts_tensor_and_numpy_scalars():
    device = get_backend_device("triton")
    rows = torch.randn(7, 1, 32, generator=torch.Generator().manual_seed(0)).to(device)
    cu_seqlens = torch.tensor([0, 3, 7], device=device)
    seqlens = cu_seqlens.diff()
    expected = attention(rows, rows, rows, cu_seqlens, cu_seqlens, 4, 4, backend="triton")
    for max_seqlen in (seqlens.max(), seqlens.cpu().numpy().max()):
        actual = attention(rows, rows, rows, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, backend="triton")
        assert actual.equal(expected)


class FakeKernel:
    """Records the arguments that reach the driver, and counts the launches that go through Triton's dispatch."""

    def __init__(self, kernel):
        self.fn = kernel.fn
        self.arg_names = kernel.arg_names
        self.launches = []
        self.dispatch_count = 0

    def __getitem__(self, grid):
        def dispatch(*arguments, **constants):
            self.dispatch_count += 1
            values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments]
            constant_values = [constants[name] for name in self.arg_names[len(values) :]]
            self.launches.append((*grid, *values, *constant_values))
            return SimpleNamespace(run=self.record_launch, function=0, packed_metadata=())

        return dispatch

    def record_launch(self, program_count, *arguments):
        values = arguments[8:]  # after the rest of the grid, the stream, the function, the metadata and the hooks
        self.launches.append((program_count, *values))


def make_launch_arguments(tensor_count, row_count=18, row_stride=64, storage_offset=0, varlen=True, max_seqlen=9):
    """Returns the arguments of an attention module's `launch`."""
    storages = [torch.empty(row_count * row_stride + 1) for _ in range(tensor_count)]
    tensors = tuple(storage.as_strided((row_count, 2, 32), (row_stride, 32, 1), storage_offset) for storage in storages)
    lse = torch.empty(row_count, 2)
    layout = VarlenLayout(2, max_seqlen, torch.empty(3, dtype=torch.int32) if varlen else None)
    return tensors, lse, layout, layout


@pytest.mark.parametrize(
    ("module_name", "kernel_name", "tensor_count"),
    [("attention", "attention_forward_kernel", 4), ("attention_backward", "attention_backward_kernel", 8)],
)
def test_cached_launches_equal_triton_dispatch(module_name, kernel_name, tensor_count, monkeypatch):
    module = pytest.importorskip(f"radioformer_fast.kernels.gpu.{module_name}")
    kernel = FakeKernel(getattr(module, kernel_name))
    monkeypatch.setattr(module, kernel_name, kernel)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(launch, "call_on_device", lambda _, function, *arguments: function(*arguments, 0))
    cases = [{}, {"row_count": 17}, {"row_stride": 128}, {"storage_offset": 1}, {"varlen": False}, {"max_seqlen": 40}]
    calls = [make_launch_arguments(tensor_count, **overrides) for overrides in cases * 3]

    for arguments in calls:  # with empty caches, each call goes through Triton's dispatch
        monkeypatch.setattr(launch, "_variants", {})
        monkeypatch.setattr(launch, "_saved_launches", {})
        module.launch(*arguments)
    expected = kernel.launches.copy()
    kernel.launches.clear()

    launch._variants.clear()
    for arguments in calls:
        module.launch(*arguments)
    actual = kernel.launches

    assert actual == expected
    assert kernel.dispatch_count == len(calls) + 4  # the first three cases share one variant
    assert len(launch._saved_launches) == 5  # a misaligned launch is not saved

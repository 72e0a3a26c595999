"""The CUDA graph cache, and the capturability of the reference sampler."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import DEVICE, OperationRecorder, needs_gpu

from radioformer_fast.kernels import sample_points
from radioformer_fast.utils.cuda_graphs import CudaGraphCache, run_on_side_stream


def test_run_returns_copies_of_pytree_results():
    graphs = CudaGraphCache(DEVICE)
    x = torch.zeros(3, device=DEVICE)
    results = []
    for value in range(4):
        x.fill_(value)
        results.append(graphs.run("key", lambda: {"same": x, "pair": (x + 1, None)}))
    for value, result in enumerate(results):
        assert result["same"].tolist() == [value] * 3
        assert result["pair"][0].tolist() == [value + 1] * 3
        assert result["pair"][1] is None


@needs_gpu
def test_graphs_share_one_memory_pool():
    graphs = CudaGraphCache(DEVICE)
    x = torch.ones(1 << 24, device=DEVICE)
    compute_side_sum = run_on_side_stream(lambda: (x * 3).sum())
    reserved_bytes = []
    for key in range(6):
        for _ in range(3):
            assert graphs.run(key, lambda: (x * 2).sum() + compute_side_sum()) == 5 * len(x)
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[-1] - reserved_bytes[0] < x.nbytes


@needs_gpu
def test_captured_training_steps_match_eager_steps():
    torch.manual_seed(0)
    captured_model = torch.nn.Linear(8, 8).cuda()
    eager_model = copy.deepcopy(captured_model)
    x = torch.randn(16, 8, device=DEVICE)

    def make_step(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)

        def train_step(row_count):
            loss = model(x[:row_count]).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return train_step

    graphs = CudaGraphCache(DEVICE)
    captured_step = make_step(captured_model)
    eager_step = make_step(eager_model)
    for row_count in [4, 9, 9, 4, 16, 4, 16, 9, 16]:
        actual = graphs.run(row_count, lambda row_count=row_count: captured_step(row_count))
        expected = eager_step(row_count)
        torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(captured_model.weight, eager_model.weight)


@needs_gpu
def test_threads_capture_concurrently():
    barrier = threading.Barrier(4, timeout=60)

    def capture_graphs(value):
        graphs = CudaGraphCache(DEVICE)
        x = torch.full((4,), value, device=DEVICE)
        barrier.wait()
        return [graphs.run(index // 3, lambda: x + 1) for index in range(30)]

    with ThreadPoolExecutor(4) as threads:
        for value, results in enumerate(list(threads.map(capture_graphs, range(4)))):
            assert (torch.stack(results) == value + 1).all()


@needs_gpu
@pytest.mark.parametrize("invalidates_capture", [False, True])
def test_failed_capture_leaves_the_process_usable(invalidates_capture):
    graphs = CudaGraphCache(DEVICE)
    x = torch.ones(4, device=DEVICE)

    @run_on_side_stream
    def fail_in_capture():
        result = x + 1
        if invalidates_capture:
            torch.cuda.current_stream().synchronize()
        elif torch.cuda.is_current_stream_capturing():
            raise RuntimeError("injected capture error")
        return result

    stream = torch.cuda.current_stream()
    graphs.run("failing", fail_in_capture)
    with pytest.raises(RuntimeError, match="captur"):
        graphs.run("failing", fail_in_capture)
    assert torch.cuda.current_stream() == stream
    assert torch.rand(100, device=DEVICE).std() > 0
    for _ in range(3):
        assert graphs.run("valid", run_on_side_stream(lambda: x * 2)).tolist() == [2] * 4


def test_reference_sampler_copies_nothing_from_the_host():
    buildings = torch.zeros(2, 8, 8, device=DEVICE)
    seed = torch.tensor(1, device=DEVICE)
    with OperationRecorder() as recorder:
        sample_points(buildings, 4, "uniform", seed, backend="reference", check=False)
    names = {function.name() for function, _ in recorder.calls}
    assert "aten::scatter.src" in names
    assert not names & {"aten::lift_fresh", "aten::_local_scalar_dense"}

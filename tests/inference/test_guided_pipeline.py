"""The guided model as a GPU runs it: in padded chunks, from fixed buffers, with no host synchronization."""

import functools

import numpy as np
import pytest
import torch
from helpers import BACKEND_RMSE_TOLERANCE, DEVICE, HOST_OPERATIONS, OperationRecorder, compute_max_rmse, needs_gpu

import radioformer_fast as rf
from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.inference import guided_engine, guided_runner
from radioformer_fast.inference.guided_pipeline import ChunkInputs

HEIGHT = 56
WIDTH = 72
# Each of these would synchronize with a GPU or upload a constant, and so break a CUDA graph.


@functools.cache
def make_inputs(seed, count, building_seed=None, noise_std=0.0):
    building_map = generate_building_map(seed if building_seed is None else building_seed)
    buildings = building_map[100 : 100 + HEIGHT, 90 : 90 + WIDTH]
    rng = np.random.default_rng(seed)
    free_pixels = rng.permutation(np.argwhere(~buildings))
    points = free_pixels[1 : count + 1]
    values = rf.simulate(buildings, free_pixels[0])[tuple(points.T)] + rng.normal(0, noise_std, count)
    return buildings, points.astype(float), values.clip(0, 1)


def make_batch(seed, counts, *, shares_buildings=False):
    """Returns each map's arguments, and those of the batch.

    Every second map is noisy, so that the maps need different numbers of anchors and posterior samples.
    """
    building_seed = seed if shares_buildings else None
    single_inputs = [
        make_inputs(seed + index, count, building_seed, index % 2 * 0.05) for index, count in enumerate(counts)
    ]
    buildings, points, values = zip(*single_inputs, strict=True)
    return single_inputs, (buildings[0] if shares_buildings else np.stack(buildings), points, values)


def move_to_device(inputs):
    return torch.utils._pytree.tree_map_only(
        np.ndarray, lambda array: torch.from_numpy(array.copy()).to(DEVICE), inputs
    )


def make_chunked_estimator(*, uses_graphs, **options):
    """Returns a CPU estimator that uses the GPU's chunking and, with `uses_graphs`, its input buffers."""
    estimator = rf.Estimator(device="cpu", **options)
    estimator.engine.max_chunk_pixels = 4 * HEIGHT * WIDTH
    estimator.engine.uses_graphs = uses_graphs
    return estimator


def assert_maps_match(actual, expected, tolerance):
    assert compute_max_rmse(actual, np.stack([result.values for result in expected])) < tolerance
    assert (
        compute_max_rmse(torch.as_tensor(actual.std).cpu(), np.stack([result.std for result in expected])) < tolerance
    )
    np.testing.assert_allclose(actual.transmitter, [result.transmitter for result in expected], atol=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("uses_graphs", [False, True])
@pytest.mark.parametrize("shares_buildings", [False, True])
def test_padded_chunks_match_single_maps(nan_filled_allocations, uses_graphs, shares_buildings):
    single_inputs, batch = make_batch(0, (1, 60, 9, 12, 20, 3, 9), shares_buildings=shares_buildings)
    expected = [rf.estimate(*inputs, device="cpu") for inputs in single_inputs]
    estimator = make_chunked_estimator(uses_graphs=uses_graphs)
    for actual in (estimator(*batch), estimator.prepare(batch[0])(*batch[1:])):
        assert_maps_match(actual, expected, 1e-4)
    assert actual.suggest(1)[5].tolist() == expected[5].suggest(1).tolist()


def test_replay_reads_new_inputs_and_limits_graph_count(monkeypatch):
    monkeypatch.setattr(guided_runner, "MAX_GRAPHS", 2)
    estimator = make_chunked_estimator(uses_graphs=True)
    estimator.runner._release_graphs()
    for seed, count in enumerate((9, 16, 10, 3, 30, 9)):
        inputs = make_inputs(seed, count)
        options = {"transmitter": (10 + seed, 20)} if count < 20 else {}
        assert compute_max_rmse(estimator(*inputs, **options), rf.estimate(*inputs, device="cpu", **options)) < 1e-4
        assert 0 < len(estimator.runner.graphs.replays) <= 2


def test_device_sort_matches_host_sort():
    buildings, points, values = make_inputs(0, 60)
    values = values.round(1)  # with ties
    estimator = rf.Estimator(device="cpu")
    table = torch.from_numpy(np.column_stack([points, estimator.converter.convert(values)]))
    inputs = ChunkInputs(torch.from_numpy(buildings).byte()[None], table, torch.tensor([[0, 60]]), None)
    actual = estimator.engine._get_pipeline(HEIGHT, WIDTH).estimate_chunk(inputs, 70, is_sorted=False)
    assert compute_max_rmse(actual.values[0], estimator(buildings, points, values)) < 1e-5


@pytest.mark.parametrize(
    ("options", "width", "count", "has_transmitter"),
    [({}, 72, 9, False), ({}, 300, 60, True), ({"unit": "dBm", "field": True}, 72, 120, False)],
)
def test_pipeline_never_reads_tensor_on_host(options, width, count, has_transmitter):
    def fail_on_host_access(*_arguments, **_options):
        pytest.fail("a tensor was converted on the host")

    generator = torch.Generator().manual_seed(0)
    buildings = torch.from_numpy(np.stack([generate_building_map(seed, 300)[:24, :width] for seed in range(2)])).byte()
    table = torch.rand(2 * count, 3, generator=generator, dtype=torch.float64) * torch.tensor([23, width - 1, 50])
    transmitters = torch.tensor([[5.0, 6], [-30, 9]], dtype=torch.float64) if has_transmitter else None
    inputs = ChunkInputs(buildings, table, torch.tensor([[0, count], [count, 2]]), transmitters)
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), inputs)
    pipeline = rf.Estimator(**options).engine._get_pipeline(24, width)
    with pytest.MonkeyPatch.context() as patch, OperationRecorder() as recorder:
        for name in ("numpy", "tolist", "cpu"):  # on a CPU, these bypass the dispatcher
            patch.setattr(torch.Tensor, name, fail_on_host_access)
        pipeline.estimate_chunk(inputs, count, is_sorted=False)
    assert {"searchsorted", "baddbmm"} <= recorder.get_names()
    assert not recorder.get_names() & HOST_OPERATIONS


def test_unchecked_nan_reading_does_not_affect_other_maps():
    single_inputs, (buildings, points, values) = make_batch(0, (12, 60))
    estimator = make_chunked_estimator(uses_graphs=False)
    table = torch.from_numpy(
        np.column_stack([np.concatenate(points), estimator.converter.convert(np.concatenate(values))])
    )
    table[20] = torch.nan
    inputs = ChunkInputs(torch.from_numpy(buildings).byte(), table, torch.tensor([[0, 12], [12, 60]]), None)
    actual = estimator.engine._get_pipeline(HEIGHT, WIDTH).estimate_chunk(inputs, 60, is_sorted=False)
    assert compute_max_rmse(actual.values[0], rf.estimate(*single_inputs[0], device="cpu")) < 1e-4


def test_chunks_respect_map_and_covariance_limits():
    chunks = guided_engine._split_batch([9] * 5 + [1000, 9, 4096, 9], 4)
    assert [(chunk.start, chunk.stop) for chunk in chunks] == [(0, 4), (4, 6), (6, 7), (7, 8), (8, 9)]


@needs_gpu
@pytest.mark.parametrize("counts", [(9,), (100,), (1, 30, 9), (200, 9)], ids=str)
@pytest.mark.parametrize("is_prepared", [False, True])
def test_gpu_matches_cpu_on_each_replay(counts, is_prepared):
    estimator = rf.Estimator(device="cuda")
    assert estimator.engine.uses_graphs
    estimator.runner._release_graphs()
    for seed in range(3):  # eager, captured, and replayed
        single_inputs, batch = make_batch(seed, counts)
        actual = estimator.prepare(batch[0])(*batch[1:]) if is_prepared else estimator(*batch)
        assert_maps_match(
            actual, [rf.estimate(*inputs, device="cpu") for inputs in single_inputs], BACKEND_RMSE_TOLERANCE
        )
    is_captured = [replay is not None for replay in estimator.runner.graphs.replays.values()]
    assert is_captured == ([True] if max(counts) <= guided_engine.PADDED_READING_COUNTS[-1] else [])


@needs_gpu
@pytest.mark.parametrize(
    ("counts", "has_transmitter"), [((9,), False), ((1, 60, 9), False), ((9, 9), True), ((200,), False)], ids=str
)
def test_unchecked_call_never_synchronizes(counts, has_transmitter):
    estimator = rf.Estimator(device="cuda", check=False)
    for seed in range(3):
        single_inputs, batch = make_batch(seed, counts, shares_buildings=True)
        transmitter = np.array([20.0 + seed, 30]) if has_transmitter else None
        inputs, device_transmitter = move_to_device((batch, transmitter))
        torch.cuda.set_sync_debug_mode("error" if seed == 2 else "default")
        try:
            actual = estimator(*inputs, transmitter=device_transmitter)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        expected = [rf.estimate(*arguments, device="cpu", transmitter=transmitter) for arguments in single_inputs]
        assert actual.values.is_cuda
        assert_maps_match(actual, expected, BACKEND_RMSE_TOLERANCE)
    assert actual.suggest(2).shape == (len(counts), 2, 2)

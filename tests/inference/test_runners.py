import copy

import pytest
import torch
from helpers import DEVICE, OperationRecorder, compute_max_rmse, make_scene, needs_gpu

import radioformer_fast as rf
from radioformer_fast.inference.fp32_convolutions import Fp32Convolutions
from radioformer_fast.inference.runners import CudaGraphRunner


def test_fp32_convolutions_disallow_tf32():
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(64, 64, 3, stride=2, padding=1, groups=2)
    images = torch.randn(2, 64, 16, 16)
    expected = copy.deepcopy(layer).double()(images.double())
    with Fp32Convolutions():
        actual = layer.to(DEVICE)(images.to(DEVICE))
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=2e-5)
    with torch.inference_mode(), OperationRecorder() as recorder, Fp32Convolutions():
        layer(images.to(DEVICE))
    assert [arguments[-1] for function, arguments in recorder.calls if "convolution" in function.name()] == [False]


@pytest.fixture(scope="module")
def unchecked_estimator():
    """Without a GPU, this wraps the reference network in the graph runner's buffers."""
    estimator = rf.Estimator("paper", backend="triton" if DEVICE.type == "cuda" else "reference", check=False)
    if DEVICE.type == "cpu":
        estimator.engine.runner = CudaGraphRunner(estimator.runner.model, DEVICE, "reference", classifies_walls=True)
    return estimator


def make_tensors(seed, point_count):
    return [torch.from_numpy(array).to(DEVICE) for array in make_scene(seed, point_count).inputs]


@pytest.mark.slow
def test_bound_calls_match_reference(unchecked_estimator, reference_estimator):
    input_sets = [make_tensors(seed, 9) for seed in range(3)]
    buildings, points, values = map(torch.stack, zip(*input_sets, strict=True))
    heights = (buildings[1].T * -0.25).contiguous().T.requires_grad_()
    calls = [
        (buildings[0], points[0], values[0]),
        (heights, points[1].double(), values[1].double()),
        (buildings[0].byte() * 255, points[0, :5].int(), values[0, :5]),
        (buildings, points, values),
        (buildings[2], [points[2], points[2, :3], points[2, :4]], [values[2], values[2, :3], values[2, :4]]),
        (buildings, points, values),
        (buildings[2], points[2].expand(2, -1, -1), values[2].expand(2, -1)),
        (buildings[2], points[2], values[2]),
    ]
    with torch.inference_mode():
        results = [unchecked_estimator(*calls[0])]
    results += [unchecked_estimator(*inputs) for inputs in calls[1:]]
    assert len(unchecked_estimator.engine.bound_calls) == 4
    for actual, inputs in zip(results, calls, strict=True):
        assert compute_max_rmse(actual, reference_estimator(*inputs)) < (0.002 if DEVICE.type == "cuda" else 1e-5)
    assert results[1].plot().axes[0].get_title() == "Estimate from 9 readings"


def test_bound_batch_result_supports_indexing_and_copying(unchecked_estimator):
    buildings, points, values = make_tensors(0, 9)
    non_leaf_buildings = buildings.float().requires_grad_() * 2
    batch = unchecked_estimator(non_leaf_buildings, points.expand(2, -1, -1), torch.stack([values, values / 2]))
    actual = copy.deepcopy(batch)[1]
    assert actual.values.equal(batch.values[1])
    assert actual.plot().axes[0].get_title() == "Estimate from 9 readings"


def test_unchecked_calls_still_validate_shapes(unchecked_estimator):
    buildings, points, values = make_tensors(0, 9)
    invalid_inputs = {
        "lengths differ": (buildings, points, values[:8]),
        "2 building maps": (buildings.expand(2, -1, -1), points, values),
        "no points": (buildings, points[:0], values[:0]),
        "points must be": (buildings, points.T, values),
    }
    for message, inputs in invalid_inputs.items():
        with pytest.raises(ValueError, match=message):
            unchecked_estimator(*inputs)


@needs_gpu
def test_calls_on_two_streams_do_not_overlap(unchecked_estimator):
    inputs = [make_tensors(seed, 9) for seed in range(2)]
    expected = [unchecked_estimator(*inputs[index % 2]).values for index in range(4)][2:]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    results = []
    for index in range(40):
        with torch.cuda.stream(streams[index % 2]):
            results.append(unchecked_estimator(*inputs[index % 2]).values)
    torch.cuda.synchronize()
    assert all(actual.equal(expected[index % 2]) for index, actual in enumerate(results))

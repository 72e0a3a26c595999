"""RadioFormer as a PyTorch module."""

import pytest
import torch
from helpers import DEVICE, make_scene

import radioformer_fast as rf
from radioformer_fast.training.data.workloads import make_workload
from radioformer_fast.utils.profiling import count_flops


@pytest.fixture(scope="module")
def model():
    return rf.load_model("paper", backend="reference").requires_grad_(False)


def test_radioformer_has_published_size_and_flops(model):
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    assert 3.0e6 <= parameter_count <= 3.3e6
    inputs = make_workload(1, 9).to_padded_inputs()
    assert count_flops(lambda: model(*inputs)) <= 3.28e9


def test_forward_ignores_padding_beyond_lengths(model):
    buildings, points, values = make_workload(2, 9).to_padded_inputs()
    points[0, 4:] = torch.nan
    values[0, 4:] = torch.nan
    actual = model(buildings, points, values, torch.tensor([4, 9]))
    expected = torch.cat(
        [model(buildings[:1], points[:1, :4], values[:1, :4]), model(buildings[1:], points[1:], values[1:])]
    )
    torch.testing.assert_close(actual, expected)


def test_reference_estimator_matches_forward(model, reference_estimator):
    inputs = make_scene(1).inputs
    actual = torch.from_numpy(reference_estimator(*inputs).values)
    expected = model(*(torch.from_numpy(array).float()[None] for array in inputs))[0]
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_export_supports_dynamic_point_count(model):
    point_count = torch.export.Dim("point_count", min=2, max=4096)
    dynamic_shapes = (None, {1: point_count}, {1: point_count})
    program = torch.export.export(model, make_workload(1, 9).to_padded_inputs(), dynamic_shapes=dynamic_shapes)
    inputs = make_workload(1, 30).to_padded_inputs()
    actual = program.module()(*inputs)
    expected = model(*inputs)
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_compile_captures_a_single_graph(model):
    inputs = make_workload(2, None).to_padded_inputs()
    actual = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)
    expected = model(*inputs)
    torch.testing.assert_close(actual, expected)


def compute_gradients(backend, inputs):
    model = rf.load_model("paper", device=DEVICE, backend=backend)
    with torch.backends.cudnn.flags(allow_tf32=False):
        model(*inputs).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_fused_attention_gradients_match_reference():
    inputs = [tensor.to(DEVICE) for tensor in make_workload(2, None).to_padded_inputs()]
    actual = compute_gradients("auto", inputs)
    expected = compute_gradients("reference", inputs)
    assert 0 < (actual - expected).norm() < 1e-3 * expected.norm()  # 0 would mean that the same backend ran twice

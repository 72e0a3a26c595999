import numpy as np
import pytest

import radioformer_fast as rf
from radioformer_fast.training.data.workloads import make_workload


def test_attention_maps_follow_point_order(default_scene):
    buildings, points, values = default_scene.inputs
    weights = rf.attention_maps(buildings, points, values)
    np.testing.assert_allclose(weights.sum((1, 2)), np.ones(9), atol=1e-5)
    assert np.abs(weights[0] - weights[1]).sum() > 0.1

    actual = rf.attention_maps(buildings, points[::-1], values[::-1])
    np.testing.assert_allclose(actual, weights[::-1], atol=1e-5)


@pytest.mark.slow
@pytest.mark.host_only
def test_onnx_export_accepts_any_point_count(run_cli):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed; Python 3.15 has no build")
    run_cli("export -o paper.onnx")
    session = onnxruntime.InferenceSession("paper.onnx")
    network = rf.load_model("paper", backend="reference").requires_grad_(False)
    for point_count in (1, 40):
        buildings, points, values = make_workload(1, point_count).to_padded_inputs()
        onnx_inputs = {"buildings": buildings.numpy(), "points": points.numpy(), "values": values.numpy()}
        actual = session.run(None, onnx_inputs)[0]
        np.testing.assert_allclose(actual, network(buildings, points, values), atol=1e-3)

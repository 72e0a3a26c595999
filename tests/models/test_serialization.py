"""Loading and saving weights."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import BACKEND_RMSE_TOLERANCE, compute_max_rmse

import radioformer_fast as rf
from radioformer_fast.models.registry import build_model
from radioformer_fast.models.serialization import PRETRAINED_WEIGHTS
from radioformer_fast.utils import tensor_file

CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-100],
    "bit flip": lambda data: data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:],
    "header": lambda data: data[:20] + b"\xff" * 9 + data[29:],
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.fixture
def weights_path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_pretrained_weights_are_under_10_mb():
    assert all(path.stat().st_size < 10e6 for path in PRETRAINED_WEIGHTS.values())


def test_estimate_loads_saved_weights_and_reloads_a_changed_file(weights_path, default_scene, reference_estimator):
    model = rf.load_model("paper")
    rf.save_model(model, weights_path)
    original = rf.estimate(*default_scene.inputs, model=weights_path).values
    assert compute_max_rmse(original, reference_estimator(*default_scene.inputs)) < BACKEND_RMSE_TOLERANCE

    expected_offset = 0.1
    model.decoder.to_pixels.bias.data += expected_offset
    rf.save_model(model, weights_path)
    changed = rf.estimate(*default_scene.inputs, model=str(weights_path)).values
    actual_offset = np.median((changed - original)[original > 0])
    assert actual_offset == pytest.approx(expected_offset, rel=0.01)


@pytest.mark.parametrize(("model_name", "expected"), [("paper", torch.float16), ("unet", torch.float32)])
def test_save_model_uses_the_storage_dtype(weights_path, model_name, expected):
    rf.save_model(build_model(model_name, {"width": 32}), weights_path)
    actual = {tensor.dtype for tensor in tensor_file.load_tensor_file(weights_path, "weights").tensors.values()}
    assert actual == {expected}


def test_save_model_keeps_the_existing_file_on_fp16_overflow(weights_path):
    model = rf.load_model("paper")
    weights_path.write_text("existing")
    model.decoder.to_pixels.bias.data[0] = 1e6
    with pytest.raises(ValueError, match="not finite"):
        rf.save_model(model, weights_path)
    assert weights_path.read_text() == "existing"


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_estimate_rejects_corrupt_weights(weights_path, default_scene, corruption):
    weights_path.write_bytes(CORRUPTIONS[corruption](PRETRAINED_WEIGHTS["paper"].read_bytes()))
    with pytest.raises(ValueError, match=r"weights\.safetensors is damaged"):
        rf.estimate(*default_scene.inputs, model=weights_path)


def test_load_model_does_not_execute_a_pickle(tmp_path):
    marker_path = tmp_path / "executed"
    pickle_path = tmp_path / "weights.pt"

    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    pickle_path.write_bytes(pickle.dumps(TouchOnUnpickle()))
    with pytest.raises(ValueError, match="not a radioformer weights file"):
        rf.load_model(pickle_path)
    assert not marker_path.exists()


@pytest.mark.parametrize(("kind", "message"), [("checkpoint", "is a checkpoint file"), ("weights", "another network")])
def test_load_model_rejects_other_contents(weights_path, kind, message):
    tensor_file.save_tensor_file(weights_path, kind, {"x": torch.ones(3)}, {})
    with pytest.raises(ValueError, match=message):
        rf.load_model(weights_path)


def test_load_model_rejects_a_newer_format(weights_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(tensor_file.FORMAT_VERSIONS, "weights", 99)
        tensor_file.save_tensor_file(weights_path, "weights", {"x": torch.ones(3)}, {})
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        rf.load_model(weights_path)


def test_load_model_rejects_a_source_of_the_wrong_type():
    with pytest.raises(TypeError, match=r"model must be .* of type int"):
        rf.load_model(3)


def test_guided_network_explains_that_it_lacks_the_radioformer_signature():
    model = rf.load_model("guided", backend="reference")
    inputs = (torch.zeros(1, 256, 256), torch.ones(1, 9, 2), torch.ones(1, 9))
    message = r'physics prior.*estimate\(.*load_model\("paper"\)'
    with pytest.raises(TypeError, match=message):
        model(*inputs)
    with pytest.raises(TypeError, match=message):
        model(*inputs, lengths=None)
    with pytest.raises(TypeError, match=message):
        model(*inputs, torch.tensor([9]))

"""`Estimator(model=module)`."""

import copy

import numpy as np
import pytest
import torch
from helpers import BACKEND_RMSE_TOLERANCE, compute_max_rmse
from torch import nn

import radioformer_fast as rf
from radioformer_fast.models.radioformer import RadioFormer


class MeanModel(nn.Module):
    """Predicts the mean reading times `gain` at every free pixel."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.dropout = nn.Dropout()

    def forward(self, buildings, points, values):
        return self.dropout((1 - buildings) * self.gain * values.mean(1)[:, None, None])


def call_module(network, scene):
    with torch.no_grad():
        return network(*(torch.from_numpy(array).float()[None] for array in scene.inputs))[0]


def describe_module(network):
    modules = [(type(module), module.training, getattr(module, "backend", None)) for module in network.modules()]
    parameters = [(tensor.dtype, tensor.device, tensor.requires_grad) for tensor in network.parameters()]
    return modules, parameters, copy.deepcopy(network.metadata)


@pytest.mark.parametrize("model", ["guided", "paper"])
def test_module_matches_its_saved_weights_and_is_not_modified(default_scene, tmp_path, model):
    network = rf.load_model(model).double().train()
    expected_description = describe_module(network)
    expected_state = copy.deepcopy(network.state_dict())
    actual = rf.estimate(*default_scene.inputs, model=network)
    assert describe_module(network) == expected_description
    torch.testing.assert_close(network.state_dict(), expected_state, rtol=0, atol=0)

    rf.save_model(network, tmp_path / "weights.safetensors")
    assert np.array_equal(actual, rf.estimate(*default_scene.inputs, model=tmp_path / "weights.safetensors"))
    assert compute_max_rmse(actual, rf.estimate(*default_scene.inputs, model=model)) < BACKEND_RMSE_TOLERANCE


def test_weight_update_applies_to_new_estimators_only(default_scene):
    network = rf.load_model("paper", backend="reference")
    old_estimator = rf.Estimator(network)
    old_result = old_estimator(*default_scene.inputs)
    network.decoder.to_pixels.bias.data += 0.1  # through `data`, which leaves the version counter unchanged
    actual = rf.estimate(*default_scene.inputs, model=network)
    assert compute_max_rmse(actual, call_module(network, default_scene)) < BACKEND_RMSE_TOLERANCE
    assert compute_max_rmse(actual, old_result) > 0.05
    assert np.array_equal(old_estimator(*default_scene.inputs), old_result)


def test_user_defined_module_runs_in_evaluation_mode(default_scene):
    network = MeanModel()
    actual = rf.estimate(*default_scene.inputs, model=network)
    assert network.training
    np.testing.assert_allclose(actual, call_module(network.eval(), default_scene), atol=1e-6)


@pytest.mark.parametrize("modification", ["width", "activation", "hook"])
def test_modified_radioformer_is_not_fused(default_scene, modification):
    torch.manual_seed(0)
    network = RadioFormer(64) if modification == "width" else rf.load_model("paper", backend="reference")
    if modification == "activation":
        network.fusion_block.mlp[2] = nn.Tanh()
    elif modification == "hook":
        network.decoder.register_forward_hook(lambda _, __, gray: gray / 2)
    actual = rf.estimate(*default_scene.inputs, model=network, device="cpu")
    assert compute_max_rmse(actual, call_module(network, default_scene)) < 1e-4


@pytest.mark.slow
def test_compiled_module_is_unwrapped(default_scene):
    network = rf.load_model("guided")
    actual = rf.estimate(*default_scene.inputs, model=torch.compile(network))
    assert np.array_equal(actual, rf.estimate(*default_scene.inputs, model=network))


def test_module_with_nan_weights_is_rejected():
    network = MeanModel()
    network.gain.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="model has weights that are not finite"):
        rf.Estimator(network)

"""Migration of format 1 weights and checkpoints. test_released_formats.py checks the resulting maps."""

from pathlib import Path

import pytest
import torch
from torch import nn

import radioformer_fast as rf
from radioformer_fast.models.migration import RENAMED_ATTRIBUTES, migrate_path
from radioformer_fast.models.serialization import PRETRAINED_WEIGHTS
from radioformer_fast.utils.tensor_file import load_tensor_file

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/format_1"


def test_every_renamed_attribute_occurs_in_a_format_1_file():
    stored_names = set()
    for path in (*FIXTURE_DIRECTORY.glob("*.safetensors"), *PRETRAINED_WEIGHTS.values()):
        stored = load_tensor_file(path, "checkpoint" if path.stem == "checkpoint" else "weights")
        if stored.version == 1:
            stored_names.update(name for key in stored.tensors for name in key.split("."))
    assert stored_names >= RENAMED_ATTRIBUTES.keys() - {"former"}  # only guided weights have that prefix


def test_migrate_path_renames_only_missing_attributes():
    root = nn.ModuleDict({"merge": nn.Linear(1, 1), "radioformer": rf.load_model("paper")})
    assert migrate_path("merge.weight", root, 1) == "merge.weight"
    actual = migrate_path("former.point_blocks.0.merge.weight", root, 1)
    assert actual == "radioformer.point_blocks.0.output_projection.weight"
    assert migrate_path("former.plan", root, 2) == "former.plan"


@pytest.mark.parametrize("model", PRETRAINED_WEIGHTS)
def test_int8_layer_names_are_module_paths(model):
    network = rf.load_model(model)
    module_paths = dict(getattr(network, "radioformer", network).named_modules())
    actual = set(network.metadata["narrow"])
    assert len(actual) == len(load_tensor_file(PRETRAINED_WEIGHTS[model], "weights").metadata["narrow"]) > 0
    assert actual <= module_paths.keys()


def test_format_1_weights_are_saved_as_format_2(tmp_path):
    network = rf.load_model(FIXTURE_DIRECTORY / "paper.safetensors")
    rf.save_model(network, tmp_path / "weights.safetensors")
    assert load_tensor_file(tmp_path / "weights.safetensors", "weights").version == 2
    actual = rf.load_model(tmp_path / "weights.safetensors").state_dict()
    torch.testing.assert_close(actual, network.state_dict(), rtol=0, atol=0)

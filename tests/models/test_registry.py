"""Lookup of model specifications."""

import sys

import pytest
import torch
from torch import nn

from radioformer_fast.models.registry import MODEL_SPECS, build_model, get_model_spec, get_module_spec


def build_meta_model(name, **options):
    with torch.device("meta"):
        return build_model(name, options)


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_module_lookup_matches_name_lookup(name):
    actual = get_module_spec(build_meta_model(name))
    assert actual is get_model_spec(name)


def test_user_defined_model_is_found_by_name_and_by_module():
    expected = get_model_spec("torch.nn.modules.linear:Identity")
    assert expected.constructor is nn.Identity
    assert get_module_spec(nn.Identity()) == expected


def test_only_the_unmodified_radioformer_is_fusable():
    paper = build_meta_model("paper")
    guided = build_meta_model("guided")
    ablation = build_meta_model("paper", width=32)
    unet = build_meta_model("unet")
    actual = [get_module_spec(model).get_fusable_module(model) for model in (paper, guided, ablation, unet)]
    assert actual == [paper, guided.radioformer, None, None]
    assert get_module_spec(ablation).get_radioformer(ablation) is ablation


def test_name_lookup_imports_no_module():
    with pytest.raises(ValueError, match="import its module first"):
        get_model_spec("tabnanny:Whitespace")
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet", {}, "model must be one of guided, paper"),
        ("math:pi", {}, "not a class of torch.nn.Module"),
        ("guided", {"width": 32}, "cannot be built with the options"),
    ],
)
def test_build_model_rejects_invalid_arguments(name, options, message):
    with pytest.raises(ValueError, match=message):
        build_model(name, options)

"""Pickling and deep-copying `Estimator`, `Site` and `RadioMap`."""

import copy
import pickle

import numpy as np
import pytest
import torch

import radioformer_fast as rf
from radioformer_fast.models.registry import build_model

BUILDINGS = np.pad(np.ones((10, 12), bool), 15)
POINTS = np.array([(2, 3), (35, 8), (5, 30), (33, 38)])
VALUES = np.array([0.7, 0.5, 0.6, 0.3])


@pytest.fixture(params=["pickle", "deepcopy"])
def make_copy(request):
    if request.param == "deepcopy":
        return copy.deepcopy
    return lambda original: pickle.loads(pickle.dumps(original))


@pytest.mark.parametrize("model", ["guided", "paper"])
def test_copied_estimator_and_site_give_same_maps(make_copy, model):
    estimator = rf.Estimator(model)
    expected = estimator(BUILDINGS, POINTS, VALUES)
    assert np.array_equal(make_copy(estimator)(BUILDINGS, POINTS, VALUES), expected)
    assert np.array_equal(make_copy(estimator.prepare(BUILDINGS))(POINTS, VALUES), expected)


def test_copied_estimator_keeps_options(make_copy):
    estimator = rf.Estimator(unit="dBm", pixel_size=3, building_height=9, floor=-95, field=True, wall_offset=True)
    values_dbm = VALUES * 100 - 130
    expected = estimator(BUILDINGS, POINTS, values_dbm)
    actual = make_copy(estimator)(BUILDINGS, POINTS, values_dbm)
    np.testing.assert_array_equal(actual.values, expected.values)
    np.testing.assert_array_equal(actual.std, expected.std)


def test_pickled_estimator_omits_pretrained_weights():
    assert len(pickle.dumps(rf.Estimator())) < 2000


@pytest.mark.parametrize("model_name", ["paper", "unet"])
def test_copied_estimator_does_not_need_weights_file(make_copy, tmp_path, model_name):
    torch.manual_seed(0)
    path = tmp_path / "weights.safetensors"
    if model_name == "paper":
        network = rf.load_model("paper")
        rf.save_model(network, path, network.metadata)  # with its int8 layers
    else:
        recipe = {"model": model_name, "options": {"width": 4}}
        rf.save_model(build_model(model_name, recipe["options"]), path, {"recipe": recipe})
    estimator = rf.Estimator(path)
    expected = estimator(BUILDINGS, POINTS, VALUES)
    path.unlink()
    assert np.array_equal(make_copy(estimator)(BUILDINGS, POINTS, VALUES), expected)


def test_copied_estimator_of_module_gives_same_map(make_copy):
    estimator = rf.Estimator(rf.load_model("guided"))
    expected = estimator(BUILDINGS, POINTS, VALUES)
    assert np.array_equal(make_copy(estimator)(BUILDINGS, POINTS, VALUES), expected)


@pytest.mark.parametrize("convert_buildings", [np.asarray, torch.from_numpy])
def test_copied_result_is_complete(make_copy, convert_buildings):
    expected = rf.estimate(convert_buildings(BUILDINGS), [POINTS, POINTS[:2]], [VALUES, VALUES[:2]])
    actual = make_copy(expected)
    assert actual.values is not expected.values
    assert type(actual.values) is type(expected.values)
    assert np.array_equal(actual, expected)
    assert np.array_equal(actual.std, expected.std)
    assert np.array_equal(actual.transmitter, expected.transmitter)
    assert np.array_equal(actual.suggest(2), expected.suggest(2))
    assert make_copy(expected[1]).plot().axes[0].get_title() == "Estimate from 2 readings"

"""`RadioMap` as a single map and as a batch."""

import numpy as np
import pytest
import torch
from helpers import DEVICE, make_scene

import radioformer_fast as rf

POINT_COUNTS = (3, 9, 5)


def make_batch_inputs(*, shares_buildings=False):
    scenes = [make_scene(0 if shares_buildings else index, count) for index, count in enumerate(POINT_COUNTS)]
    buildings, points, values = zip(*(scene.inputs for scene in scenes), strict=True)
    return buildings[0] if shares_buildings else np.stack(buildings), points, values


def get_plotted_data(result):
    """Returns the title, the images and the marker positions of the plot's first panel."""
    axes = result.plot().axes[0]
    images = [image.get_array().tobytes() for image in axes.images]
    markers = [line.get_xydata().tolist() for line in axes.lines]
    markers += [collection.get_offsets().tolist() for collection in axes.collections]
    return axes.get_title(), images, markers


@pytest.fixture(scope="module")
def batch():
    return rf.estimate(*make_batch_inputs(), device="cpu")


@pytest.mark.parametrize("shares_buildings", [False, True])
def test_batch_item_matches_single_map(shares_buildings):
    buildings, points, values = make_batch_inputs(shares_buildings=shares_buildings)
    actual = rf.estimate(buildings, points, values, device="cpu")[1]
    expected = rf.estimate(buildings if shares_buildings else buildings[1], points[1], values[1], device="cpu")
    assert isinstance(actual, rf.RadioMap)
    assert np.array_equal(actual.values, expected.values)
    assert np.array_equal(actual.std, expected.std)
    assert actual.transmitter == expected.transmitter
    assert np.array_equal(actual.suggest(2), expected.suggest(2))
    assert get_plotted_data(actual) == get_plotted_data(expected)


def test_batch_supports_len_iteration_and_slices(batch):
    assert batch
    assert len(batch) == 3
    assert np.array_equal(batch, batch.values)
    assert np.array_equal(np.stack(list(batch)), batch.values)
    assert np.array_equal(batch[-1], batch.values[2])
    assert np.array_equal(batch[np.int64(0)], batch.values[0])
    assert np.array_equal(batch[::-2].transmitter, batch.transmitter[::-2])
    assert np.array_equal(batch[1:][0].std, batch.std[1])
    assert not batch[3:]
    assert batch[3:].suggest(2).shape == (0, 2, 2)


def test_batch_rejects_invalid_index(batch):
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"index {index} is out of range for a batch of 3"):
            batch[index]
    with pytest.raises(TypeError, match="index must be an integer"):
        batch[0, 1]


def test_batch_item_keeps_known_transmitter():
    buildings = np.zeros((20, 20))
    result = rf.estimate(buildings, [[(2, 2)], [(9, 9)]], [[0.5], [0.6]], transmitter=[(3, 4), (15, 16)])
    assert [item.transmitter for item in result] == [(3, 4), (15, 16)]


def test_paper_batch_item_is_tensor_without_std():
    buildings, points, values = make_batch_inputs()
    result = rf.estimate(torch.from_numpy(buildings).to(DEVICE), points, values, model="paper")
    actual = result[2]
    assert actual.values.equal(result.values[2])
    assert actual.std is None
    assert actual.transmitter is None


def test_single_map_is_truthy_and_converts_to_array(batch):
    single = batch[0]
    assert bool(single) is True
    assert np.asarray(single).shape == (256, 256)
    assert np.array([single, single]).shape == (2, 256, 256)
    for operation in (len, iter, lambda result: result[0]):
        with pytest.raises(TypeError, match="a single RadioMap has no len"):
            operation(single)

"""The `paper` model, and the input validation that all models share."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import BACKEND_RMSE_TOLERANCE, DEVICE, compute_max_rmse, make_scene
from hypothesis import given
from hypothesis import strategies as st

import radioformer_fast as rf
from radioformer_fast.utils.image_ops import dilate_mask

estimate_with_paper = functools.partial(rf.estimate, model="paper")


@pytest.fixture(scope="module")
def paper_estimator():
    return rf.Estimator("paper")


@pytest.fixture(scope="module")
def expected(paper_estimator, default_scene):
    return paper_estimator(*default_scene.inputs).values


def test_estimate_beats_constant_baseline(default_scene):
    buildings, points, values, truth = default_scene
    actual = estimate_with_paper(buildings, points, values)
    assert actual.values.dtype == np.float32
    assert actual.unit == "gray"
    assert np.array_equal(np.asarray(actual), actual.values)
    assert 0 <= actual.values.min() <= actual.values.max() <= 1
    interior_mask = ~dilate_mask(torch.from_numpy(~buildings)).numpy()
    assert not actual.values[interior_mask].any()
    baseline = values.mean() * ~buildings
    assert compute_max_rmse(actual, truth) < 0.7 * compute_max_rmse(baseline, truth)


BUILDING_CONVERSIONS = {
    "uint8 of 255": lambda mask: mask.astype(np.uint8) * 255,
    "int64 of 256": lambda mask: mask.astype(np.int64) * 256,
    "heights": lambda mask: mask * np.linspace(0.01, 30, 256),
    "negative": lambda mask: mask.astype(np.float16) * -1,
    "big-endian": lambda mask: mask.astype(">f4"),
    "bytes viewed as bool": lambda mask: (mask.astype(np.uint8) * 255).view(bool),
    "Fortran order": np.asfortranarray,
    "reversed strides": lambda mask: mask[::-1].copy()[::-1],
    "read-only": lambda mask: np.broadcast_to(mask, mask.shape),
    "lists": lambda mask: mask.tolist(),
    "bf16 tensor": lambda mask: torch.from_numpy(mask).bfloat16(),
    "tensor with gradient": lambda mask: torch.from_numpy(mask.T.copy()).float().T.requires_grad_(),
}


@pytest.mark.parametrize("conversion", BUILDING_CONVERSIONS)
def test_building_dtype_and_layout_do_not_change_map(paper_estimator, default_scene, expected, conversion):
    buildings = BUILDING_CONVERSIONS[conversion](default_scene.buildings)
    actual = paper_estimator(buildings, default_scene.points, default_scene.values)
    assert np.array_equal(actual, expected)


@given(order=st.permutations(range(9)), dtype=st.sampled_from(["u1", "i2", "u8", "f2", "f8"]), as_lists=st.booleans())
def test_reading_order_and_dtype_do_not_change_map(paper_estimator, default_scene, expected, order, dtype, as_lists):
    points = default_scene.points[order].astype(dtype)
    values = default_scene.values[order]
    if as_lists:
        points = points.tolist()
        values = values.tolist()
    actual = paper_estimator(default_scene.buildings, points, values)
    assert np.array_equal(actual, expected)


def test_call_modifies_neither_inputs_nor_earlier_results(paper_estimator, default_scene, expected):
    inputs = [array.astype(np.float32) for array in default_scene.inputs]
    actual = paper_estimator(*inputs)
    paper_estimator(*make_scene(1).inputs)
    assert np.array_equal(actual, expected)
    assert all(map(np.array_equal, inputs, default_scene.inputs))


def test_result_stays_on_input_device(default_scene, expected):
    actual = estimate_with_paper(*(torch.from_numpy(array).to(DEVICE) for array in default_scene.inputs)).values
    assert actual.device.type == DEVICE.type
    assert compute_max_rmse(actual.cpu(), expected) < BACKEND_RMSE_TOLERANCE


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_caller_torch_settings_do_not_change_map(default_scene, backend):
    expected = estimate_with_paper(*default_scene.inputs, backend=backend)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(DEVICE.type, torch.bfloat16), torch.inference_mode():
            actual = estimate_with_paper(*default_scene.inputs, backend=backend)
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    "lengths",
    [[9], [3, 20, 9], [9, 1, 2, 30, 5, 9, 7, 100, 4], pytest.param([3000, 2000, 5], marks=pytest.mark.slow)],
    ids=str,
)
@pytest.mark.parametrize("shares_buildings", [False, True])
def test_batch_matches_single_maps(paper_estimator, reference_estimator, lengths, shares_buildings):
    scenes = [make_scene(0 if shares_buildings else index, length) for index, length in enumerate(lengths)]
    buildings, points, values = zip(*(scene.inputs for scene in scenes), strict=True)
    buildings = buildings[0] if shares_buildings else np.stack(buildings)
    expected = np.stack([reference_estimator(*scene.inputs) for scene in scenes])
    assert compute_max_rmse(paper_estimator(buildings, points, values), expected) < BACKEND_RMSE_TOLERANCE
    assert compute_max_rmse(paper_estimator.prepare(buildings)(points, values), expected) < BACKEND_RMSE_TOLERANCE


def test_site_copies_its_buildings(paper_estimator, default_scene, expected):
    buildings = default_scene.buildings.copy()
    site = paper_estimator.prepare(buildings)
    buildings[:] = True
    paper_estimator.prepare(make_scene(1).buildings)
    assert np.array_equal(site(default_scene.points, default_scene.values), expected)


@given(height=st.integers(1, 256), width=st.integers(5, 256))
def test_smaller_map_matches_reference(paper_estimator, reference_estimator, default_scene, height, width):
    buildings = default_scene.buildings[:height, :width].copy()
    points = [(0, 0), (height - 1, width - 1)]
    values = [0.5, 0.3]
    for point in points:
        buildings[point] = False
    actual = paper_estimator(buildings, points, values).values
    assert actual.shape == (height, width)
    assert compute_max_rmse(actual, reference_estimator(buildings, points, values)) < BACKEND_RMSE_TOLERANCE


def test_concurrent_calls_match_sequential_calls(paper_estimator):
    input_sets = [make_scene(seed % 4, 5 + 7 * (seed % 3)).inputs for seed in range(24)]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda inputs: paper_estimator(*inputs), input_sets))
    for actual, inputs in zip(results, input_sets, strict=True):
        assert np.array_equal(actual, paper_estimator(*inputs))


def test_dbm_map_is_rescaled_gray_with_exact_walls(default_scene):
    buildings, points, values = default_scene.inputs
    expected = estimate_with_paper(buildings, points, values, wall_offset=False).values
    actual = estimate_with_paper(buildings, points, -147 + 99.16 * values + 30, unit="dBm", tx_power=30)
    assert actual.unit == "dBm"
    assert np.array_equal(np.isnan(actual.values), buildings)
    assert not expected[buildings].any()
    assert compute_max_rmse(np.nan_to_num((actual.values - 30 + 147) / 99.16), expected) < 1e-3


def test_dbm_map_supports_wall_offset(default_scene):
    buildings, points, values = default_scene.inputs
    result = estimate_with_paper(buildings, points, -124 + 99.16 * values, unit="dBm", tx_power=23, wall_offset=True)
    actual = np.isnan(result.values)
    expected = rf.simulate(buildings, points[0], pixel_size=0.01) == 0
    assert (actual != buildings).any()
    assert np.array_equal(actual, expected)


def replace_entry(array, index, value):
    array = array.astype(float)
    array[index] = value
    return array


# By the expected message: a function from valid buildings `b`, points `p` and values `v` to invalid arguments.
INVALID_INPUTS = {
    "no points": lambda b, p, v: (b, [], []),
    "no points for map 1": lambda b, p, v: ([b, b], [p, p[:0]], [v, v[:0]]),
    "lengths differ: 9 points but 8 values": lambda b, p, v: (b, p, v[:8]),
    "lengths differ: 2 building maps": lambda b, p, v: ([b, b], [p] * 3, [v] * 3),
    "lengths differ: there are points for 2": lambda b, p, v: (b, np.stack([p, p]), v),
    "values contain NaN": lambda b, p, v: (b, p, replace_entry(v, 3, np.nan)),
    "values contain NaN or infinity": lambda b, p, v: (b, p, replace_entry(v, 8, np.inf)),
    "NaN or infinite coordinate": lambda b, p, v: (b, replace_entry(p, (2, 1), np.nan), v),
    "buildings contain NaN": lambda b, p, v: (replace_entry(b, (5, 5), np.nan), p, v),
    r"\(256, 256\) is off the 256×256 map": lambda b, p, v: (b, replace_entry(p, 4, 256), v),
    r"\(-1, -1\) is off": lambda b, p, v: (b, replace_entry(p, 4, -1), v),
    "scaled to 0..1": lambda b, p, v: (b, p / 255, v),
    "look like dBm": lambda b, p, v: (b, p, v * 99 - 124),
    "divide by 255": lambda b, p, v: (b, p, (v * 255).astype(np.uint8)),
    "9 of 9 points are inside buildings: the mask may be inverted": lambda b, p, v: (~b, p, v),
    "points of map 1 are inside buildings": lambda b, p, v: ([b, ~b], [p, p], [v, v]),
    "x, y instead of row, col": lambda b, p, v: (b, np.argwhere(~b & b.T)[::500][:9, ::-1], v),
    r"points must be \(K, 2\)": lambda b, p, v: (b, p.T, v),
    "pass one channel": lambda b, p, v: (np.dstack([b] * 3), p, v),
    "limit is 256×256": lambda b, p, v: (np.pad(b, (0, 1)), p, v),
    "limit is 4,096": lambda b, p, v: (b, np.tile(p, (500, 1)), np.tile(v, 500)),
    "must be real numbers": lambda b, p, v: (b, p, v.astype(str)),
    "masked entries": lambda b, p, v: (b, p, np.ma.masked_equal(v, v[0])),
    r"buildings must be \(H, W\)": lambda b, p, v: (b[0], p, v),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_error_names_cause(paper_estimator, default_scene, message):
    with pytest.raises(ValueError, match=message):
        paper_estimator(*INVALID_INPUTS[message](*default_scene.inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "dBm"}, "need tx_power"),
        ({"unit": "dBm", "tx_power": 23}, "gray or milliwatts"),
        ({"unit": "W"}, "unit must be"),
        ({"tx_power": 23}, "applies to"),
        ({"pixel_size": 2}, "pixel_size=1"),
        ({"field": True}, "field apply to"),
        ({"model": "no such model"}, "model must be"),
        ({"backend": "fast"}, "backend must be"),
        ({"device": "gpu"}, "device must be"),
    ],
)
def test_invalid_option_error_names_cause(default_scene, options, message):
    with pytest.raises(ValueError, match=message):
        estimate_with_paper(*default_scene.inputs, **options)


def test_named_backend_never_falls_back(default_scene):
    with pytest.raises(RuntimeError, match="'flash' cannot run: it needs a CUDA GPU"):
        estimate_with_paper(*default_scene.inputs, device="cpu", backend="flash")

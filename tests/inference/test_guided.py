"""The `guided` model, through the public API."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import BACKEND_RMSE_TOLERANCE, DEVICE, compute_max_rmse, get_backend_device, make_scene
from hypothesis import given, settings
from hypothesis import strategies as st

import radioformer_fast as rf
from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.inference.sliding_window import WINDOW_CELLS, compute_context, encode_windows
from radioformer_fast.models.guided import CONTEXT_DIM, PRIOR_CHANNEL_COUNT


@pytest.fixture(scope="module")
def default_result(default_scene):
    return rf.estimate(*default_scene.inputs)


def find_peak(radio_map):
    return np.unravel_index(radio_map.argmax(), radio_map.shape)


def sample_readings(buildings, truth, count):
    points = np.random.default_rng(0).permutation(np.argwhere(~buildings))[:count]
    return points, truth[tuple(points.T)]


def convert_to_dbm(gray):
    """For a transmit power of 23 dBm."""
    return gray * 99.16 - 124


def test_default_model_is_guided_and_beats_paper_model(default_scene, default_result):
    truth = default_scene.truth
    assert np.array_equal(default_result, rf.estimate(*default_scene.inputs, model="guided"))
    paper_rmse = compute_max_rmse(rf.estimate(*default_scene.inputs, model="paper"), truth)
    assert compute_max_rmse(default_result, truth) < 0.7 * paper_rmse
    assert np.hypot(*np.subtract(default_result.transmitter, find_peak(truth))) < 4


def test_std_predicts_error(default_scene, default_result):
    free_mask = ~default_scene.buildings
    errors = np.abs(default_result.values - default_scene.truth)[free_mask]
    std = default_result.std[free_mask]
    assert (errors <= 1.645 * std).mean() > 0.8
    assert errors[std > np.median(std)].mean() > 2 * errors[std <= np.median(std)].mean()


def test_suggestions_are_free_separated_pixels_with_high_error():
    error_ratios = []
    for buildings, points, values, truth in map(make_scene, range(6)):
        result = rf.estimate(buildings, points[:3], values[:3])
        suggestions = result.suggest(4)
        errors = np.abs(result.values - truth)
        assert not buildings[tuple(suggestions.T)].any()
        assert torch.pdist(torch.from_numpy(suggestions).float()).min() > 3
        error_ratios.append(errors[tuple(suggestions.T)].mean() / errors[~buildings].mean())
    assert np.median(error_ratios) > 1.3


def test_reading_order_does_not_change_map(default_scene, default_result):
    buildings, points, values = default_scene.inputs
    site = rf.Estimator().prepare(buildings)
    rng = np.random.default_rng(0)
    orders = [rng.permutation(len(points)) for _ in range(4)]
    with ThreadPoolExecutor(2) as executor:
        for actual in executor.map(lambda order: site(points[order], values[order]), orders):
            assert np.array_equal(actual, default_result)
            assert np.array_equal(actual.std, default_result.std)


def test_caller_torch_settings_do_not_change_map(default_scene, default_result):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(DEVICE.type, torch.bfloat16), torch.inference_mode():
            actual = rf.estimate(*default_scene.inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    assert compute_max_rmse(actual, default_result) < 1e-5


@pytest.mark.parametrize("shares_buildings", [False, True])
def test_batch_matches_single_maps(shares_buildings):
    scenes = [make_scene(0 if shares_buildings else index, count) for index, count in enumerate((1, 60))]
    buildings, points, values = zip(*(scene.inputs for scene in scenes), strict=True)
    buildings = buildings[0] if shares_buildings else np.stack(buildings)
    actual = rf.estimate(torch.from_numpy(buildings).to(DEVICE), points, values)
    assert actual.std.device.type == DEVICE.type
    for index, scene in enumerate(scenes):
        expected = rf.estimate(*scene.inputs)
        if DEVICE.type == "cuda":  # the batch size selects the GPU kernels, which round differently
            assert compute_max_rmse(actual.values[index].cpu(), expected) < 1e-4
            np.testing.assert_allclose(actual.transmitter[index], expected.transmitter, atol=0.01)
        else:
            assert np.array_equal(actual.values[index], expected)
            assert tuple(actual.transmitter[index]) == expected.transmitter
            assert actual.suggest(2)[index].tolist() == expected.suggest(2).tolist()


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("large_interpreter_tiles")
def test_fused_backend_matches_reference(backend):
    buildings = generate_building_map(1)[:40, :60]
    truth = rf.simulate(buildings, np.argwhere(~buildings)[500])
    points, values = sample_readings(buildings, truth, 6)
    actual = rf.estimate(buildings, points, values, backend=backend, device=get_backend_device(backend))
    expected = rf.estimate(buildings, points, values, backend="reference", device=get_backend_device("reference"))
    assert compute_max_rmse(actual, expected) < BACKEND_RMSE_TOLERANCE
    assert compute_max_rmse(actual.std, expected.std) < BACKEND_RMSE_TOLERANCE


def test_reading_offset_shifts_map_equally(default_scene):
    buildings, points, values, truth = default_scene
    values_dbm = convert_to_dbm(values.astype(float))
    unshifted = rf.estimate(buildings, points, values_dbm, unit="dBm").values
    shifted = rf.estimate(buildings, points, values_dbm + 40, unit="dBm").values
    assert np.array_equal(np.isnan(unshifted), buildings)
    np.testing.assert_allclose(shifted, unshifted + 40, atol=1e-3)
    assert np.nanmedian(np.abs(unshifted - convert_to_dbm(truth))) < 2


def test_large_rectangular_map_supports_other_pixel_size():
    buildings = generate_building_map(2, 600)[:300]
    transmitter = np.argwhere(~buildings)[40_000]
    expected = rf.simulate(buildings, transmitter, pixel_size=0.5, wall_offset=False)
    actual = rf.estimate(buildings, *sample_readings(buildings, expected, 20), pixel_size=0.5, wall_offset=False)
    assert compute_max_rmse(actual, expected) < 0.015
    assert np.hypot(*(actual.transmitter - transmitter)) < 4


class WindowIndexModel:
    """Returns each window's index as its context, so that adjacent windows differ by 1 everywhere."""

    def __init__(self):
        self.window_count = 0

    def compute_context(self, features, pooled, table, layout):
        indices = torch.arange(self.window_count, self.window_count + len(pooled)).to(pooled)
        self.window_count += len(pooled)
        return indices.view(-1, 1, 1, 1).expand(-1, WINDOW_CELLS, WINDOW_CELLS, CONTEXT_DIM)


def test_sliding_windows_blend_smoothly():
    runner = rf.Estimator().runner
    encoded = encode_windows(torch.zeros(1, 200, 900, dtype=torch.uint8, device=DEVICE), runner)
    pooled = torch.zeros(1, 50, 225, PRIOR_CHANNEL_COUNT, device=DEVICE)
    readings = torch.zeros(1, 1, 3, device=DEVICE)
    counts = torch.tensor([1], device=DEVICE)
    middle_row = compute_context(WindowIndexModel(), runner, encoded, pooled, readings, counts)[0, 25, :, 0]
    assert middle_row[0] == 0
    assert middle_row[-1] == 4
    assert middle_row.diff().abs().max() < 0.1


def test_transmitter_may_be_off_the_map():
    buildings = np.zeros((100, 100), bool)
    rows, cols = np.indices(buildings.shape)
    expected = -30 - 30 * np.log10(np.hypot(rows + 40, cols - 70))
    points, values = sample_readings(buildings, expected, 25)
    inferred = rf.estimate(buildings, points, values, unit="dBm")
    conditioned = rf.estimate(buildings, points, values, unit="dBm", transmitter=(-40, 70))
    assert inferred.transmitter[0] < 0
    assert conditioned.transmitter == (-40, 70)
    assert compute_max_rmse(inferred, expected) < 0.7
    assert compute_max_rmse(conditioned, expected) < 0.7


def test_known_transmitter_needs_only_one_reading(default_scene):
    buildings, points, values, expected = default_scene
    actual = rf.estimate(buildings, points[:1], values[:1], transmitter=find_peak(expected))
    assert compute_max_rmse(actual, expected) < 0.02


@pytest.mark.parametrize(("unit", "tolerance"), [("gray", 0.005), ("dBm", 1.5)])
def test_zero_reading_next_to_wall_has_little_effect(default_scene, unit, tolerance):
    buildings, points, values, truth = default_scene
    wall_adjacent_point = np.argwhere(~buildings & np.roll(buildings, -1, 0) & (truth > 0.45))[0]
    points = np.vstack([points, wall_adjacent_point])
    values = np.concatenate([values, [0]])
    if unit == "dBm":
        values = convert_to_dbm(values)
    expected = np.nan_to_num(rf.estimate(buildings, points[:-1], values[:-1], unit=unit))
    actual = np.nan_to_num(rf.estimate(buildings, points, values, unit=unit))
    assert compute_max_rmse(actual, expected) < tolerance


def test_readings_at_floor_are_censored(default_scene):
    buildings = default_scene.buildings
    truth_dbm = convert_to_dbm(default_scene.truth)
    floor = -93.0
    points, values = sample_readings(buildings, truth_dbm, 30)
    actual = rf.estimate(buildings, points, values.clip(min=floor), unit="dBm", floor=floor).values
    assert actual[(truth_dbm < floor - 8) & ~buildings].mean() < floor - 6


@settings(max_examples=15)
@given(
    height=st.integers(1, 70),
    width=st.integers(5, 300),
    point_count=st.integers(1, 70),
    constant_value=st.sampled_from([0, 0.5, 1, None]),
)
def test_random_inputs_give_finite_results(height, width, point_count, constant_value):
    rng = np.random.default_rng([height, width, point_count])
    buildings = rng.random((height, width)) < rng.random()
    buildings[0, 4] = False
    points = rng.choice(np.argwhere(~buildings), point_count)
    values = rng.random(point_count) if constant_value is None else np.full(point_count, constant_value)
    actual = rf.estimate(buildings, points, values)
    assert actual.values.shape == actual.std.shape == (height, width)
    assert ((actual.values >= 0) & (actual.values <= 1) & (actual.std >= 0) & (actual.std < 2)).all()
    assert np.isfinite(actual.transmitter).all()


def test_plot_shows_transmitter_std_and_suggestions(default_result, tmp_path):
    signal_axes, _, std_axes, _ = default_result.plot(tmp_path / "map.png", 3).axes
    np.testing.assert_allclose(signal_axes.lines[0].get_xydata()[0, ::-1], default_result.transmitter)
    assert [list(text.get_position()[::-1]) for text in std_axes.texts] == default_result.suggest(3).tolist()
    assert std_axes.images[0].get_array().max() <= default_result.std.max()
    assert (tmp_path / "map.png").stat().st_size


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1e-9, 2e-6], {"unit": "dBm"}, "milliwatts"),
        ([80, 95], {"unit": "dBm"}, "milliwatts"),
        ([-80, 99], {"unit": "dBm"}, "missing-value code"),
        ([-80, -999], {"unit": "dBm"}, "missing-value code"),
        ([-80, 20], {"unit": "dBm", "tx_power": 10}, "above 10 dBm"),
        ([0.5, np.nan], {"check": False}, "NaN"),
        ([0.5, 0.4], {"floor": -100}, "floor must be"),
        ([0.5, 0.4], {"pixel_size": 0}, "pixel_size must be"),
        ([0.5, 0.4], {"transmitter": (1, np.nan)}, "transmitter must be"),
        ([0.5, 0.4], {"transmitter": (1, 1), "model": "paper"}, "guided"),
    ],
)
def test_invalid_input_error_names_cause(values, options, message):
    with pytest.raises(ValueError, match=message):
        rf.estimate(np.zeros((9, 9)), [(2, 2), (7, 7)], values, **options)


@pytest.mark.parametrize("shape", [(2049, 2048), (5, 4097)])
def test_oversized_map_is_rejected(shape):
    with pytest.raises(ValueError, match="limit is 2048×2048"):
        rf.estimate(np.broadcast_to(0, shape), [(2, 2)], [0.5])

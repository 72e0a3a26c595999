"""The maps that `estimate_survey` returns."""

import copy
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from synthetic_survey import (
    CENTER_LAT,
    CENTER_LON,
    COARSE_PIXEL_SIZE,
    DEGREES_PER_METER,
    FOOTPRINTS,
    TRANSMITTER_POSITION,
    compute_true_signal_dbm,
    make_survey_log,
    write_geojson,
)

import radioformer_fast as rf
from radioformer_fast.inference.guided_engine import GuidedEngine
from radioformer_fast.survey.cross_validation import CrossValidationResult, LazyCrossValidation
from radioformer_fast.survey.grid import Grid, Projection

BOUNDS = (11.598, 48.099, 11.602, 48.101)


@pytest.fixture(scope="module")
def footprints_path(tmp_path_factory):
    return write_geojson(tmp_path_factory.mktemp("footprints") / "campus.geojson")


@pytest.fixture(scope="module")
def survey_map(footprints_path):
    return rf.estimate_survey(make_survey_log(), footprints_path, pixel_size=2)


def compute_rmse(survey_map, seed):
    """In dB, against the noiseless signal at 200 random positions."""
    table = make_survey_log(200, seed)
    errors = survey_map.at(lat=table.lat, lon=table.lon) - compute_true_signal_dbm(table.lat, table.lon)
    return np.sqrt(np.mean(errors**2))


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def test_map_and_transmitter_match_ground_truth(survey_map):
    assert compute_rmse(survey_map, seed=1) < 3
    assert np.hypot(*((survey_map.transmitter - TRANSMITTER_POSITION) / DEGREES_PER_METER)) < 20
    assert survey_map.cross_validate().rmse < 6


def test_at_returns_outdoor_value_inside_footprint(survey_map):
    lon, lat = FOOTPRINTS[0].centroid.coords[0]
    row, col = survey_map.grid.to_pixels([lat], [lon])[0].round().astype(int)
    assert np.isnan(survey_map.values[row, col])
    expected = compute_true_signal_dbm([lat], [lon])[0]
    assert survey_map.at(lat=lat, lon=lon) == pytest.approx(expected, abs=8)


def test_at_returns_nan_outside_map(survey_map):
    assert np.isnan(survey_map.at(lat=[0, np.nan, CENTER_LAT + 1], lon=CENTER_LON)).all()


def test_map_is_invariant_to_duplicates_order_and_file_split(tmp_path):
    table = make_survey_log()
    table[:20].to_csv(tmp_path / "a.csv")
    pd.concat([table[20:]] * 5)[::-1].rename(columns={"rsrp": "Level"}).to_csv(tmp_path / "b.txt", sep="\t")
    actual = rf.estimate_survey([tmp_path / "b.txt", tmp_path / "a.csv"], pixel_size=COARSE_PIXEL_SIZE)
    expected = rf.estimate_survey(table, pixel_size=COARSE_PIXEL_SIZE)
    assert np.array_equal(actual, expected)


def test_no_coverage_code_is_censored_at_floor():
    table = make_survey_log(60, noise_std_db=0)
    table.loc[table.lat < CENTER_LAT - 40 * DEGREES_PER_METER[0], "rsrp"] = -201
    options = {"floor": -110, "bounds": BOUNDS, "pixel_size": COARSE_PIXEL_SIZE}
    censored_map = rf.estimate_survey(table, **options)
    filtered_map = rf.estimate_survey(table, missing=-201, **options)
    position = {"lat": CENTER_LAT - 80 * DEGREES_PER_METER[0], "lon": CENTER_LON}
    assert censored_map.at(**position) < -107 < filtered_map.at(**position) - 5
    assert censored_map.provenance.censored_count == filtered_map.provenance.dropped_counts["with no value"] > 0


def test_receiver_offsets_are_estimated_and_removed():
    reference_table = make_survey_log(60).assign(phone="a")
    offset_table = make_survey_log(40, seed=1).eval("rsrp = rsrp - 9").assign(phone="b")
    table = pd.concat([reference_table, offset_table])
    actual = rf.estimate_survey(table, receiver="Phone", pixel_size=COARSE_PIXEL_SIZE)
    assert actual.provenance.receiver_offsets == pytest.approx({"a": 0, "b": -9}, abs=1.2)
    assert compute_rmse(actual, seed=2) < 2


def test_known_transmitter_reduces_error():
    options = {"bounds": BOUNDS, "pixel_size": COARSE_PIXEL_SIZE}
    conditioned_map = rf.estimate_survey(make_survey_log(3), transmitter=TRANSMITTER_POSITION, **options)
    baseline_map = rf.estimate_survey(make_survey_log(3), **options)
    assert conditioned_map.transmitter == pytest.approx(TRANSMITTER_POSITION)
    assert compute_rmse(conditioned_map, seed=1) < 0.7 * compute_rmse(baseline_map, seed=1)


@pytest.mark.parametrize(("lat", "lon", "scale", "expected_pixel_size"), [(-17, 180, 0.2, 0.25), (87, 0, 50, 20)])
def test_map_fits_readings_at_antimeridian_and_pole(lat, lon, scale, expected_pixel_size):
    table = make_survey_log(9)
    lon_offsets = (table.lon - CENTER_LON) * scale * np.cos(np.radians(CENTER_LAT)) / np.cos(np.radians(lat))
    table["lon"] = (lon_offsets + lon + 180) % 360 - 180
    table["lat"] = (table.lat - CENTER_LAT) * scale + lat
    actual = rf.estimate_survey(table)
    assert actual.grid.pixel_size == expected_pixel_size
    assert np.abs(actual.at(lat=table.lat, lon=table.lon) - table.rsrp).mean() < 3


def test_distance_raster_matches_brute_force():
    grid = Grid(Projection(CENTER_LAT, CENTER_LON), left=0, top=0, pixel_size=3, shape=(11, 17))
    actual = grid.compute_distance_raster(np.array([[2.4, 3.6], [8.0, 12.2], [-3.0, 40.0]]))
    occupied_pixels = np.array([[2, 4], [8, 12], [0, 16]])  # the last reading is clamped to the grid
    offsets = np.indices(grid.shape) - occupied_pixels[:, :, None, None]
    expected = 3 * np.linalg.norm(offsets, axis=1).min(0)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("by", [None, "PCI"])
@pytest.mark.parametrize("copy_result", [copy_by_pickling, copy.deepcopy])
def test_copied_result_equals_original(footprints_path, copy_result, by):
    table = make_survey_log(12).assign(PCI=["a", "b"] * 6 if by else "a")
    expected = rf.estimate_survey(table, footprints_path, by=by, pixel_size=8)
    actual = copy_result(expected)  # before the first cross-validation
    assert type(actual) is type(expected)
    assert not np.shares_memory(actual.values, expected.values)
    for name in ("values", "std", "distance"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    assert actual.at(lat=CENTER_LAT, lon=CENTER_LON) == expected.at(lat=CENTER_LAT, lon=CENTER_LON)
    for actual_cell, expected_cell in zip(actual.list_cells(), expected.list_cells(), strict=True):
        assert actual_cell.cross_validate() == expected_cell.cross_validate()
        assert actual_cell.cross_validate().rmse > 0
        np.testing.assert_array_equal(actual_cell.suggest(2), expected_cell.suggest(2))
    assert actual.report() == expected.report()


def test_unpickled_result_cross_validates_without_engine(survey_map, monkeypatch):
    pickled_map = pickle.dumps(survey_map)
    monkeypatch.delattr(GuidedEngine, "estimate_map")
    assert pickle.loads(pickled_map).cross_validate() == survey_map.cross_validate()


def test_cross_validation_runs_once_on_first_use():
    expected = CrossValidationResult(rmse=1, kriging_rmse=2, interval_coverage=0.9)
    run_validation = mock.Mock(return_value=expected)
    original = LazyCrossValidation(run_validation)
    duplicate = copy.deepcopy(original)
    run_validation.assert_not_called()
    assert copy_by_pickling(original).get_result() == original.get_result() == duplicate.get_result() == expected
    run_validation.assert_called_once()


@pytest.mark.slow
def test_real_log_error_is_close_to_kriging(duke_directory):
    log_path = duke_directory / "readings.csv"
    with pytest.raises(ValueError, match="two sites"):
        rf.estimate_survey(log_path, where={"PCI": "E"})
    options = {"where": {"PCI": "C"}, "pixel_size": 8}
    osm_map = rf.estimate_survey(log_path, duke_directory / "campus.osm", **options)
    geojson_map = rf.estimate_survey(log_path, duke_directory / "buildings.geojson", **options)
    assert (osm_map.footprints.building_mask != geojson_map.footprints.building_mask).mean() < 0.01
    scores = osm_map.cross_validate()
    assert scores.rmse < 1.05 * scores.kriging_rmse

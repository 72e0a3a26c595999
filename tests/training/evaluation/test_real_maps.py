"""Accuracy on the RadioMapSeer maps in the directory that RADIOFORMER_DATA names."""

import pytest
import torch
from helpers import BACKEND_RMSE_TOLERANCE, compute_max_rmse

import radioformer_fast as rf
from radioformer_fast.bench.accuracy.folds import build_fold_estimators
from radioformer_fast.kernels import gather_points, sample_points
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader
from radioformer_fast.training.evaluation.batches import generate_city_batches
from radioformer_fast.training.evaluation.evaluator import score_maps
from radioformer_fast.training.evaluation.predictors import wrap_estimator
from radioformer_fast.training.wall_fitting import fit_wall_classifier
from radioformer_fast.utils.image_ops import dilate_mask

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reader(radiomapseer_directory):
    return RadioMapSeerReader(radiomapseer_directory)


@pytest.mark.parametrize(("model_name", "max_rmse"), [("paper", 0.055), ("guided", 0.028)])
def test_pretrained_model_meets_rmse_limit_from_nine_readings(reader, model_name, max_rmse):
    wall_fitting_cities, test_cities = reader.folds
    model = rf.load_model(model_name)
    wall_classifier = fit_wall_classifier(reader, wall_fitting_cities, type(model.wall_classifier))
    (estimator,) = build_fold_estimators(model, [wall_classifier])
    batches = generate_city_batches(reader, test_cities, point_count=9, sample_count=6)
    assert score_maps(wrap_estimator(estimator), batches).rmse <= max_rmse


def test_simulator_meets_rmse_limit_on_free_pixels(reader):
    city_mse = []
    for city in reader.folds[1]:
        buildings = reader.read_buildings(city)
        expected = reader.read_gray_maps(city, 1)[0]
        actual = rf.simulate(buildings, reader.read_transmitters(city)[0])
        city_mse.append((actual - expected)[~dilate_mask(buildings)].square().mean())
    assert torch.stack(city_mse).mean().sqrt() < 0.021


@pytest.mark.parametrize("point_count", [1, 3, 9, 100])
def test_default_backend_matches_reference_on_every_map(reader, reference_estimator, point_count):
    cities = reader.scoring_cities[:32]
    buildings = torch.stack([reader.read_buildings(city) for city in cities])
    gray = torch.cat([reader.read_gray_maps(city, 1) for city in cities])
    points = sample_points(buildings, point_count, seed=point_count)
    values = gather_points(gray, points)
    actual = rf.estimate(buildings, points, values, model="paper")
    expected = reference_estimator(buildings, points, values)
    assert compute_max_rmse(actual, expected) < BACKEND_RMSE_TOLERANCE


def test_evaluate_reports_partial_dataset_and_training_cities(run_cli, radiomapseer_directory):
    pytest.importorskip("h5py", reason="HDF5 sets need h5py")
    assert "of a part of RadioMapSeer: " in run_cli(f"data {radiomapseer_directory} -o real.h5")
    output_text = run_cli("evaluate real.h5 --part all --limit 2 --runs 1")
    assert "NOT the paper's test data: a part of RadioMapSeer" in output_text
    assert "FITTED ON 2 of these cities" in output_text  # by the pretrained wall classifier

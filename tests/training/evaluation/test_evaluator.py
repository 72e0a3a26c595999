"""The scoring loop, its metrics, and the `evaluate` command."""

import csv
import math
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import make_scene
from skimage.metrics import structural_similarity

import radioformer_fast as rf
from radioformer_fast.models.registry import build_model
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader
from radioformer_fast.training.evaluation.batches import generate_city_batches
from radioformer_fast.training.evaluation.evaluator import score_maps
from radioformer_fast.training.evaluation.metrics import ssim
from radioformer_fast.training.evaluation.predictors import import_model_module
from radioformer_fast.utils.image_ops import dilate_mask

CONSTANT_MODEL_SOURCE = """
import torch

class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gray = torch.nn.Parameter(torch.zeros(1))

    def forward(self, buildings, points, values, lengths=None):
        return self.gray.expand_as(buildings)
"""


def read_csv_rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def dataset(hdf5_dataset_path):
    from radioformer_fast.training.data.hdf5_dataset import Hdf5Dataset

    return Hdf5Dataset(hdf5_dataset_path)


@pytest.fixture
def constant_model_weights(run_cli, monkeypatch):
    """Writes the module `constant_model` and two weights files. Returns each file's gray value by its name."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("constant_model.py").write_text(CONSTANT_MODEL_SOURCE)
    import_model_module("constant_model:Constant")
    gray_by_file = {"dark.safetensors": 0.25, "bright.safetensors": 0.75}
    for file_name, gray in gray_by_file.items():
        model = build_model("constant_model:Constant", {})
        torch.nn.init.constant_(model.gray, gray)
        rf.save_model(model, file_name, {"recipe": {"model": "constant_model:Constant"}})
    yield gray_by_file
    del sys.modules["constant_model"]


def compute_constant_map_rmse(dataset, gray):
    """Returns the RMSE of a constant prediction for each test map."""
    targets = dataset.read_images(dataset.get_split_indices("test")) / 255
    return (targets - gray).square().mean((1, 2)).sqrt()


def test_ssim_matches_scikit_image():
    scene = make_scene(0)
    prediction = rf.estimate(*scene.inputs, model="paper").values
    actual = ssim(torch.from_numpy(scene.truth)[None], torch.from_numpy(prediction)[None])
    expected = structural_similarity(
        scene.truth, prediction, data_range=1, gaussian_weights=True, use_sample_covariance=False
    )
    assert float(actual) == pytest.approx(expected, abs=1e-4)


def test_score_maps_weights_directory_cities_equally(synthetic_dataset_directory):
    reader = RadioMapSeerReader(synthetic_dataset_directory)
    cities = [3, 600]
    batches = generate_city_batches(reader, cities, point_count=5, sample_count=2)
    actual = score_maps(lambda batch: torch.full((len(batch.points), 256, 256), 0.5), batches)

    squared_errors = [(reader.read_gray_maps(city, 1)[0] - 0.5).square() for city in cities]
    free_masks = [~dilate_mask(reader.read_buildings(city)) for city in cities]
    free_mse = [errors[mask].mean() for errors, mask in zip(squared_errors, free_masks, strict=True)]
    assert actual.map_ids == [(3, 0), (3, 0), (600, 0), (600, 0)]
    assert actual.rmse == pytest.approx(float(torch.stack(squared_errors).mean().sqrt()), rel=1e-5)
    assert actual.free_rmse == pytest.approx(float(torch.stack(free_mse).mean().sqrt()), rel=1e-5)


def test_score_maps_returns_nan_without_batches():
    actual = score_maps(lambda batch: pytest.fail("there is no batch to predict"), [])
    assert math.isnan(actual.rmse)
    assert math.isnan(actual.free_rmse)


def test_saved_maps_from_exported_points_reproduce_model_score(run_cli, dataset):
    run_cli(f"evaluate {dataset.path} --runs 2 --points 5 --export-points points.csv")
    readings_by_map = defaultdict(list)
    for row in read_csv_rows("points.csv"):
        key = (row["run"], int(row["city"]), row["transmitter"])
        readings_by_map[key].append((float(row["row"]), float(row["col"]), float(row["value"])))
    assert len({tuple(readings) for readings in readings_by_map.values()}) == 6
    for (run, city, transmitter), readings in readings_by_map.items():
        Path("saved", run).mkdir(parents=True, exist_ok=True)
        table = np.array(readings)
        prediction = rf.estimate(dataset.read_buildings(city), table[:, :2], table[:, 2], model="paper")
        np.save(f"saved/{run}/{city}_{transmitter}.npy", prediction)

    output_text = run_cli(f"evaluate {dataset.path} --runs 2 --points 5 --model paper --predictions saved -o table.md")
    model_row, saved_row = read_csv_rows("table.csv")
    assert float(saved_row["rmse"]) == pytest.approx(float(model_row["rmse"]), abs=1e-4)
    assert float(model_row["psnr"]) == pytest.approx(-20 * np.log10(float(model_row["rmse"])), abs=0.3)
    assert (model_row["paper_rmse"], saved_row["paper_rmse"]) == ("0.0442", "")
    assert "NOT the paper's test data: simulated maps." in output_text

    shutil.rmtree("saved/1")
    message = run_cli(f"evaluate {dataset.path} --runs 2 --predictions saved", fails=True)
    assert "there is no saved/1/700_0.npy" in message


def test_evaluate_assigns_weights_to_classes_in_order(run_cli, dataset, constant_model_weights):
    run_cli(
        f"evaluate {dataset.path} --runs 1 -o table.md --model constant_model:Constant --model paper "
        "--model constant_model:Constant --weights dark.safetensors --weights bright.safetensors"
    )
    dark_row, paper_row, bright_row = read_csv_rows("table.csv")
    assert paper_row["model"] == "paper"
    for row, (file_name, gray) in zip((dark_row, bright_row), constant_model_weights.items(), strict=True):
        expected = compute_constant_map_rmse(dataset, gray).square().mean().sqrt()
        assert row["model"] == f"constant_model:Constant ({file_name})"
        assert float(row["rmse"]) == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--model a:Net --model b:Net --weights a.safetensors", "module:Class (2), not 1"),
        ("--model paper --weights a.safetensors", "module:Class (0), not 1"),
        ("--sampler spiral", "--sampler takes"),
        ("--points 2.5", "--points takes"),
        ("--points 5,9 --predictions saved", "--predictions needs one"),
        ("--per-map table.csv -o table.md", "would overwrite table.csv"),
    ],
)
def test_evaluate_rejects_inconsistent_options(run_cli, dataset, options, expected_message):
    assert expected_message in run_cli(f"evaluate {dataset.path} {options}", fails=True)


def test_evaluate_writes_one_row_per_map_and_run(run_cli, dataset, constant_model_weights):
    run_cli(
        f"evaluate {dataset.path} --model constant_model:Constant --weights dark.safetensors --runs 2 "
        "--per-map maps.csv -o table.md"
    )
    rows = read_csv_rows("maps.csv")
    (summary,) = read_csv_rows("table.csv")
    assert ",".join(rows[0]) == "model,subset,sampler,points,run,city,transmitter,rmse,ssim,psnr"
    actual_keys = [(row["run"], row["city"], row["transmitter"]) for row in rows]
    assert actual_keys == [(run, "700", transmitter) for run in "01" for transmitter in "012"]
    expected_rmse = compute_constant_map_rmse(dataset, constant_model_weights["dark.safetensors"]).repeat(2)
    assert [float(row["rmse"]) for row in rows] == pytest.approx(expected_rmse.tolist(), abs=1e-5)
    assert [float(row["psnr"]) for row in rows] == pytest.approx((-20 * expected_rmse.log10()).tolist(), abs=1e-3)
    assert np.mean([float(row["ssim"]) for row in rows]) == pytest.approx(float(summary["ssim"]), abs=1e-5)


@pytest.mark.parametrize(("run_count", "expected_has_std"), [(1, False), (2, True)])
def test_evaluate_prints_std_only_for_several_runs(run_cli, dataset, run_count, expected_has_std):
    output_text = run_cli(f"evaluate {dataset.path} --model paper --limit 1 --runs {run_count}")
    assert ("±" in output_text) == expected_has_std

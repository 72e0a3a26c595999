"""The accuracy studies behind the scripts in benchmarks/, on small synthetic inputs."""

import csv
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from radioformer_fast.bench.accuracy import field_survey, short_training

SCRIPT_DIRECTORY = Path(__file__).parents[2] / "benchmarks"


def run_script(name, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(SCRIPT_DIRECTORY / name), run_name="__main__")


@pytest.mark.parametrize("name", ["accuracy", "field", "guided", "large_log", "learning", "simulator"])
def test_script_imports_and_prints_usage(name, monkeypatch, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_script(f"{name}.py", ["--help"], monkeypatch)
    assert exit_info.value.code == 0
    assert capsys.readouterr().out.startswith("usage:")


def test_devices_script_writes_one_row_per_model(hdf5_dataset_path, tmp_path, monkeypatch):
    output_path = tmp_path / "devices.csv"
    run_script("devices.py", [hdf5_dataset_path, output_path, 1], monkeypatch)
    with output_path.open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["model"], row["map_count"]) for row in rows] == [("paper", "1"), ("guided", "1")]
    assert all(float(row["rmse_between"]) < float(row["cpu_rmse"]) < 0.2 for row in rows)


def test_short_training_configs_reproduce_published_runs():
    with (SCRIPT_DIRECTORY / "learning.csv").open() as file:
        expected = [(row["run"], int(row["readings"]), int(row["steps"])) for row in csv.DictReader(file)]
    actual = []
    for model, options in short_training.MODEL_VARIANTS:
        config = short_training.build_train_config(model, options, 400, torch.device("cpu"))
        actual.append((short_training.format_run_name(config), config.points, config.steps))
    assert actual == expected


def test_field_survey_hyperprior_override_changes_only_the_estimate():
    rng = np.random.default_rng(0)
    offsets = rng.uniform(-100, 100, (40, 2))
    readings = pd.DataFrame(
        {
            "latitude": 48.1 + offsets[:, 0] / 111_200,
            "longitude": 11.6 + offsets[:, 1] / 74_470,
            "rsrp": -40 - 30 * np.log10(np.hypot(*offsets.T) + 10) + rng.normal(0, 4, 40),
        }
    )
    bins = field_survey.bin_readings(readings)
    training_mask = np.arange(len(bins)) % 4 == 0
    default_scores = field_survey.score_split(bins, training_mask, None)
    with field_survey.override_hyperpriors(field_survey.HYPERPRIOR_VARIANTS[0]):
        variant_scores = field_survey.score_split(bins, training_mask, None)
    assert variant_scores.mse != default_scores.mse
    assert variant_scores.kriging_mse == default_scores.kriging_mse

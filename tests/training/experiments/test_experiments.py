"""The published metrics, and the pipeline that reproduces the paper's experiments."""

import csv
from pathlib import Path

import pytest

from radioformer_fast.training.evaluation.predictors import PredictorInfo
from radioformer_fast.training.experiments.published_results import get_published_metrics


def read_csv_rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("predictor", "subset", "sampler", "point_count", "expected_rmse"),
    [
        (PredictorInfo("", "paper"), "DPM", "uniform", 9, 0.0319),
        (PredictorInfo("", "guided"), "DPM", "random", 9, 0.0338),
        (PredictorInfo("", "cbam", training_subsets=["DPM", "IRT4"]), "IRT4", "random", 9, 0.0510),
        (PredictorInfo("", "paper", model_options={"width": 96}), "DPM", "random", 9, 0.0415),
        (PredictorInfo("", "radiounet"), "DPM", "random", 1000, 0.0578),
    ],
)
def test_published_metrics_match_model_and_protocol(predictor, subset, sampler, point_count, expected_rmse):
    assert get_published_metrics(predictor, subset, sampler, point_count).rmse == expected_rmse


def test_published_metrics_are_none_for_unpublished_subset():
    assert get_published_metrics(PredictorInfo("", "paper"), "carsDPM", "random", 9) is None


@pytest.mark.slow
@pytest.mark.host_only
def test_pipeline_writes_every_table_and_figure(run_cli, tmp_path):
    pytest.importorskip("h5py", reason="HDF5 sets need h5py")
    run_cli("experiments -o results --size tiny")
    file_names = {path.name for path in (tmp_path / "results").iterdir()}
    assert file_names >= {f"figure{number}.png" for number in range(3, 8)}
    assert file_names >= {"table1.csv", "table2.csv", "table3.csv", "table4.csv", "tables5-7.csv"}
    rmse = {row["model"]: float(row["rmse"]) for row in read_csv_rows("results/table1.csv")}
    assert rmse["guided"] < rmse["kriging"] < rmse["unet_DPM"]
    assert len(read_csv_rows("results/table2.csv")) == 8

    # A pipeline that an earlier release started resumes by these names.
    run_suffixes = ("DPM", "DPM_IRT4", "DPM_IRT2", "DPM_IRT2_IRT4")
    expected_runs = {f"{model}_{suffix}" for model in ("unet", "paper") for suffix in run_suffixes}
    actual_runs = {path.name for path in (tmp_path / "results/runs").iterdir()}
    assert actual_runs == expected_runs | {"paper_DPM_fusion=channel"}
    assert "choose another directory" in run_cli("experiments -o results --size small", fails=True)

"""The `bench` command and its harness."""

import csv
import sys

import pytest
import torch

import radioformer_fast as rf
from radioformer_fast.bench import registry
from radioformer_fast.bench.harness import CaseSpec
from radioformer_fast.bench.suites.modules import MODULE_PATHS, capture_module_calls
from radioformer_fast.training.data import workloads

SUITE_NAMES = {"start", "estimate", "guided", "module", "attention", "points", "training"}


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_bench_measures_every_suite(run_cli, tmp_path):
    assert "eager fp32" in run_cli("bench --quick --seconds 0 -o times.csv")
    rows = [row for row in read_csv_rows(tmp_path / "times.csv") if row["runner"] == "radioformer"]
    assert {row["suite"] for row in rows} == SUITE_NAMES
    assert all(0 < float(row["p10_ms"]) <= float(row["p90_ms"]) for row in rows)
    assert all(0 < float(row["rmse"]) < 0.002 for row in rows if row["suite"] == "estimate")
    assert (tmp_path / "times.png").stat().st_size
    actual_labels = [f"{row['suite']}: {row['case']}" for row in rows if not row["case"].endswith(", replayed")]
    assert actual_labels == run_cli("bench --quick --list").splitlines()


def test_bench_list_prints_cases_without_building_inputs(run_cli, tmp_path):
    cache_info = workloads.simulate_city.cache_info()  # every call counts as a hit or a miss
    labels = run_cli("bench --list").splitlines()
    assert {label.partition(":")[0] for label in labels} == SUITE_NAMES
    assert "estimate: new city, batch 256, K 9" in labels
    assert len(set(labels)) == len(labels)
    assert workloads.simulate_city.cache_info() == cache_info
    assert list(tmp_path.iterdir()) == []


def test_bench_list_applies_only_filter(run_cli):
    actual = run_cli("bench --list --only ^points:.gather,.batch.1,").splitlines()
    assert actual == ["points: gather, batch 1, K 9", "points: gather, batch 1, K 1024"]
    assert "no case matches" in run_cli("bench --list --only nothing", fails=True)


def test_bench_prints_progress_line_before_each_case_when_piped(run_cli, monkeypatch, capsys):
    printed_before_build = []
    generate_case_specs = registry.SUITES["points"]

    def generate_observed_specs(config):
        for spec in generate_case_specs(config):

            def build_case(spec=spec):
                printed_before_build.append(capsys.readouterr().err)
                return spec.build_case()

            yield CaseSpec(spec.name, build_case)

    monkeypatch.setitem(registry.SUITES, "points", generate_observed_specs)
    monkeypatch.setattr("radioformer_fast.bench.harness.measure_peak_rates", lambda device: (1e9, 1e9))
    run_cli("bench --quick --seconds 0 --only ^points:.*gather -o times.csv")
    assert printed_before_build == [
        "Case 1/2: points: gather, batch 1, K 9\n",
        "Case 2/2: points: sample and gather, batch 1, K 9\n",
    ]


def test_bench_timeline_lists_kernels_in_order(run_cli, tmp_path):
    run_cli("bench --quick --timeline --only ^estimate:.new -o timeline.csv")
    rows = read_csv_rows(tmp_path / "timeline.csv")
    start_times = [float(row["start_us"]) for row in rows]
    assert {row["case"] for row in rows} == {"new city, batch 1, K 9"}
    assert start_times == sorted(start_times)
    assert start_times[0] == 0 < start_times[-1]


@pytest.mark.slow
@pytest.mark.host_only
def test_bench_lists_missing_competitor_as_skipped(run_cli, monkeypatch):
    for name in ("onnxruntime", "openvino"):
        monkeypatch.setitem(sys.modules, name, None)
    table = run_cli("bench --device cpu --only estimate:.prepared.city,.batch.1,.K.9$ --without compile --seconds 0")
    assert "skipped: onnxruntime is not installed" in table
    assert "skipped: openvino is not installed" in table


def test_capture_module_calls_restores_model():
    model = rf.Estimator("paper", device="cpu").runner.model
    expected_modules = list(model.named_modules())
    expected_attributes = dict(vars(model))
    calls = capture_module_calls(model, *workloads.make_workload(1, 9).to_padded_inputs())
    assert list(model.named_modules()) == expected_modules
    assert vars(model) == expected_attributes
    assert calls.keys() == MODULE_PATHS.keys()
    assert all(isinstance(call(), torch.Tensor) for call in calls.values())

"""Benchmark results as a console table, a CSV file and a plot."""

import itertools
import math
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from rich.table import Table

from radioformer_fast.kernels import backends
from radioformer_fast.utils.atomic_io import write_atomically, write_csv

from .harness import BenchmarkConfig, Result, format_case_label

REPORTED_PACKAGES = ("torch", "triton", "onnxruntime", "openvino", "xformers")
TARGET_SPEEDUP = 2  # marked in the plot


class CaseResults(NamedTuple):
    """The results of one case. The first is this package's, and the others are the competitors'."""

    label: str
    results: list[Result]

    def get_time_ratio(self, result: Result) -> float:
        """Returns the median time of `result` divided by this package's."""
        return result.median_seconds / self.results[0].median_seconds

    def find_fastest_competitor(self) -> Result | None:
        timed_competitors = [result for result in self.results[1:] if result.durations]
        return min(timed_competitors, key=lambda result: result.median_seconds, default=None)


def group_by_case(results: Sequence[Result]) -> list[CaseResults]:
    groups = itertools.groupby(results, lambda result: format_case_label(result.suite, result.case_name))
    return [CaseResults(label, list(group)) for label, group in groups]


def build_table(results: Sequence[Result]) -> Table:
    table = Table("case", "runner", "median ms", "× ours", "error", "peak MB", box=None, pad_edge=False)
    for case in group_by_case(results):
        for index, result in enumerate(case.results):
            label = case.label if index == 0 else ""
            if result.skip_reason:
                escaped_reason = result.skip_reason.replace("[", r"\[")  # or rich would parse it as markup
                table.add_row(label, result.runner, f"skipped: {escaped_reason}", style="dim")
                continue
            table.add_row(
                label,
                result.runner,
                _format_number(result.median_seconds * 1e3, ".4g"),
                _format_number(case.get_time_ratio(result), ".2f"),
                _format_number(result.rmse, ".1e"),
                _format_number(result.peak_mb, ".0f"),
                style="bold" if label else "",
            )
    return table


def save_csv(results: Sequence[Result], config: BenchmarkConfig, path: Path) -> None:
    environment = {"hardware": describe_hardware(config), "versions": describe_versions()}
    rows = [_build_csv_row(case, result) | environment for case in group_by_case(results) for result in case.results]
    write_csv(path, rows)


def save_plot(results: Sequence[Result], config: BenchmarkConfig, path: Path) -> None:
    """Plots one bar for each case that has a competitor: the fastest competitor's time over this package's."""
    case_labels = []
    speedups = []
    bar_labels = []
    for case in group_by_case(results):
        competitor = case.find_fastest_competitor()
        if competitor is not None:
            case_labels.append(case.label)
            speedups.append(case.get_time_ratio(competitor))
            bar_labels.append(f" {speedups[-1]:.1f}× {competitor.runner}")

    figure = Figure((10, 1.2 + 0.22 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
    bars = axes.barh(case_labels, np.array(speedups) - 1, left=1, color=colors)
    axes.bar_label(bars, bar_labels, fontsize=7)
    axes.axvline(TARGET_SPEEDUP, color="gray", linestyle=":")
    axes.set(xscale="log", xlim=(0.3, 5 * max([TARGET_SPEEDUP, *speedups])), ylim=(len(speedups), -1))
    axes.set(xlabel="fastest competitor's time ÷ ours", title=describe_hardware(config))
    axes.tick_params(axis="y", labelsize=8)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)


def describe_hardware(config: BenchmarkConfig) -> str:
    if config.device.type == "cuda":
        return torch.cuda.get_device_name(config.device)
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu_info = Path("/proc/cpuinfo").read_text()
        model = re.findall(r"model name\s*: (.*)", cpu_info)[0]
        family = re.findall(r"cpu family\s*: (.*)", cpu_info)[0]
        processor = f"{model} (family {family})"
    backend = backends.select_training_backend(config.backend, config.device)
    return f"{processor}, {torch.get_num_threads()} threads, {backends.get_isa_name(backend) or backend}"


def describe_versions() -> str:
    versions = [f"python {platform.python_version()}"]
    for package in REPORTED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return "; ".join(versions)


def _build_csv_row(case: CaseResults, result: Result) -> dict[str, object]:
    p10_ms, median_ms, p90_ms = np.quantile(result.durations or [math.nan], [0.1, 0.5, 0.9]) * 1e3
    metrics = {
        "p10_ms": p10_ms,
        "median_ms": median_ms,
        "p90_ms": p90_ms,
        "times_ours": case.get_time_ratio(result),
        "peak_mb": result.peak_mb,
        "rmse": result.rmse,
        "roofline_share": result.roofline_fraction,
    }
    return {
        "suite": result.suite,
        "case": result.case_name,
        "runner": result.runner,
        **{name: _format_number(value, ".4g") for name, value in metrics.items()},
        "samples": len(result.durations),
        "skipped": result.skip_reason,
    }


def _format_number(value: float, format_spec: str) -> str:
    return "" if math.isnan(value) else format(value, format_spec)

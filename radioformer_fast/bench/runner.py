"""Runs the selected cases, and saves the results after each one."""

import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from . import registry, report
from .harness import PACKAGE_RUNNER, BenchmarkConfig, CaseSpec, Result, measure_case, wrap_in_cuda_graph
from .suites import startup

GRAPH_REPLAYED_SUITES = ("attention", "points")  # on a GPU, also measured without host overhead
PIPED_CONSOLE_WIDTH = 160


def run_benchmarks(config: BenchmarkConfig, csv_path: Path) -> None:
    """Prints the results, and writes them to `csv_path` and to a PNG file of the same stem."""
    labels = registry.list_case_labels(config)
    progress_console = Console(stderr=True)
    pending_results = _measure_cases(config)
    results: list[Result] = []
    with progress_console.status("Starting") as status:
        for case_number, label in enumerate(labels, 1):
            progress_text = f"Case {case_number}/{len(labels)}: {label}"
            status.update(progress_text)
            if not progress_console.is_interactive:
                print(progress_text, file=sys.stderr, flush=True)
            results += next(pending_results)
            report.save_csv(results, config, csv_path)

    plot_path = csv_path.with_suffix(".png")
    report.save_plot(results, config, plot_path)
    console = Console(width=None if sys.stdout.isatty() else PIPED_CONSOLE_WIDTH)
    console.print(report.build_table(results))
    print(f"{report.describe_hardware(config)}; {report.describe_versions()}")
    print(f"Wrote {csv_path} and {plot_path}")


def _measure_cases(config: BenchmarkConfig) -> Iterator[list[Result]]:
    """Yields the results of each case, in the order of `registry.list_case_labels`."""
    for name in registry.select_startup_cases(config):
        durations = startup.time_first_estimate(startup.MODELS_BY_CASE[name], config)
        yield [Result(registry.STARTUP_SUITE, name, PACKAGE_RUNNER, durations=durations)]
    for suite, spec in registry.select_case_specs(config):
        yield _measure_spec(suite, spec, config)


def _measure_spec(suite: str, spec: CaseSpec, config: BenchmarkConfig) -> list[Result]:
    case = spec.build_case()
    results = measure_case(suite, spec.name, case, config)
    if config.device.type == "cuda" and suite in GRAPH_REPLAYED_SUITES:
        results += measure_case(suite, f"{spec.name}, replayed", wrap_in_cuda_graph(case, config.device), config)
    return results

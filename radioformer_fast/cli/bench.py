"""The `bench` command."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from radioformer_fast.kernels import backends
from radioformer_fast.utils.allocator import keep_freed_memory
from radioformer_fast.utils.device import resolve_device

from .options import Backend, Device

DEFAULT_OUTPUT_DIRECTORY = Path("benchmarks")


def run_bench(
    output: Annotated[
        Path | None, Option("--output", "-o", help="The CSV file; benchmarks/DEVICE.csv by default.")
    ] = None,
    quick: Annotated[bool, Option(help="Run only the smallest cases, and no competitor that compiles.")] = False,
    only: Annotated[str, Option(help='Run only the cases whose "suite: case" matches this regular expression.')] = "",
    without: Annotated[str, Option(help="Skip the competitors that match this regular expression.")] = "",
    seconds: Annotated[float, Option(min=0, help="The timing budget of each runner in each case.")] = 1.0,
    list_cases: Annotated[bool, Option("--list", help="Instead, print the selected cases.")] = False,
    resources: Annotated[
        bool, Option(help="Instead, compile the Triton kernels and report their registers and shared memory.")
    ] = False,
    timeline: Annotated[bool, Option(help="Instead, record each kernel's start and duration in one call.")] = False,
    tune: Annotated[float, Option(metavar="SECONDS", help="Instead, tune the Triton tile sizes for this GPU.")] = 0,
    device: Device = None,
    backend: Backend = "auto",
) -> None:
    """Time each kernel and the end-to-end call against the installed competitors."""
    from radioformer_fast.bench.harness import BenchmarkConfig

    keep_freed_memory()
    for pattern in (only, without):
        re.compile(pattern)  # reports an invalid pattern before any work
    config = BenchmarkConfig(resolve_device(device, backend), backend, seconds, quick, only, without)
    if list_cases:
        from radioformer_fast.bench.registry import list_case_labels

        print(*list_case_labels(config), sep="\n")
    elif tune:
        backends.select_training_backend("triton", config.device)  # raises if Triton cannot run
        from radioformer_fast.bench.autotune import tune_tiles

        print(f"Tuned {len(tune_tiles(config.device, tune, output))} cases")
    elif resources:
        from radioformer_fast.bench.kernel_resources import report_resources

        output_path = _prepare_output_path(output, "triton-resources")
        report_resources(output_path)
        print(f"Wrote {output_path}")
    elif timeline:
        from radioformer_fast.bench.timeline import write_timelines

        output_path = _prepare_output_path(output, f"{config.device.type}-timeline")
        write_timelines(config, output_path)
        print(f"Wrote {output_path}")
    else:
        from radioformer_fast.bench.runner import run_benchmarks

        suffix = "-quick" if quick or only else ""
        run_benchmarks(config, _prepare_output_path(output, config.device.type + suffix))


def _prepare_output_path(output: Path | None, default_stem: str) -> Path:
    """Returns the CSV path, and creates its directory."""
    path = output or DEFAULT_OUTPUT_DIRECTORY / f"{default_stem}.csv"
    if path.suffix != ".csv":
        raise ValueError(f"--output must be a .csv file, not {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path

"""The `experiments` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from radioformer_fast.utils.allocator import keep_freed_memory
from radioformer_fast.utils.device import resolve_device

from .options import Device


def run_experiments(
    output: Annotated[
        Path,
        Option("--output", "-o", help="The directory for sets, runs, tables and figures. Unfinished work is resumed."),
    ],
    source: Annotated[
        Path | None, Argument(help="A RadioMapSeer directory or zip file. Without one, the maps are simulated.")
    ] = None,
    size: Annotated[str, Option(help="full for the paper's sizes; small or tiny for a smoke test.")] = "small",
    device: Device = None,
) -> None:
    """Reproduce the paper's experiments: data, training, and every table and figure."""
    from radioformer_fast.training.experiments.pipeline import ExperimentPipeline
    from radioformer_fast.training.experiments.presets import PRESETS

    keep_freed_memory()
    if size not in PRESETS:
        raise ValueError(f"--size must be one of {', '.join(PRESETS)}, not {size!r}")
    report_path = ExperimentPipeline(source, output, size, resolve_device(device)).run()
    print(f"Wrote {report_path}")

"""The `radioformer` command. Each subcommand is in the module of its name."""

import re
import sys
import warnings
from typing import Annotated

import typer

from . import bench, data, demo, estimate, evaluate, experiments, export, info, simulate, train

# The extra of this package that installs each optional dependency.
EXTRA_BY_MODULE = {
    "pandas": "geo",
    "pyproj": "geo",
    "pyogrio": "geo",
    "shapely": "geo",
    "rasterio": "geo",
    "h5py": "train",
    "psutil": "train",
    "onnx": "train",
    "onnxscript": "train",
}
# These are reported as one line. Any other exception is a bug, and keeps its traceback.
USER_ERRORS = (typer.TyperException, ValueError, OSError, RuntimeError, MemoryError, re.error)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command("demo")(demo.run_demo)
app.command("estimate")(estimate.run_estimate)
app.command("simulate")(simulate.run_simulate)
app.command("data")(data.run_data)
app.command("train")(train.run_train)
app.command("evaluate")(evaluate.run_evaluate)
app.command("experiments")(experiments.run_experiments)
app.command("export")(export.run_export)
app.command("bench")(bench.run_bench)
app.command("info")(info.run_info)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(info.format_version())
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Radio maps from a building map and a few signal readings."""


def main() -> None:
    """Runs the command in `sys.argv`, and exits. Invalid input is reported as a one-line error message."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        sys.exit(app(args=sys.argv[1:] or ["--help"], prog_name="radioformer", standalone_mode=False))
    except ModuleNotFoundError as error:
        if error.name not in EXTRA_BY_MODULE:
            raise
        install_command = f'pip install -e ".[{EXTRA_BY_MODULE[error.name]}]"'
        sys.exit(f"error: this needs {error.name}: in the repository, run {install_command}")
    except USER_ERRORS as error:
        message = error.format_message() if isinstance(error, typer.TyperException) else str(error)
        sys.exit("error: " + " ".join(message.split()))

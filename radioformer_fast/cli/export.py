"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from radioformer_fast.models.serialization import resolve_weights_path
from radioformer_fast.utils.atomic_io import validate_output_paths


def run_export(
    output: Annotated[Path, Option("--output", "-o", help="The .onnx file.")],
    model: Annotated[str, Option(help="paper, or a weights file of that network.")] = "paper",
) -> None:
    """Export the reference network to ONNX, with a dynamic number of points."""
    from radioformer_fast.inference.inspection import export_onnx

    validate_output_paths([output], [resolve_weights_path(model)])
    export_onnx(output, model)
    print(f"Wrote {output}")

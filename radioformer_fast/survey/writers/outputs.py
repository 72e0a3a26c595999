"""Names a survey's output files, and writes each with the writer for its suffix."""

import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from radioformer_fast.survey.coverage import BestServerCoverage, CoverageData
from radioformer_fast.utils.atomic_io import validate_output_paths, write_atomically

from .raster import encode_geotiff
from .waypoints import encode_geojson, encode_gpx

OUTPUT_SUFFIXES = (".tif", ".tiff", ".png", ".html", ".gpx", ".geojson")
MAX_FILE_LABEL_LENGTH = 40


def validate_suffixes(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.suffix.lower() not in OUTPUT_SUFFIXES:
            raise ValueError(f"a survey's map is saved as {', '.join(OUTPUT_SUFFIXES)}, not as {path.name}")


def list_output_files(coverage: CoverageData, paths: Sequence[Path]) -> list[tuple[CoverageData, Path]]:
    """Pairs `coverage` with each path, and each cell of a best-server map with the paths NAME_CELL.suffix."""
    output_files = [(coverage, path) for path in paths]
    if not isinstance(coverage, BestServerCoverage):
        return output_files
    used_labels = set()  # in lowercase, because a file system may ignore case
    for server_number, (label, cell) in enumerate(coverage.maps.items(), 1):
        file_label = re.sub(r"[^A-Za-z0-9-]+", "-", label)[:MAX_FILE_LABEL_LENGTH].strip("-") or "cell"
        if file_label.lower() in used_labels:
            file_label += f"_{server_number}"
        used_labels.add(file_label.lower())
        output_files += [(cell, path.with_stem(f"{path.stem}_{file_label}")) for path in paths]
    return output_files


def save_outputs(
    output_files: Sequence[tuple[CoverageData, Path]],
    suggestion_count: int,
    threshold: float,
    input_paths: Sequence[Path] = (),
) -> None:
    """Writes each map to its path. No file is replaced until all are written, and none of `input_paths` ever is."""
    output_paths = [path for _, path in output_files]
    validate_suffixes(output_paths)
    validate_output_paths(output_paths, input_paths)
    with ExitStack() as stack:
        for coverage, path in output_files:
            temporary_path = stack.enter_context(write_atomically(path))
            _write_output(coverage, temporary_path, suggestion_count, threshold)


def _write_output(coverage: CoverageData, path: Path, suggestion_count: int, threshold: float) -> None:
    match path.suffix.lower():
        case ".png":
            from radioformer_fast.utils.plotting import save_figure  # Matplotlib is slow to import

            from .plot import draw_coverage

            save_figure(path, draw_coverage(coverage, suggestion_count))
        case ".html":
            from .html_page import render_page  # imports Matplotlib

            path.write_text(render_page(coverage, suggestion_count, threshold), "utf-8")
        case ".gpx":
            path.write_bytes(encode_gpx(coverage, suggestion_count))
        case ".geojson":
            path.write_bytes(encode_geojson(coverage, suggestion_count))
        case _:
            path.write_bytes(encode_geotiff(coverage))

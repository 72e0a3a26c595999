"""File formats in pixel coordinates: building maps, tables of readings, and radio maps."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from radioformer_fast.utils.atomic_io import write_atomically

from .tables import TextTable, open_table, parse_number
from .validation import MAX_POINT_COUNT, MAX_SIDE_AND_AREA, validate_map_size

READING_COLUMNS = ("row", "col", "value")
MAX_TABLE_BYTES = 16 << 20


def load_buildings(path: Path) -> NDArray[np.generic]:
    """An (H, W) building map, non-zero in buildings, from a .npy file or a PNG."""
    try:
        return _load_npy_buildings(path) if path.suffix.lower() == ".npy" else _load_png_buildings(path)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {path} as a PNG or .npy building map: {error}") from error


def _load_npy_buildings(path: Path) -> NDArray[np.generic]:
    array = np.lib.format.open_memmap(path, "r")  # never unpickles, and reads no data before the size is validated
    if array.ndim != 2:
        raise ValueError(f"expected shape (H, W), got {array.shape}")
    return array


def _load_png_buildings(path: Path) -> NDArray[np.bool_]:
    """A pixel is a building unless it is black or transparent, except for black shapes on a transparent background."""
    with Image.open(path, formats=["PNG"]) as image:
        validate_map_size(image.height, image.width, *MAX_SIDE_AND_AREA)
        rgba = np.asarray(image.convert("RGBA"))
    opaque_mask = rgba[..., 3] > 0
    non_black_mask = rgba[..., :3].any(2) & opaque_mask
    is_black_on_transparent = not non_black_mask.any() and not opaque_mask.all()
    return opaque_mask if is_black_on_transparent else non_black_mask


def load_readings(path: Path) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Points (K, 2) and values (K,) from a table with the columns row, col and value.

    Without a header, the table must have exactly those three columns, in that order.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"{path} exceeds {MAX_TABLE_BYTES >> 20} MB; the limit is {MAX_POINT_COUNT:,} readings")
    with open_table(path, _is_readings_header) as table:
        try:
            readings = _parse_readings(table)
        except ValueError as error:
            if table.header is not None:
                raise
            raise ValueError(f"{error} (a header must name the columns row, col and value)") from error
    return readings[:, :2], readings[:, 2]


def _is_readings_header(fields: Sequence[str]) -> bool:
    return {field.lower() for field in fields}.issuperset(READING_COLUMNS)


def _parse_readings(table: TextTable) -> NDArray[np.float64]:
    """(K, 3) in the order of READING_COLUMNS."""
    column_names = [name.lower() for name in table.header or READING_COLUMNS]
    for name in READING_COLUMNS:
        if column_names.count(name) > 1:
            raise ValueError(f"{table.path}, line {len(table.leading_lines)}: two columns have the name {name!r}")
    column_indices = [column_names.index(name) for name in READING_COLUMNS]

    numbers = []
    for chunk in table.read_chunks(column_indices, len(column_names)):
        for line_number, fields in zip(chunk.line_numbers, chunk.rows, strict=True):
            for name, field in zip(READING_COLUMNS, fields, strict=True):
                number = parse_number(field)
                if number is None or not math.isfinite(number):
                    raise ValueError(f"{table.path}, line {line_number}: {name} is {field.strip()!r}, not a number")
                numbers.append(number)
    return np.array(numbers, np.float64).reshape(-1, len(READING_COLUMNS))


def validate_map_path(path: Path, unit: str) -> None:
    """Raises ValueError unless `save_map` supports the suffix of `path` for a map in `unit`."""
    suffixes = (".npy", ".png") if unit == "gray" else (".npy",)
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"a map in {unit} is saved as {' or '.join(suffixes)}, not as {path.name}")


def save_map(path: Path, values: NDArray[np.float32]) -> None:
    """Writes (H, W) `values` as fp32 to a .npy file, or as gray × 255 to an 8-bit PNG like RadioMapSeer's."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, values)
        else:
            Image.fromarray((values * 255).round().astype(np.uint8)).save(file, "PNG")

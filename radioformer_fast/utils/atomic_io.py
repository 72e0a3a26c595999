"""Atomic file writes, and validation of output paths."""

import csv
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

# Text that a spreadsheet evaluates as a formula: it starts with an operator and is not a signed number.
FORMULA_PATTERN = re.compile(r"[=+@-](?![\d.]+(e[+-]?\d+)?$)")


def validate_output_paths(outputs: Sequence[Path], inputs: Sequence[Path] = ()) -> None:
    """Raises ValueError if one of `outputs` cannot be created, or is the same file as an input or another output."""
    for index, output in enumerate(outputs):
        if not output.resolve().parent.is_dir() or output.is_dir():
            raise ValueError(f"cannot write {output}: it must be a file in an existing directory")
        for other in (*inputs, *outputs[:index]):
            if _is_same_file(output, other):
                raise ValueError(f"the output {output} would overwrite {other}: choose another name")


def _is_same_file(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve() or (first.exists() and second.exists() and first.samefile(second))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same file name, which atomically replaces `path` if the block succeeds."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".radioformer-") as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes `rows` atomically. The columns are the union of their keys, in order of first occurrence."""
    column_names = list(dict.fromkeys(name for row in rows for name in row))
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, column_names, lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: _escape_formula(value) for name, value in row.items()} for row in rows)


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and FORMULA_PATTERN.match(value) else value

"""Delimited text tables as spreadsheets and logging tools save them. Only the standard library is used.

A table may have a byte order mark, title lines above its header, blank rows, and decimal commas. Its delimiter is a
tab, a semicolon or a comma. Concatenated files may repeat the title and header lines.
"""

import csv
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

DELIMITERS = "\t;,"  # in order of precedence
CHUNK_ROW_COUNT = 100_000
MAX_TITLE_LINE_LENGTH = 1 << 20  # characters; bounds the memory used on a file without line breaks
MAX_HEADER_LENGTH = 100_000  # characters; below the csv module's field size limit


class RowChunk(NamedTuple):
    line_numbers: list[int]  # 1-based, of each row's last line
    rows: list[tuple[str, ...]]


@dataclass(frozen=True)
class TextTable:
    """An open table. Its rows can be read once."""

    path: Path
    header: list[str] | None  # the column names, or None if no line was accepted as the header
    delimiter: str
    leading_lines: list[str]  # the lines searched for the header, including the header itself
    remaining_lines: Iterable[str]

    def read_chunks(
        self, column_indices: Sequence[int], field_count: int, *, allow_extra_fields: bool = False
    ) -> Iterator[RowChunk]:
        """Yields the non-blank rows in one or more chunks of at most CHUNK_ROW_COUNT.

        column_indices: the fields to return, at least two.
        field_count: the expected number of fields per row. Shorter rows are padded with empty strings.
        allow_extra_fields: if False, a non-empty field beyond `field_count` raises ValueError.
        """
        reader = csv.reader(self._iterate_lines(), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        select_fields = operator.itemgetter(*column_indices)
        padding = [""] * field_count
        line_number = 0
        line_numbers: list[int] = []
        rows: list[tuple[str, ...]] = []
        try:
            for fields in reader:
                line_number = reader.line_num
                if len(fields) != field_count:
                    if not allow_extra_fields and "".join(fields[field_count:]).strip():
                        raise ValueError(
                            f"{self.path}, line {line_number}: expected {field_count} fields, got {len(fields)}: "
                            "check for a decimal comma or an unquoted delimiter"
                        )
                    fields += padding
                if any(map(str.strip, fields)):
                    rows.append(select_fields(fields))
                    line_numbers.append(line_number)
                if len(rows) == CHUNK_ROW_COUNT:
                    yield RowChunk(line_numbers, rows)
                    line_numbers = []
                    rows = []
        except csv.Error as error:
            raise ValueError(
                f"{self.path}, line {line_number + 1}: a quotation mark is not closed properly ({error})"
            ) from error
        yield RowChunk(line_numbers, rows)

    def _iterate_lines(self) -> Iterator[str]:
        """Every line of the file. Title and header lines become empty, which preserves the line numbers."""
        skipped_lines = frozenset(() if self.header is None else self.leading_lines)
        lines = itertools.chain(self.leading_lines, self.remaining_lines)
        return ("" if line in skipped_lines else line for line in lines)


@contextmanager
def open_table(
    path: Path, is_header: Callable[[Sequence[str]], bool], max_search_lines: int | None = None
) -> Iterator[TextTable]:
    """Opens a UTF-8 table, and detects its header and delimiter.

    is_header: whether a line's fields are the column names. It is tried on each line with each delimiter.
    max_search_lines: how many lines to search for the header, or None for all.
    """
    # Invalid UTF-8 bytes become escapes, so that labels which contain them stay distinct.
    with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        leading_lines = []
        for line in itertools.islice(iter(lambda: file.readline(MAX_TITLE_LINE_LENGTH), ""), max_search_lines):
            if "\0" in line:
                raise ValueError(f"{path} is not a CSV file in UTF-8 (it contains null bytes): save it as CSV UTF-8")
            leading_lines.append(line)
            for delimiter in DELIMITERS:
                if delimiter not in line:
                    continue
                fields = _split_fields(line, delimiter)
                if is_header(fields):
                    yield TextTable(path, fields, delimiter, leading_lines, file)
                    return
        yield TextTable(path, None, _detect_delimiter(leading_lines), leading_lines, file)


def parse_number(text: str) -> float | None:
    """The value of `text`, which may have a decimal comma or a Unicode minus sign. None if it is not a number."""
    try:
        return float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None


def _split_fields(line: str, delimiter: str) -> list[str]:
    reader = csv.reader([line[:MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)
    return [field.strip() for field in next(reader, [])]


def _detect_delimiter(lines: Sequence[str]) -> str:
    """For a table without a header: the delimiter that splits the most lines into three or more fields."""
    return max(DELIMITERS, key=lambda delimiter: sum(line.count(delimiter) >= 2 for line in lines))

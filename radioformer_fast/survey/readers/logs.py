"""Reads survey logs from delimited text files and DataFrames."""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from radioformer_fast.data.tables import TextTable, open_table, parse_number
from radioformer_fast.data.units import MIN_DBM
from radioformer_fast.utils.array_types import BoolArray
from radioformer_fast.utils.progress import track_progress

from .columns import (
    ANDROID_UNAVAILABLE,
    BLANK_STRINGS,
    MISSING_SIGNAL_CODES,
    NO_COVERAGE_CODE,
    ColumnIndices,
    ColumnSpec,
    get_unique_column,
    normalize_column_name,
)

MAX_TOTAL_ROW_COUNT = 10_000_000  # of all logs together
MAX_TOTAL_BYTES = 1 << 30
MAX_HEADER_SEARCH_LINES = 50
READ_BLOCK_BYTES = 1 << 24

type LogSource = str | os.PathLike[str] | pd.DataFrame


@dataclass(frozen=True, eq=False)
class SurveyLog:
    """The rows of one or more logs. `readings` and `labels` have the same index."""

    readings: pd.DataFrame  # columns lat, lon and dbm; NaN for a missing value, and a dbm of -inf for no coverage
    labels: pd.DataFrame  # strings or None, in columns with normalized names
    label_names: dict[str, str]  # from each normalized name to its spelling in the log
    signal_name: str  # the signal column's spelling in the log

    def __len__(self) -> int:
        return len(self.readings)

    def get_labels(self, column_name: str) -> pd.Series:
        return self.labels[normalize_column_name(column_name)]

    def get_label_name(self, column_name: str) -> str:
        return self.label_names[normalize_column_name(column_name)]

    def select_rows(self, row_mask: pd.Series | BoolArray) -> Self:
        return dataclasses.replace(self, readings=self.readings[row_mask], labels=self.labels[row_mask])


def read_logs(sources: Sequence[LogSource], columns: ColumnSpec, missing_codes: Sequence[float] = ()) -> SurveyLog:
    """Concatenates the logs. missing_codes: values that mean "missing", in addition to the conventional ones."""
    if not sources:
        raise ValueError("readings is empty: provide at least one log")
    _validate_total_size(sources)
    logs = [
        _read_dataframe(source, columns, missing_codes)
        if isinstance(source, pd.DataFrame)
        else _read_file(Path(source), columns, missing_codes)
        for source in sources
    ]
    if {"rsrp", "rssi"} <= {normalize_column_name(log.signal_name) for log in logs}:
        raise ValueError("some logs contain RSRP and others RSSI, which differ by 20 dB or more: map them separately")
    return SurveyLog(
        readings=pd.concat([log.readings for log in logs], ignore_index=True),
        labels=pd.concat([log.labels for log in logs], ignore_index=True),
        label_names={key: name for log in reversed(logs) for key, name in log.label_names.items()},  # the first wins
        signal_name=logs[0].signal_name,
    )


def normalize_label(value: object) -> str:
    """Maps 12, 12.0 and " 12" to the same string."""
    text = str(value).strip()
    integer_text = text.removesuffix(".0")
    return integer_text if integer_text.lstrip("-").isdigit() else text


def _validate_total_size(sources: Sequence[LogSource]) -> None:
    """Enforces the limits before parsing, by counting line breaks."""
    paths = [Path(source) for source in sources if not isinstance(source, pd.DataFrame)]
    if sum(path.stat().st_size for path in paths) > MAX_TOTAL_BYTES:
        raise ValueError(f"the logs exceed the limit of {MAX_TOTAL_BYTES >> 30} GB: map a subset of them")
    max_line_count = MAX_TOTAL_ROW_COUNT + MAX_HEADER_SEARCH_LINES
    line_count = sum(len(source) for source in sources if isinstance(source, pd.DataFrame))
    for path in paths:
        with path.open("rb") as file:
            while line_count <= max_line_count:
                block = file.read(READ_BLOCK_BYTES)
                if not block:
                    break
                line_count += block.count(b"\n") or block.count(b"\r")
    if line_count > max_line_count:
        raise ValueError(f"the logs exceed the limit of {MAX_TOTAL_ROW_COUNT:,} rows: map a subset of them")


def _read_dataframe(dataframe: pd.DataFrame, columns: ColumnSpec, missing_codes: Sequence[float]) -> SurveyLog:
    source_name = "the table"
    header = [str(name) for name in dataframe.columns]
    indices = columns.resolve_indices(header, source_name)
    chunk = dataframe.iloc[:, indices.list_indices()].set_axis(indices.list_indices(), axis=1)
    return _LogParser(header, indices, missing_codes, source_name, "row").parse_chunks([chunk])


def _read_file(path: Path, columns: ColumnSpec, missing_codes: Sequence[float]) -> SurveyLog:
    with open_table(path, columns.matches_header, MAX_HEADER_SEARCH_LINES) as table:
        if table.header is None:
            raise ValueError(_describe_missing_header(table, columns))
        indices = columns.resolve_indices(table.header, str(path))
        column_indices = indices.list_indices()
        # G-NetTrack's tab-separated rows are longer than its header. With another delimiter, extra fields mean that
        # an unquoted comma has shifted the columns.
        row_chunks = table.read_chunks(column_indices, len(table.header), allow_extra_fields=table.delimiter == "\t")
        chunks = (pd.DataFrame(chunk.rows, chunk.line_numbers, column_indices, dtype=object) for chunk in row_chunks)
        parser = _LogParser(table.header, indices, missing_codes, str(path), "line")
        return parser.parse_chunks(track_progress(chunks, "Reading"))


def _describe_missing_header(table: TextTable, columns: ColumnSpec) -> str:
    first_line = next((line.strip() for line in table.leading_lines if line.strip()), None)
    if first_line is None:
        return f"{table.path} is empty"
    return (
        f"{table.path} has no header with {columns.lat or 'latitude'} and {columns.lon or 'longitude'} columns "
        f"(name them with --lat and --lon). Its first line is {first_line[:200]!r}"
    )


@dataclass(frozen=True)
class _LogParser:
    """Converts and validates the raw columns of one log, whose labels are their indices in `header`."""

    header: Sequence[str]
    indices: ColumnIndices
    missing_codes: Sequence[float]
    source_name: str
    index_name: str  # "line" or "row": how error messages refer to a chunk's index

    def parse_chunks(self, chunks: Iterable[pd.DataFrame]) -> SurveyLog:
        numeric_indices = {self.indices.lat, self.indices.lon, *self.indices.signals}
        numeric_chunks = []
        label_chunks = []
        for chunk in chunks:
            numeric_chunks.append(pd.DataFrame({index: self._parse_numbers(chunk[index]) for index in numeric_indices}))
            labels = {name: _parse_labels(chunk[index]) for name, index in self.indices.labels.items()}
            label_chunks.append(pd.DataFrame(labels, chunk.index))
        numbers = pd.concat(numeric_chunks)

        signal = self._select_signal(numbers)
        lat, lon = self._clean_positions(numbers)
        return SurveyLog(
            readings=pd.DataFrame({"lat": lat, "lon": lon, "dbm": self._clean_signal(signal)}),
            labels=pd.concat(label_chunks),
            label_names={name: self.header[index] for name, index in self.indices.labels.items()},
            signal_name=self.header[signal.name],
        )

    def _parse_numbers(self, column: pd.Series) -> pd.Series:
        try:
            return column.astype(float)
        except (ValueError, TypeError):
            codes, unique_texts = pd.factorize(column.astype("string").fillna(""))
        numbers = [_parse_numeric_field(text) for text in unique_texts.tolist()]
        is_invalid = np.array([number is None for number in numbers])
        self._raise_if_invalid(column, is_invalid[codes], "not a number")
        return pd.Series(np.array(numbers, float)[codes], column.index)

    def _select_signal(self, numbers: pd.DataFrame) -> pd.Series:
        """The only signal column that has values, with NaN for missing-value codes."""
        codes = [*MISSING_SIGNAL_CODES, *self.missing_codes]
        signals = {index: numbers[index].mask(numbers[index].isin(codes)) for index in self.indices.signals}
        non_empty_indices = [index for index, signal in signals.items() if signal.notna().any()]
        candidates = non_empty_indices or self.indices.signals[:1]
        return signals[get_unique_column(self.header, candidates, "signal", self.source_name)]

    def _clean_positions(self, numbers: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
        """Latitudes and longitudes, with NaN for missing-value codes and for (0, 0), which means no GPS fix."""
        positions = numbers[[self.indices.lat, self.indices.lon]]
        positions = positions.mask(positions.isin([ANDROID_UNAVAILABLE, *self.missing_codes]))
        lat = positions.iloc[:, 0]
        lon = positions.iloc[:, 1]
        self._raise_if_invalid(
            lat, lat.abs() > 90, "not degrees from -90 to 90: are latitude and longitude swapped, or in meters?"
        )
        self._raise_if_invalid(lon, lon.abs() > 180, "not degrees from -180 to 180")
        return lat.mask((lat == 0) & (lon == 0)), lon

    def _clean_signal(self, dbm: pd.Series) -> pd.Series:
        """With -inf for no coverage."""
        no_coverage_mask = (dbm == NO_COVERAGE_CODE) | (dbm == -np.inf)
        self._raise_if_invalid(
            dbm, dbm > 0, "but received dBm are negative: is it milliwatts, ASU, or a code for --missing?"
        )
        self._raise_if_invalid(
            dbm,
            (dbm < MIN_DBM) & ~no_coverage_mask,
            f"below the minimum of {MIN_DBM} dBm: if it is a missing-value code, pass it to --missing",
        )
        return dbm.mask(no_coverage_mask, -np.inf)

    def _raise_if_invalid(self, column: pd.Series, invalid_mask: pd.Series | BoolArray, reason: str) -> None:
        """Reports the first value of `column` that `invalid_mask` selects."""
        if invalid_mask.any():
            row_index = int(np.argmax(invalid_mask))
            location = f"{self.source_name}, {self.index_name} {column.index[row_index]}"
            value = str(column.iloc[row_index])[:60]
            raise ValueError(f"{location}: {self.header[column.name]} is {value!r}, {reason}")


def _parse_numeric_field(text: str) -> float | None:
    """Accepts a unit suffix. NaN for a blank field, and None for one that is not a number."""
    text = text.lower().removesuffix("dbm").strip(" \t°\xa0")
    return math.nan if text in BLANK_STRINGS else parse_number(text)


def _parse_labels(column: pd.Series) -> pd.Series:
    """Normalized labels, with None for blank ones. Equal labels reference one string, which saves memory."""
    codes, unique_values = pd.factorize(column)
    blank_labels = (*BLANK_STRINGS, str(ANDROID_UNAVAILABLE))
    labels = [None if label.lower() in blank_labels else label for label in map(normalize_label, unique_values)]
    labels.append(None)  # for the code -1, which `factorize` assigns to NaN
    return pd.Series(np.array(labels, object)[codes], column.index, dtype=object)

"""The column names and missing-value codes that survey tools use, and the matching of a header against them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

# Names are in the form that `normalize_column_name` returns.
LATITUDE_NAMES = ("lat", "latitude", "currentlatitude", "gpslat", "gpslatitude")
LONGITUDE_NAMES = ("lon", "lng", "long", "longitude", "currentlongitude", "gpslon", "gpslongitude")
SIGNAL_NAMES = (
    *("rsrp", "ssrsrp", "rssi", "rscp", "level", "signal", "signalstrength", "signallevel", "rxlevel", "rxpower"),
    "dbm",
)
# Rows that differ in any of these columns belong to different transmitters. The most specific identifiers come first.
CELL_ID_NAMES = (
    *("mac", "bssid", "gwaddr", "gateway", "gatewayid", "pci", "psc", "cellid", "cell", "cid", "ci", "eci", "nci"),
    *("node", "enb", "enodeb", "lac", "tac", "mnc", "mcc", "ssid"),
)

BLANK_STRINGS = ("", "-", "null", "none", "nan", "na", "n/a", "#n/a")
ANDROID_UNAVAILABLE = 2**31 - 1  # CellInfo.UNAVAILABLE
MISSING_SIGNAL_CODES = (0, 99, 127, 255, 32767, ANDROID_UNAVAILABLE, -999, -9999, -32768, -(2**31) + 1, -(2**31))
NO_COVERAGE_CODE = -201  # written by G-NetTrack


def normalize_column_name(name: object) -> str:
    """Removes case, punctuation and a unit suffix: "RSRP (dBm)" becomes "rsrp"."""
    alphanumeric_name = re.sub(r"[\W_]", "", str(name).casefold())
    return re.sub(r"(?<=..)(dbm|deg|degrees)$", "", alphanumeric_name)


class ColumnIndices(NamedTuple):
    """Indices into a header."""

    lat: int
    lon: int
    signals: list[int]  # every candidate; the one that has values is selected after parsing
    labels: dict[str, int]  # by normalized name

    def list_indices(self) -> list[int]:
        """Every index, once, in ascending order."""
        return sorted({self.lat, self.lon, *self.signals, *self.labels.values()})


class ColumnSpec(NamedTuple):
    """The column names that the user provided. None selects a column by its conventional names."""

    lat: str | None = None
    lon: str | None = None
    signal: str | None = None
    labels: Sequence[str] = ()  # the columns that filter or group rows

    def matches_header(self, header: Sequence[str]) -> bool:
        """Whether `header` has a latitude and a longitude column."""
        return bool(
            _match_columns(header, self.lat, LATITUDE_NAMES) and _match_columns(header, self.lon, LONGITUDE_NAMES)
        )

    def resolve_indices(self, header: Sequence[str], source_name: str) -> ColumnIndices:
        """Raises ValueError, which names `source_name`, if a required column is absent or ambiguous."""
        normalized_names = [normalize_column_name(name) for name in header]
        if "averagesignal" in normalized_names and not self.signal:
            raise ValueError(
                f"{source_name} is OpenCelliD's list of towers, not of readings: use its measurements export"
            )
        lat_index = _find_unique_column(header, self.lat, LATITUDE_NAMES, "lat", source_name)
        lon_index = _find_unique_column(header, self.lon, LONGITUDE_NAMES, "lon", source_name)
        label_indices = {name: normalized_names.index(name) for name in CELL_ID_NAMES if name in normalized_names}
        for name in self.labels:
            label_indices[normalize_column_name(name)] = _find_unique_column(header, name, (), "where", source_name)
        signal_indices = _find_columns(header, self.signal, SIGNAL_NAMES, "signal", source_name)
        return ColumnIndices(lat_index, lon_index, signal_indices, label_indices)


def _match_columns(header: Sequence[str], provided_name: str | None, default_names: Sequence[str]) -> list[int]:
    """The indices of the columns with `provided_name`, or else `default_names`. An exact match takes precedence."""
    accepted_names = default_names
    if provided_name:
        exact_matches = [index for index, name in enumerate(header) if name.strip() == provided_name]
        if exact_matches:
            return exact_matches
        accepted_names = [normalize_column_name(provided_name)]
    return [index for index, name in enumerate(header) if normalize_column_name(name) in accepted_names]


def _find_columns(
    header: Sequence[str], provided_name: str | None, default_names: Sequence[str], option: str, source_name: str
) -> list[int]:
    """Like `_match_columns`, but raises if there is no match. option: the command-line option for the column."""
    matches = _match_columns(header, provided_name, default_names)
    if not matches:
        expected = f"column {provided_name!r}" if provided_name else f"{option} column (name it with --{option})"
        available = ", ".join(repr(name) for name in header if normalize_column_name(name))
        raise ValueError(f"{source_name} has no {expected}. Its columns are {available}")
    return matches


def _find_unique_column(
    header: Sequence[str], provided_name: str | None, default_names: Sequence[str], option: str, source_name: str
) -> int:
    matches = _find_columns(header, provided_name, default_names, option, source_name)
    return get_unique_column(header, matches, option, source_name)


def get_unique_column(header: Sequence[str], candidates: Sequence[int], option: str, source_name: str) -> int:
    """The only index in `candidates`. If there are several, raises ValueError with their names."""
    if len(candidates) > 1:
        choices = ", ".join(repr(header[index]) for index in candidates)
        raise ValueError(f"{source_name} has several {option} columns: {choices}. Choose one with --{option}")
    return candidates[0]

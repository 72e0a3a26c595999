"""Row filters for survey logs. An ambiguity that would change the map raises ValueError with the choices.

Each filter adds the number of rows that it removes to `dropped_counts`, keyed by the reason that the report prints.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
import shapely

from radioformer_fast.utils.array_types import BoolArray, IntArray

from .grid import Bounds, Float64Array, Projection
from .readers.columns import CELL_ID_NAMES
from .readers.logs import SurveyLog, normalize_label

MAX_CELL_COUNT = 64
MAX_LISTED_LABELS = 12  # in an error message

# Positions are snapped to tiles, and tiles within CLUSTER_GAP_M of each other form a cluster.
TILE_SIZE_M = 200.0
CLUSTER_GAP_M = 700.0
MAX_TILE_COUNT = 100_000
LOCATION_RESOLUTION_M = 5  # positions that round to the same multiple count as one location
MIN_CLUSTER_LOCATIONS = 5  # a smaller cluster is not evidence of a second transmitter
# Such a cluster is dropped as a GPS error if it also satisfies these three limits.
MAX_OUTLIER_ROW_FRACTION = 0.02
MIN_MAIN_CLUSTER_LOCATIONS = 50
MIN_OUTLIER_DISTANCE_RATIO = 3  # its distance from the main cluster, over that cluster's diameter
SAME_SITE_MARGIN_DB = 15.0  # two clusters whose peak signals differ by this much may receive the same transmitter
PEAK_QUANTILE = 0.95


class _Clusters(NamedTuple):
    cluster_indices: IntArray  # (rows,)
    main_index: int  # of the cluster with the most rows
    distances: Float64Array  # (clusters,) meters from the main cluster


def wrap_in_list[T](value: T | Sequence[T]) -> list[T]:
    """The elements of a list, tuple or set, or else `[value]`."""
    return list(value) if isinstance(value, list | tuple | set) else [cast(T, value)]


def filter_rows(
    log: SurveyLog, where: Mapping[str, object], bounds: Bounds | None, dropped_counts: Counter[str]
) -> SurveyLog:
    """The rows that match `where`, have a position and a signal value, and lie within `bounds`."""
    if len(log) == 0:
        raise ValueError("no readings: there is a header, but no row under it")
    for column_name, values in where.items():
        labels = log.get_labels(column_name)
        match_mask = labels.isin(_match_labels(labels, wrap_in_list(values), column_name))
        log = _drop_rows(log, ~match_mask, "not chosen", dropped_counts)
    log = _drop_rows(log, log.readings.lat.isna() | log.readings.lon.isna(), "with no position", dropped_counts)
    log = _drop_rows(log, log.readings.dbm.isna(), "with no value", dropped_counts)
    if bounds is not None:
        inside_mask = bounds.contains_points(log.readings.lat.to_numpy(), log.readings.lon.to_numpy())
        log = _drop_rows(log, ~inside_mask, "outside the bounds", dropped_counts)
    return log


def split_by_label(log: SurveyLog, column_name: str, dropped_counts: Counter[str]) -> dict[str, SurveyLog]:
    """The rows of each label in a column, sorted by label. Rows without a label are dropped."""
    log = _drop_rows(log, log.get_labels(column_name).isna(), f"with no {column_name}", dropped_counts)
    labels = log.get_labels(column_name)
    if labels.nunique() > MAX_CELL_COUNT:
        raise ValueError(
            f"at most {MAX_CELL_COUNT} cells can be mapped at once, and {column_name} is "
            f"{_format_label_counts(labels)}: add --where"
        )
    return {str(label): log.select_rows(labels == label) for label in sorted(labels.unique())}


def validate_single_cell(log: SurveyLog, description: str) -> None:
    """Raises ValueError if the rows with a signal have several cell identifiers. description: names the rows."""
    labels = log.labels[np.isfinite(log.readings.dbm)]
    id_columns = [name for name in CELL_ID_NAMES if name in labels and labels[name].notna().any()]
    if len(id_columns) > 1 and "ssid" in id_columns:
        id_columns.remove("ssid")  # an access point may change its SSID
    for column_name in id_columns:
        if labels[column_name].nunique() > 1:
            name = log.label_names[column_name]
            raise ValueError(
                f"{description} are from several cells. {name} is {_format_label_counts(labels[column_name])}. "
                f"Choose one with --where {name}=VALUE, or map each with --by {name}"
            )


def filter_position_outliers(log: SurveyLog, description: str, dropped_counts: Counter[str]) -> SurveyLog:
    """Drops small, distant clusters of positions. Raises ValueError if a distant cluster implies a second site."""
    lat, lon, dbm = log.readings.to_numpy().T
    positions = Projection.from_points(lat, lon).project_azimuthal(lat, lon)
    clusters = _cluster_positions(positions)
    if clusters is None:
        return log  # `Grid.from_points` reports that the area is too large
    cluster_indices, main_index, distances = clusters
    main_mask = cluster_indices == main_index
    min_corner, max_corner = np.quantile(positions[main_mask], [0.02, 0.98], axis=0)
    main_diameter = float(np.hypot(*(max_corner - min_corner)))
    location_counts = _count_locations(positions, cluster_indices)
    is_distant = distances > main_diameter
    is_distant[main_index] = False
    is_small = location_counts < MIN_CLUSTER_LOCATIONS

    for cluster_index in np.flatnonzero(is_distant & ~is_small):
        cluster_mask = cluster_indices == cluster_index
        if abs(_compute_peak_dbm(dbm[main_mask]) - _compute_peak_dbm(dbm[cluster_mask])) < SAME_SITE_MARGIN_DB:
            distance = np.hypot(*(np.median(positions[main_mask], 0) - np.median(positions[cluster_mask], 0)))
            choices = " or ".join(_format_bounds_option(lat[mask], lon[mask]) for mask in (main_mask, cluster_mask))
            raise ValueError(
                f"{description} are from two sites, {distance / 1000:.1f} km apart. Choose one with {choices}"
            )

    is_outlier = (
        is_distant
        & is_small
        & (np.bincount(cluster_indices) < MAX_OUTLIER_ROW_FRACTION * len(log))
        & (location_counts[main_index] > MIN_MAIN_CLUSTER_LOCATIONS)
        & (distances > MIN_OUTLIER_DISTANCE_RATIO * main_diameter)
    )
    return _drop_rows(log, is_outlier[cluster_indices], "far from all the others", dropped_counts)


def _cluster_positions(positions: Float64Array) -> _Clusters | None:
    """Single-linkage clusters of (n, 2) positions in meters. None if they occupy over MAX_TILE_COUNT tiles."""
    tile_x, tile_y = np.round(positions / TILE_SIZE_M).T
    tiles, tile_indices = np.unique(tile_x + 1j * tile_y, return_inverse=True)  # faster than `axis=0`
    if len(tiles) > MAX_TILE_COUNT:
        return None
    centers = shapely.points(tiles.real * TILE_SIZE_M, tiles.imag * TILE_SIZE_M)
    regions = shapely.get_parts(shapely.union_all(shapely.buffer(centers, CLUSTER_GAP_M / 2, cap_style="square")))
    _, region_indices = shapely.STRtree(regions).query(centers, "within")
    cluster_indices = region_indices[tile_indices]
    main_index = int(np.bincount(cluster_indices).argmax())
    return _Clusters(cluster_indices, main_index, shapely.distance(regions, regions[main_index]) + CLUSTER_GAP_M)


def _count_locations(positions: Float64Array, cluster_indices: IntArray) -> IntArray:
    """(clusters,) counts of distinct positions at LOCATION_RESOLUTION_M."""
    locations = pd.DataFrame(np.round(positions / LOCATION_RESOLUTION_M)).assign(cluster=cluster_indices)
    return np.bincount(locations.drop_duplicates().cluster)


def _compute_peak_dbm(dbm: Float64Array) -> float:
    return float(np.quantile(dbm, PEAK_QUANTILE, method="higher"))


def _match_labels(labels: pd.Series, values: list[object], column_name: str) -> set[str]:
    """The labels that equal one of `values`. Case is ignored for a value that has no exact match."""
    unique_labels = labels.dropna().unique()
    matched_labels = set()
    for value in map(normalize_label, values):
        exact_matches = [label for label in unique_labels if label == value]
        matches = exact_matches or [label for label in unique_labels if label.casefold() == value.casefold()]
        if not matches:
            choices = _format_label_counts(labels) or "none"
            raise ValueError(f"no row has {column_name}={value!r}. The choices are {choices}")
        matched_labels.update(matches)
    return matched_labels


def _drop_rows(
    log: SurveyLog, drop_mask: pd.Series | BoolArray, reason: str, dropped_counts: Counter[str]
) -> SurveyLog:
    drop_count = int(drop_mask.sum())
    if drop_count == 0:
        return log
    dropped_counts[reason] += drop_count
    if drop_count == len(log):
        raise ValueError(f"no reading is left. Rows dropped: {format_dropped_counts(dropped_counts)}")
    return log.select_rows(~drop_mask)


def format_dropped_counts(dropped_counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped_counts.items())


def _format_label_counts(labels: pd.Series) -> str:
    counts = labels.value_counts()
    items = [f"{label!r} ({count:,} rows)" for label, count in counts.head(MAX_LISTED_LABELS).items()]
    if len(counts) > MAX_LISTED_LABELS:
        items.append(f"and {len(counts) - MAX_LISTED_LABELS:,} more")
    return ", ".join(items)


def _format_bounds_option(lat: Float64Array, lon: Float64Array) -> str:
    return f"--bounds {Bounds.from_points(lat, lon)} ({len(lat):,} rows)"

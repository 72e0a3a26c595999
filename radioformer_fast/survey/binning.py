"""Spatial binning of readings, and the estimation of each receiver's signal offset."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy

from radioformer_fast.kernels.reference.selection import compute_distances
from radioformer_fast.utils.array_types import IntArray

from .grid import Float64Array

MAX_BIN_COUNT = 3000
MIN_BIN_GROWTH = 1.1  # the factor by which each iteration at least increases the bin size
BIN_AGGREGATIONS = {"row": "median", "col": "median", "dbm": "median", "group": "first"}

MAX_RECEIVER_COUNT = 200
MAX_OFFSET_BIN_COUNT = 2000
# The Gaussian model under which receiver offsets are estimated.
OFFSET_PRIOR_STD_DB = 10.0
FADING_STD_DB = 7.0
CORRELATED_VARIANCE_RATIO = 2  # relative to FADING_STD_DB²
NUGGET_VARIANCE_RATIO = 0.3
CORRELATION_LENGTH_FRACTION = 0.1  # of the largest distance between bins


class BinnedReadings(NamedTuple):
    coordinates: Float64Array  # (K, 2) row, col
    signal_dbm: Float64Array  # (K,)
    bin_size: float  # the side of a square bin, in pixels


def bin_readings(coordinates: Float64Array, signal_dbm: Float64Array) -> BinnedReadings:
    """Reduces readings at (n, 2) pixel coordinates to the medians of at most MAX_BIN_COUNT bins."""
    bins, bin_size = _aggregate_bins(coordinates, signal_dbm, 0, MAX_BIN_COUNT)
    return BinnedReadings(bins[["row", "col"]].to_numpy(copy=True), bins.dbm.to_numpy(copy=True), bin_size)


def estimate_receiver_offsets(
    coordinates: Float64Array, signal_dbm: Float64Array, receivers: pd.Series
) -> dict[str, float]:
    """Each receiver's offset in dB from the receiver with the most readings, which comes first.

    The offsets are fitted by generalized least squares, with one spatially correlated field for all receivers.
    """
    names = receivers.value_counts().sort_index().sort_values(ascending=False, kind="stable").index
    if len(names) > MAX_RECEIVER_COUNT:
        raise ValueError(
            f"the receiver column has {len(names):,} distinct values, and the limit is {MAX_RECEIVER_COUNT}: "
            "is it the right column?"
        )
    bins, _ = _aggregate_bins(coordinates, signal_dbm, names.get_indexer(receivers), MAX_OFFSET_BIN_COUNT)
    covariance = _compute_field_covariance(bins[["row", "col"]].to_numpy())
    design_matrix = (bins.group.to_numpy()[:, None] == np.arange(len(names))).astype(float)
    design_matrix[:, 0] = 1  # the intercept replaces the reference receiver's offset, and has a flat prior
    prior_precision = np.diag([0, *[OFFSET_PRIOR_STD_DB**-2] * (len(names) - 1)])
    weighted_design = np.linalg.solve(covariance, design_matrix).T
    coefficients = np.linalg.solve(
        weighted_design @ design_matrix + prior_precision, weighted_design @ bins.dbm.to_numpy()
    )
    return dict(zip(names, [0.0, *coefficients[1:].tolist()], strict=True))


def _compute_field_covariance(coordinates: Float64Array) -> Float64Array:
    """(K, K) in dB²: an exponential kernel plus a nugget."""
    distances = compute_distances(coordinates, coordinates)
    correlation = np.exp(-distances / (CORRELATION_LENGTH_FRACTION * distances.max() + 1))
    nugget = NUGGET_VARIANCE_RATIO * np.eye(len(coordinates))
    return FADING_STD_DB**2 * (CORRELATED_VARIANCE_RATIO * correlation + nugget)


def _aggregate_bins(
    coordinates: Float64Array, signal_dbm: Float64Array, groups: IntArray | int, max_bin_count: int
) -> tuple[pd.DataFrame, float]:
    """Takes the median in each pixel, then if necessary the median of those in larger bins. Groups stay separate.

    Returns at most `max_bin_count` rows with the columns of BIN_AGGREGATIONS, and the bin size in pixels.
    """
    readings = pd.DataFrame({"row": coordinates[:, 0], "col": coordinates[:, 1], "dbm": signal_dbm, "group": groups})
    bin_size = 1.0
    pixels = _group_by_bin(readings, bin_size).agg(BIN_AGGREGATIONS).reset_index(drop=True)
    bins = _group_by_bin(pixels, bin_size)
    while bins.ngroups > max_bin_count:
        bin_size *= max((bins.ngroups / max_bin_count) ** 0.5, MIN_BIN_GROWTH)
        bins = _group_by_bin(pixels, bin_size)
    return (pixels if bin_size == 1 else bins.agg(BIN_AGGREGATIONS)), bin_size


def _group_by_bin(readings: pd.DataFrame, bin_size: float) -> DataFrameGroupBy:
    bin_indices = [(readings[axis].to_numpy() + 0.5) // bin_size for axis in ("row", "col")]
    return readings.groupby([readings.group.to_numpy(), *bin_indices])

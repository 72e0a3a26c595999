"""Spatial block cross-validation on a survey's readings, with ordinary kriging as the baseline."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch

from radioformer_fast.kernels.reference.selection import partition_points
from radioformer_fast.physics.interpolation import KRIGING_PARAMETER_GRID, interpolate_kriging
from radioformer_fast.utils.array_types import FloatArray
from radioformer_fast.utils.progress import track_progress

from .binning import BinnedReadings
from .grid import Float64Array

FOLD_COUNT = 5
BLOCK_COUNT = 20
MAX_VALIDATION_BIN_COUNT = 1000
Z_SCORE_90 = 1.645  # the half-width of a normal distribution's 90% interval, in standard deviations

# From training coordinates (K, 2), training dBm (K,) and query coordinates (n, 2) to dBm (n,) and std in dB (n,).
type PredictFunction = Callable[[Float64Array, Float64Array, Float64Array], tuple[FloatArray, FloatArray]]


class CrossValidationResult(NamedTuple):
    """Scores on readings whose whole spatial block was held out."""

    rmse: float  # dB
    kriging_rmse: float  # dB, with the range and nugget that score best on these same folds
    interval_coverage: float  # the fraction of readings within the predicted 90% interval


class LazyCrossValidation:
    """Runs a cross-validation on first use, and caches the result.

    Pickling runs it and stores only the result, so unpickling needs neither the model's weights nor its device.
    """

    def __init__(self, run_validation: Callable[[], CrossValidationResult | None]) -> None:
        self._run_validation: Callable[[], CrossValidationResult | None] | None = run_validation
        self._result: CrossValidationResult | None = None

    def get_result(self) -> CrossValidationResult | None:
        run_validation = self._run_validation  # another thread may clear the attribute
        if run_validation is not None:
            self._result = run_validation()
            self._run_validation = None  # releases the engine and the prepared buildings
        return self._result

    def __getstate__(self) -> dict[str, CrossValidationResult | None]:
        return {"_run_validation": None, "_result": self.get_result()}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """The result is immutable, so copies share it instead of running the validation."""
        return self


def cross_validate(bins: BinnedReadings, floor_dbm: float, predict: PredictFunction) -> CrossValidationResult | None:
    """Scores `predict` and kriging, with predictions clamped to `floor_dbm`. None with fewer bins than folds."""
    stride = math.ceil(len(bins.signal_dbm) / MAX_VALIDATION_BIN_COUNT)
    coordinates = bins.coordinates[::stride]
    signal_dbm = bins.signal_dbm[::stride]
    bin_count = len(signal_dbm)
    if bin_count < FOLD_COUNT:
        return None
    blocks = partition_points(coordinates, min(BLOCK_COUNT, bin_count))
    extent = float(np.ptp(coordinates, axis=0).max())

    predicted_dbm = np.empty(bin_count)
    predicted_std = np.empty(bin_count)
    kriging_dbm = np.empty((len(KRIGING_PARAMETER_GRID), bin_count))
    for fold_index in track_progress(range(FOLD_COUNT), "Cross-validating"):
        test_mask = np.isin(np.arange(bin_count), np.concatenate(blocks[fold_index::FOLD_COUNT]))
        fold = (coordinates[~test_mask], signal_dbm[~test_mask], coordinates[test_mask])
        predicted_dbm[test_mask], predicted_std[test_mask] = predict(*fold)
        kriging_dbm[:, test_mask] = _predict_with_kriging(*fold, extent)

    errors = np.maximum(predicted_dbm, floor_dbm) - signal_dbm
    kriging_errors = np.maximum(kriging_dbm, floor_dbm) - signal_dbm
    return CrossValidationResult(
        rmse=float(np.sqrt(np.mean(errors**2))),
        kriging_rmse=float(np.sqrt(np.mean(kriging_errors**2, 1)).min()),
        interval_coverage=float(np.mean(np.abs(errors) <= Z_SCORE_90 * predicted_std)),
    )


def _predict_with_kriging(
    coordinates: Float64Array, signal_dbm: Float64Array, query_coordinates: Float64Array, extent: float
) -> Float64Array:
    """(settings, n) dBm, for each setting of KRIGING_PARAMETER_GRID. extent: in pixels, which scales the ranges."""
    points, values, queries = map(torch.from_numpy, (coordinates, signal_dbm, query_coordinates))
    predictions = [
        interpolate_kriging(points, values, queries, relative_range * extent, nugget)
        for relative_range, nugget in KRIGING_PARAMETER_GRID
    ]
    return torch.stack(predictions).numpy()

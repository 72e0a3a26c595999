"""`estimate_survey` against kriging on the real cells of the Duke CBRS survey.

A cell's readings within 600 m of their median position are reduced to the medians of 5 m bins. The estimator gets K
random bins, or a route: the bins on one side of a line through their median. It is scored on the other bins.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from radioformer_fast import estimate_survey
from radioformer_fast.inference import guided_engine
from radioformer_fast.physics.hyperpriors import build_survey_hyperpriors
from radioformer_fast.physics.interpolation import interpolate_kriging
from radioformer_fast.survey.grid import Bounds, Projection
from radioformer_fast.utils.atomic_io import write_csv

type SplitMode = int | Literal["route"]  # an int is the number of random bins

MAX_DISTANCE_METERS = 600
BIN_SIZE_METERS = 5
# Tuned on these cells.
KRIGING_LENGTH_SCALE_METERS = 150.0
KRIGING_NUGGET = 0.15
RANDOM_SPLIT_COUNT = 10
ROUTE_SPLIT_COUNT = 8
Z_SCORE_90 = 1.645  # the half-width of a normal distribution's 90% interval, in standard deviations
SPLIT_MODES: tuple[SplitMode, ...] = (9, 25, 100, "route")
CROSS_VALIDATED_SPLIT_MODES = (9, 100, "route")
# Arguments of `build_survey_hyperpriors`, on both sides of its defaults.
HYPERPRIOR_VARIANTS: tuple[Mapping[str, float], ...] = (
    {"slope": 1.3, "relative_distance_scale": 1.5},
    {"shadow": 0.2, "slope": 0.7},
    {"shadow": 0.7, "noise": 5},
)


class Scores(NamedTuple):
    mse: float  # dB²
    kriging_mse: float
    interval_coverage: float  # the fraction of bins inside the estimate's 90% interval

    @property
    def rmse_ratio(self) -> float:
        return math.sqrt(self.mse / self.kriging_mse)


def score_field_survey(data_directory: Path, output_path: Path) -> None:
    """Prints the rows and writes them as CSV. `data_directory` holds readings.csv and buildings.geojson."""
    log = pd.read_csv(data_directory / "readings.csv", skiprows=1)
    cells = {str(cell_id): bin_readings(readings) for cell_id, readings in log.groupby("PCI")}
    rows = []
    for split_mode in SPLIT_MODES:
        for label, cell_scores in _score_settings(
            list(cells.values()), split_mode, data_directory / "buildings.geojson"
        ):
            row = {"readings": split_mode, "settings": label, **_summarize_cells(list(cells), cell_scores)}
            print(row, flush=True)
            rows.append(row)
    write_csv(output_path, rows)


def bin_readings(readings: pd.DataFrame) -> pd.DataFrame:
    """Returns the median `latitude`, `longitude`, `rsrp`, and `x` and `y` in meters, of each occupied bin."""
    latitudes = readings.latitude.to_numpy()
    longitudes = readings.longitude.to_numpy()
    x, y = Projection.from_points(latitudes, longitudes).project_azimuthal(latitudes, longitudes).T
    nearby = readings.assign(x=x, y=y)[np.hypot(x, y) < MAX_DISTANCE_METERS]
    groups = nearby.groupby([nearby.x // BIN_SIZE_METERS, nearby.y // BIN_SIZE_METERS])
    return groups[["latitude", "longitude", "rsrp", "x", "y"]].median().reset_index(drop=True)


def score_split(bins: pd.DataFrame, training_mask: NDArray[np.bool_], footprints_path: Path | None) -> Scores:
    """Fits both methods on the bins of `training_mask`, and scores them on the others."""
    training_bins = bins[training_mask]
    test_bins = bins[~training_mask]
    bounds = Bounds.from_points(bins.latitude.to_numpy(), bins.longitude.to_numpy())
    survey_map = estimate_survey(training_bins, footprints_path, bounds=bounds)
    residuals = survey_map.at(lat=test_bins.latitude, lon=test_bins.longitude) - test_bins.rsrp
    std = survey_map.std_at(lat=test_bins.latitude, lon=test_bins.longitude)
    kriging_prediction = interpolate_kriging(
        torch.tensor(training_bins[["x", "y"]].to_numpy()),
        torch.tensor(training_bins.rsrp.to_numpy()),
        torch.tensor(test_bins[["x", "y"]].to_numpy()),
        KRIGING_LENGTH_SCALE_METERS,
        KRIGING_NUGGET,
    )
    kriging_residuals = kriging_prediction.numpy() - test_bins.rsrp
    return Scores(
        mse=float(np.mean(residuals**2)),
        kriging_mse=float(np.mean(kriging_residuals**2)),
        interval_coverage=float(np.mean(residuals.abs() <= Z_SCORE_90 * std)),
    )


def override_hyperpriors(arguments: Mapping[str, float]) -> contextlib.AbstractContextManager[object]:
    """Within the block, surveys use `build_survey_hyperpriors(**arguments)`. The public API has no such option."""
    build_variant = functools.partial(build_survey_hyperpriors, **arguments)
    return mock.patch.object(guided_engine, "build_survey_hyperpriors", build_variant)


def _score_settings(
    cells: Sequence[pd.DataFrame], split_mode: SplitMode, footprints_path: Path
) -> Iterator[tuple[str, list[Scores]]]:
    """Yields the label of each setting, and its scores for each cell."""
    default_scores = _score_cells(cells, split_mode, footprints_path)
    yield "shipped", default_scores
    if split_mode in CROSS_VALIDATED_SPLIT_MODES:
        variant_scores = [default_scores]
        for arguments in HYPERPRIOR_VARIANTS:
            with override_hyperpriors(arguments):
                variant_scores.append(_score_cells(cells, split_mode, footprints_path))
        yield "chosen on the other cells", _select_by_other_cells(variant_scores)
    yield "shipped, no footprints", _score_cells(cells, split_mode, None)


def _score_cells(cells: Sequence[pd.DataFrame], split_mode: SplitMode, footprints_path: Path | None) -> list[Scores]:
    return [
        _average_scores(
            [score_split(bins, mask, footprints_path) for mask in _generate_training_masks(bins, split_mode)]
        )
        for bins in cells
    ]


def _generate_training_masks(bins: pd.DataFrame, split_mode: SplitMode) -> Iterator[NDArray[np.bool_]]:
    if split_mode == "route":
        for angle in np.arange(ROUTE_SPLIT_COUNT) * 2 * np.pi / ROUTE_SPLIT_COUNT:
            projection = bins.x * np.cos(angle) + bins.y * np.sin(angle)
            yield (projection < projection.median()).to_numpy()
    else:
        for split_index in range(RANDOM_SPLIT_COUNT):
            rng = np.random.default_rng([split_mode, split_index])
            yield bins.index.isin(rng.choice(len(bins), split_mode, replace=False))


def _select_by_other_cells(variant_scores: Sequence[Sequence[Scores]]) -> list[Scores]:
    """Leave-one-out selection: each cell gets the scores of the variant with the lowest MSE on the other cells."""
    mse = np.array([[scores.mse for scores in cell_scores] for cell_scores in variant_scores])
    other_cells_mse = mse.sum(1, keepdims=True) - mse
    best_variants = other_cells_mse.argmin(0).tolist()
    return [variant_scores[variant_index][cell_index] for cell_index, variant_index in enumerate(best_variants)]


def _average_scores(scores: Sequence[Scores]) -> Scores:
    return Scores(*np.mean(scores, 0).tolist())


def _summarize_cells(cell_ids: Sequence[str], cell_scores: Sequence[Scores]) -> dict[str, float]:
    mean = _average_scores(cell_scores)
    metrics = {
        "rmse": math.sqrt(mean.mse),
        "kriging": math.sqrt(mean.kriging_mse),
        "ratio": mean.rmse_ratio,
        "covered": mean.interval_coverage,
        **{f"ratio_{cell_id}": scores.rmse_ratio for cell_id, scores in zip(cell_ids, cell_scores, strict=True)},
    }
    return {name: round(value, 3) for name, value in metrics.items()}

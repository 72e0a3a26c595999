"""The `guided` model's uncertainty, localization and suggestions on real maps, and its error under other physics."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from radioformer_fast.data.units import GRAY_FLOOR, GRAY_SPAN
from radioformer_fast.inference.estimator import Estimator, Site
from radioformer_fast.kernels import gather_points
from radioformer_fast.models.radioformer import MAP_SIZE
from radioformer_fast.models.serialization import load_model
from radioformer_fast.physics.interpolation import KRIGING_PARAMETER_GRID, interpolate_kriging
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader
from radioformer_fast.training.data.synthetic_scenarios import generate_scenario
from radioformer_fast.training.evaluation.batches import EvaluationBatch, generate_city_batches
from radioformer_fast.utils.atomic_io import write_csv
from radioformer_fast.utils.image_ops import dilate_mask

from .folds import build_fold_estimators, fit_fold_wall_classifiers

SAMPLE_COUNT = 6  # sets of points per city
POINT_COUNT = 9
INITIAL_POINT_COUNT = 5  # random points, before the suggested ones
POINT_SEED = 1000
SCENARIO_SEED = 1 << 20
Z_SCORE_90 = 1.645  # the half-width of a normal distribution's 90% interval, in standard deviations
GRAY_ZERO_DBM = GRAY_FLOOR + 23  # at RadioMapSeer's transmit power
POWER_SHIFT_DB = 40
SCENARIO_POINT_COUNTS = (1, 3, 9, 100, 1000)
QUERY_PIXEL_STRIDE = 29
# By label: the scenario name, and the transmitter's distance inside the map's edge in pixels.
SCENARIOS = {
    "other law, near an edge": ("other law", range(24)),
    "other law, off the map": ("other law", range(-48, 0)),
    **{name: (name, range(MAP_SIZE)) for name in ("wrong buildings", "two transmitters", "through walls")},
}


class CityMetrics(NamedTuple):
    """Scalars that are averaged over a city's maps, except `transmitter_errors`."""

    random_mse: Tensor
    suggested_mse: Tensor
    interval_coverage: Tensor
    high_std_mse: Tensor  # over the free pixels whose predicted std is above the map's median
    low_std_mse: Tensor
    transmitter_errors: Tensor  # (SAMPLE_COUNT,) in pixels
    dbm_mse: Tensor
    max_shift_error_db: Tensor


def measure_robustness(data_directory: Path, output_path: Path) -> None:
    """Prints the metrics and writes them to `output_path` as CSV. `data_directory` has RadioMapSeer's layout."""
    reader = RadioMapSeerReader(data_directory)
    metrics = _measure_real_maps(reader)
    for label, (scenario_name, edge_distances) in SCENARIOS.items():
        for point_count in SCENARIO_POINT_COUNTS:
            ratio = _compare_with_kriging(reader, scenario_name, edge_distances, point_count)
            metrics[f"{label}, {point_count} readings: RMSE against kriging's"] = ratio
    rows = [{"figure": name, "value": round(value, 4)} for name, value in metrics.items()]
    for row in rows:
        print(f"{row['figure']}: {row['value']}")
    write_csv(output_path, rows)


def _measure_real_maps(reader: RadioMapSeerReader) -> dict[str, float]:
    model = load_model("guided")
    fold_estimators = build_fold_estimators(model, fit_fold_wall_classifiers(model, reader))
    dbm_estimator = Estimator("guided", unit="dBm")
    city_metrics = []
    for estimator, cities in zip(fold_estimators, reader.folds, strict=True):
        for batch, targets in generate_city_batches(reader, cities, POINT_COUNT, SAMPLE_COUNT, POINT_SEED):
            city_transmitters = reader.read_transmitters(batch.map_ids[0].city)
            transmitters = torch.tensor([city_transmitters[map_id.transmitter] for map_id in batch.map_ids])
            city_metrics.append(_measure_city(estimator, dbm_estimator, batch, targets, transmitters))

    stacked = CityMetrics(*map(torch.stack, zip(*city_metrics, strict=True)))
    return {
        "dB from 9 readings in dBm with unknown power, on open ground": math.sqrt(stacked.dbm_mse.mean()),
        "largest change in dB beyond a shift of 40": float(stacked.max_shift_error_db.max()),
        "median error of the transmitter in m": float(stacked.transmitter_errors.median()),
        "share of free pixels within the 90% interval": float(stacked.interval_coverage.mean()),
        "RMSE of the less sure half against the surer": math.sqrt(
            stacked.high_std_mse.mean() / stacked.low_std_mse.mean()
        ),
        "RMSE from 9 random readings": math.sqrt(stacked.random_mse.mean()),
        "RMSE from 5 random and 4 suggested": math.sqrt(stacked.suggested_mse.mean()),
    }


def _measure_city(
    estimator: Estimator, dbm_estimator: Estimator, batch: EvaluationBatch, targets: Tensor, transmitters: Tensor
) -> CityMetrics:
    site = estimator.prepare(batch.buildings)
    result = site(batch.points, batch.values)
    residuals = torch.as_tensor(result.values) - targets
    free_residuals = residuals[:, ~batch.buildings]
    std = torch.as_tensor(result.std)[:, ~batch.buildings]
    high_std_mask = std > std.median(1, keepdim=True).values
    dbm_mse, max_shift_error_db = _measure_unknown_power(dbm_estimator, batch, targets)
    return CityMetrics(
        random_mse=residuals.square().mean(),
        suggested_mse=_measure_suggestions(site, batch, targets),
        interval_coverage=(free_residuals.abs() <= Z_SCORE_90 * std).float().mean(),
        high_std_mse=free_residuals[high_std_mask].square().mean(),
        low_std_mse=free_residuals[~high_std_mask].square().mean(),
        transmitter_errors=(torch.as_tensor(result.transmitter) - transmitters).norm(dim=1),
        dbm_mse=dbm_mse,
        max_shift_error_db=max_shift_error_db,
    )


def _measure_suggestions(site: Site, batch: EvaluationBatch, targets: Tensor) -> Tensor:
    """Returns the MSE when the points after the first INITIAL_POINT_COUNT are those that the model suggests."""
    initial_points = batch.points[:, :INITIAL_POINT_COUNT]
    initial_result = site(initial_points, batch.values[:, :INITIAL_POINT_COUNT])
    suggested_points = torch.as_tensor(initial_result.suggest(POINT_COUNT - INITIAL_POINT_COUNT))
    points = torch.cat([initial_points, suggested_points], 1)
    predictions = torch.as_tensor(site(points, gather_points(targets, points)).values)
    return (predictions - targets).square().mean()


def _measure_unknown_power(estimator: Estimator, batch: EvaluationBatch, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the MSE in dB² on free pixels, and the largest deviation in dB from equivariance to a power shift."""
    free_mask = ~dilate_mask(batch.buildings)
    values_dbm = batch.values.double() * GRAY_SPAN + GRAY_ZERO_DBM
    predictions_dbm = torch.as_tensor(estimator(batch.buildings, batch.points, values_dbm).values)[:, free_mask]
    mse = (predictions_dbm - GRAY_ZERO_DBM - targets[:, free_mask] * GRAY_SPAN).square().mean()
    shift_errors = []
    for shift_db in (-POWER_SHIFT_DB, POWER_SHIFT_DB):
        shifted_dbm = torch.as_tensor(estimator(batch.buildings, batch.points[0], values_dbm[0] + shift_db).values)
        shift_errors.append((shifted_dbm[free_mask] - shift_db - predictions_dbm[0]).abs().max())
    return mse, torch.stack(shift_errors).max()


def _compare_with_kriging(
    reader: RadioMapSeerReader, scenario_name: str, edge_distances: range, point_count: int
) -> float:
    """Returns the model's RMSE on free pixels, divided by that of kriging with its best parameters for these maps."""
    estimator = Estimator("guided", wall_offset=False)
    model_error = 0.0
    kriging_errors = torch.zeros(len(KRIGING_PARAMETER_GRID))
    for index, city in enumerate(_select_scenario_cities(reader.scoring_cities, point_count)):
        rng = np.random.default_rng([SCENARIO_SEED, index, point_count])
        scenario = generate_scenario(reader.read_buildings(city), scenario_name, rng, edge_distances)
        gray = (scenario.signal_db / GRAY_SPAN).clamp(0, 1).double()
        free_pixels = scenario.free_mask.nonzero()
        points = free_pixels[rng.choice(len(free_pixels), point_count, replace=False).tolist()]
        values = gray[tuple(points.T)]
        query_pixels = free_pixels[::QUERY_PIXEL_STRIDE]
        expected = gray[tuple(query_pixels.T)]

        prediction = torch.as_tensor(estimator(scenario.buildings, points, values).values)
        model_error += float((prediction[tuple(query_pixels.T)] - expected).square().mean())
        kriging_predictions = [
            interpolate_kriging(points.double(), values, query_pixels.double(), length_scale * MAP_SIZE, nugget)
            for length_scale, nugget in KRIGING_PARAMETER_GRID
        ]
        kriging_errors += (torch.stack(kriging_predictions).clamp(0, 1) - expected).square().mean(1)
    return math.sqrt(model_error / kriging_errors.min())


def _select_scenario_cities(cities: list[int], point_count: int) -> list[int]:
    """Uses each city twice at the default point count, and a subset at the others."""
    if point_count == POINT_COUNT:
        return cities * 2
    return cities[::2] if point_count < POINT_COUNT else cities[::3]

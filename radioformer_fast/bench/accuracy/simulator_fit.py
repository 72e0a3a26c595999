"""The simulator's RMSE on real maps, with the default path-loss parameters and with parameters refitted per fold."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from radioformer_fast.data.units import GRAY_SPAN
from radioformer_fast.inference.simulation import ENSEMBLE_SIZE
from radioformer_fast.kernels.ops.propagation import compute_path_loss, to_occupancy_image
from radioformer_fast.models.wall_classifiers import OrientedWallClassifier
from radioformer_fast.physics.path_loss import PathLossParams, build_ensemble_params
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader
from radioformer_fast.training.wall_fitting import fit_wall_classifier
from radioformer_fast.utils.image_ops import dilate_mask

MAX_EVALUATION_COUNT = 130  # of the objective, per fold


class FittedParams(NamedTuple):
    """The fields of `PathLossParams` that are refitted."""

    nlos_db_per_decade: float
    min_turn_loss_db: float
    max_turn_loss_db: float
    turn_angle: float

    def to_path_loss_params(self) -> PathLossParams:
        return PathLossParams(**self._asdict())


INITIAL_PARAMS = FittedParams(30.0, 1.5, 11.0, 1.4)  # deliberately far from the defaults


class CitySample(NamedTuple):
    """The simulator's inputs and the ground truth for a city's first map."""

    occupancy: Tensor
    sources: Tensor  # (ENSEMBLE_SIZE, 3) row, column and index of the occupancy image
    target: Tensor  # (MAP_SIZE, MAP_SIZE) gray
    free_mask: Tensor


def score_simulator(data_directory: Path) -> None:
    """Prints the refitted parameters and the RMSE in gray on free pixels, for a RadioMapSeer directory."""
    reader = RadioMapSeerReader(data_directory)
    first_cities, second_cities = reader.folds
    first_fold = _load_samples(reader, first_cities, wall_fitting_cities=second_cities)
    second_fold = _load_samples(reader, second_cities, wall_fitting_cities=first_cities)
    first_fit = _fit_params(first_fold)
    second_fit = _fit_params(second_fold)
    print(f"Refitted on each fold: {tuple(first_fit)} and {tuple(second_fit)}")

    params_by_label = {
        "shipped": (PathLossParams(), PathLossParams()),
        "other fold's": (second_fit.to_path_loss_params(), first_fit.to_path_loss_params()),
    }
    for label, (first_fold_params, second_fold_params) in params_by_label.items():
        first_residuals = _compute_residuals(first_fold, first_fold_params)
        second_residuals = _compute_residuals(second_fold, second_fold_params)
        print(
            f"The {label} law: {_compute_rmse(first_residuals + second_residuals):.4f}; "
            f"by fold {_compute_rmse(first_residuals):.4f}, {_compute_rmse(second_residuals):.4f}"
        )


def _load_samples(
    reader: RadioMapSeerReader, cities: Sequence[int], wall_fitting_cities: list[int]
) -> list[CitySample]:
    wall_classifier = fit_wall_classifier(reader, wall_fitting_cities, OrientedWallClassifier).requires_grad_(False)
    samples = []
    for city in cities:
        buildings = reader.read_buildings(city)
        row, column = reader.read_transmitters(city)[0]
        sample = CitySample(
            occupancy=to_occupancy_image(wall_classifier(buildings[None])[0]),
            sources=torch.tensor([[row, column, 0]] * ENSEMBLE_SIZE),
            target=reader.read_gray_maps(city, 1)[0],
            free_mask=~dilate_mask(buildings),
        )
        samples.append(sample)
    return samples


def _compute_residuals(samples: Sequence[CitySample], params: PathLossParams) -> list[Tensor]:
    """Returns each city's residuals in gray at its free pixels."""
    ensemble_params = build_ensemble_params(params, ENSEMBLE_SIZE)
    residuals = []
    for sample in samples:
        path_loss_db = compute_path_loss(sample.occupancy, sample.sources, ensemble_params)
        gray = 1 - path_loss_db.clamp(max=GRAY_SPAN).mean(0) / GRAY_SPAN
        residuals.append((gray - sample.target)[sample.free_mask])
    return residuals


def _compute_rmse(city_residuals: Sequence[Tensor]) -> float:
    """Every city has equal weight."""
    return float(torch.stack([residuals.square().mean() for residuals in city_residuals]).mean().sqrt())


def _fit_params(samples: Sequence[CitySample]) -> FittedParams:
    """Minimizes the mean absolute error, which is robust to shadows whose dominant path is wrong."""

    def compute_mean_absolute_error(values: NDArray[np.float64]) -> float:
        params = FittedParams(*values.tolist()).to_path_loss_params()
        return float(torch.cat(_compute_residuals(samples, params)).abs().mean())

    options = {"maxfev": MAX_EVALUATION_COUNT}
    result = minimize(compute_mean_absolute_error, INITIAL_PARAMS, method="Nelder-Mead", options=options)
    return FittedParams(*result.x.round(2).tolist())

"""The scoring loop, and the paper's evaluation protocol on an HDF5 dataset."""

from __future__ import annotations

import csv
import functools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from radioformer_fast.training.data.radiomapseer import compute_city_checksum
from radioformer_fast.utils.atomic_io import write_atomically
from radioformer_fast.utils.image_ops import dilate_mask
from radioformer_fast.utils.progress import track_progress

from .batches import EvaluationBatch, EvaluationConfig, LabeledBatch, MapId, MapIndices, select_evenly_spaced
from .metrics import psnr, ssim
from .predictors import InterpolationBaseline, PredictMaps, Predictor, PredictorInfo

if TYPE_CHECKING:  # h5py is optional
    from radioformer_fast.training.data.hdf5_dataset import Hdf5Dataset

TUNING_MAP_COUNT = 12


@dataclass(frozen=True)
class MapScores:
    """One score per map and run. The tensors are float64 with one element per entry of `map_ids`."""

    map_ids: list[MapId]
    run_indices: list[int]
    mse: Tensor
    free_mse: Tensor  # over the pixels that are more than one pixel from any building
    ssim: Tensor  # NaN unless requested

    @property
    def rmse(self) -> float:
        """Over all pixels of all maps; NaN if there are no maps."""
        return float(self.mse.mean().sqrt())

    @property
    def free_rmse(self) -> float:
        """As `rmse`, from `free_mse`."""
        return float(self.free_mse.mean().sqrt())


@torch.no_grad()
def score_maps(predict_maps: PredictMaps, batches: Iterable[LabeledBatch], *, with_ssim: bool = False) -> MapScores:
    """Compares the maps from `predict_maps` with the ground truth, in gray.

    `batches` come from `EvaluationConfig.generate_batches` for an HDF5 dataset, or from `generate_city_batches` for
    a directory. `wrap_network` and `wrap_estimator` build `predict_maps`.
    """
    map_ids: list[MapId] = []
    run_indices: list[int] = []
    mse: list[float] = []
    free_mse: list[float] = []
    similarities: list[float] = []
    for batch, targets in batches:
        predictions = predict_maps(batch)
        squared_errors = (predictions - targets).square()
        free_mask = ~dilate_mask(batch.buildings)
        map_ids += batch.map_ids
        run_indices += [batch.run_index] * len(targets)
        mse += squared_errors.mean((1, 2)).tolist()
        free_mse += ((squared_errors * free_mask).sum((1, 2)) / free_mask.sum()).tolist()
        # One map at a time, so that the intermediate images stay in the CPU cache.
        for prediction, target in zip(predictions.split(1), targets.split(1), strict=True):
            similarities.append(float(ssim(prediction, target)) if with_ssim else torch.nan)
    return MapScores(map_ids, run_indices, *torch.tensor([mse, free_mse, similarities], dtype=torch.float64))


class EvaluationResult(NamedTuple):
    """The scores of one predictor on one dataset with one config."""

    predictor: PredictorInfo
    dataset: Hdf5Dataset
    config: EvaluationConfig
    map_count: int
    training_city_count: int  # evaluated cities that the predictor was trained on
    scores: MapScores

    def compute_metrics(self) -> dict[str, float]:
        """Returns the mean over runs of `rmse`, `ssim` and `psnr`, and their standard deviations as `*_spread`."""
        run_indices = torch.tensor(self.scores.run_indices)
        run_masks = [run_indices == run_index for run_index in range(self.config.run_count)]
        run_rmse = [float(self.scores.mse[mask].mean().sqrt()) for mask in run_masks]
        run_metrics = {
            "rmse": run_rmse,
            "ssim": [float(self.scores.ssim[mask].mean()) for mask in run_masks],
            "psnr": [psnr(rmse) for rmse in run_rmse],
        }
        metrics = {}
        for name, values in run_metrics.items():
            has_std = len(values) > 1 and np.isfinite(values).all()
            metrics[name] = statistics.fmean(values)
            metrics[f"{name}_spread"] = statistics.stdev(values) if has_std else 0.0
        return metrics


def evaluate_predictor(predictor: Predictor, dataset: Hdf5Dataset, config: EvaluationConfig) -> EvaluationResult:
    """Scores `predictor` on the maps that `config` selects. An interpolation baseline is tuned first."""
    indices = config.select_map_indices(dataset)
    if isinstance(predictor.predict_maps, InterpolationBaseline):
        predictor.predict_maps.tune_parameters(_sample_tuning_batches(dataset, config, indices))
    batch_count = config.count_batches(dataset, indices)
    batches = track_progress(config.generate_batches(dataset, indices), "Scoring", batch_count)
    scores = score_maps(functools.partial(_predict_valid_maps, predictor), batches, with_ssim=True)
    training_city_count = _count_training_cities(predictor.info, dataset, {city for city, _ in scores.map_ids})
    return EvaluationResult(predictor.info, dataset, config, len(indices), training_city_count, scores)


def export_points(path: Path, dataset: Hdf5Dataset, configs: Sequence[EvaluationConfig]) -> None:
    """Writes the points and values that each of `configs` samples as CSV, one row per point."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["sampler", "points", "run", "city", "transmitter", "row", "col", "value"])
        for config in configs:
            for batch, _ in config.generate_batches(dataset):
                for map_id, points, values in zip(batch.map_ids, batch.points, batch.values, strict=True):
                    map_columns = (config.sampler, config.point_count, batch.run_index, *map_id)
                    for point, value in zip(points.tolist(), values.tolist(), strict=True):
                        writer.writerow((*map_columns, *point, f"{value:.9g}"))


def _sample_tuning_batches(dataset: Hdf5Dataset, config: EvaluationConfig, indices: MapIndices) -> list[LabeledBatch]:
    """Samples maps outside the evaluated split, or the evaluated `indices` if the dataset has no others."""
    other_indices = np.setdiff1d(dataset.get_split_indices("all"), dataset.get_split_indices(config.split_name))
    tuning_indices = select_evenly_spaced(other_indices if len(other_indices) else indices, TUNING_MAP_COUNT)
    tuning_config = EvaluationConfig(config.sampler, config.point_count, run_count=1, seed=config.seed + 1)
    return list(tuning_config.generate_batches(dataset, tuning_indices))


def _predict_valid_maps(predictor: Predictor, batch: EvaluationBatch) -> Tensor:
    """Raises ValueError unless `predictor` returns one finite map per set of points."""
    predictions = predictor.predict_maps(batch)
    expected_shape = (len(batch.points), *batch.buildings.shape)
    if predictions.shape != expected_shape:
        raise ValueError(
            f"{predictor.info.label} must return maps of shape {expected_shape}, not {tuple(predictions.shape)}"
        )
    if not predictions.isfinite().all():
        raise ValueError(f"{predictor.info.label} must return finite maps, but they contain NaN or infinity")
    return predictions


def _count_training_cities(predictor: PredictorInfo, dataset: Hdf5Dataset, cities: Iterable[int]) -> int:
    checksums = predictor.city_checksums
    if not checksums:
        return 0
    return sum(compute_city_checksum(dataset.read_buildings(city)) in checksums for city in cities)

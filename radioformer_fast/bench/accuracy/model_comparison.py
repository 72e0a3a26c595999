"""The RMSE of `guided` and its baselines on real maps, by point count.

Each fold uses a wall classifier fitted on the other fold. `paper` is left out because it is trained on these cities.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.kernels import gather_points, sample_points
from radioformer_fast.models.guided import GuidedRadioFormer
from radioformer_fast.models.serialization import load_model
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader
from radioformer_fast.training.evaluation.batches import EvaluationBatch, generate_city_batches
from radioformer_fast.training.evaluation.evaluator import score_maps
from radioformer_fast.training.evaluation.predictors import InterpolationBaseline, PredictMaps, wrap_estimator
from radioformer_fast.utils.atomic_io import write_csv
from radioformer_fast.utils.image_ops import dilate_mask

from .folds import build_fold_estimators, fit_fold_wall_classifiers

SAMPLE_COUNTS = {1: 6, 5: 12, 9: 12, 25: 6, 100: 4, 1000: 2}  # sets of points per city, by point count
MAX_BASELINE_POINT_COUNT = 100
# Above this point count kriging is slow, so it is tuned on a few cities.
MAX_FULL_TUNING_POINT_COUNT = 100
REDUCED_TUNING_CITY_COUNT = 4


def compare_models(data_directory: Path, output_path: Path, baseline_weights: str | None = None) -> None:
    """Prints one row per model and point count, and writes the rows to `output_path` as CSV.

    data_directory: in RadioMapSeer's layout.
    baseline_weights: the path of RadioUNet weights to include.
    """
    reader = RadioMapSeerReader(data_directory)
    guided_model = load_model("guided")
    guided_classifiers = fit_fold_wall_classifiers(guided_model, reader)
    fold_estimators = {
        "guided": build_fold_estimators(guided_model, guided_classifiers),
        "guided's prior alone": build_fold_estimators(_load_prior_only_model(), guided_classifiers),
    }
    network_predictors = {name: list(map(wrap_estimator, estimators)) for name, estimators in fold_estimators.items()}
    wall_classifiers = [_round_to_fp16(classifier) for classifier in guided_classifiers]

    rows = []
    for point_count in SAMPLE_COUNTS:
        fold_predictors = dict(network_predictors)
        fold_predictors["kriging"] = [
            _tune_kriging(reader, classifier, tuning_cities, point_count)
            for classifier, tuning_cities in zip(wall_classifiers, reversed(reader.folds), strict=True)
        ]
        if baseline_weights and point_count <= MAX_BASELINE_POINT_COUNT:
            predict_baseline = wrap_estimator(Estimator(baseline_weights))
            fold_predictors["radiounet"] = [
                partial(_predict_with_walls, predict_baseline, classifier) for classifier in wall_classifiers
            ]
        for name, predictors in fold_predictors.items():
            row = {"readings": point_count, "model": name, **_score_folds(predictors, reader, point_count)}
            print(row, flush=True)
            rows.append(row)
    write_csv(output_path, rows)


def _load_prior_only_model() -> GuidedRadioFormer:
    """Returns `guided` with a zero output layer, so that it does not correct its prior."""
    model = load_model("guided")
    nn.init.zeros_(model.head_out.weight)
    nn.init.zeros_(model.head_out.bias)
    return model


def _round_to_fp16(classifier: nn.Module) -> nn.Module:
    """Rounds the weights in place, as a weights file does."""
    return classifier.half().float().requires_grad_(False)


def _tune_kriging(
    reader: RadioMapSeerReader, wall_classifier: nn.Module, cities: Sequence[int], point_count: int
) -> PredictMaps:
    if point_count > MAX_FULL_TUNING_POINT_COUNT:
        cities = cities[:REDUCED_TUNING_CITY_COUNT]
    batches = []
    for city in cities:
        buildings = reader.read_buildings(city)
        targets = reader.read_gray_maps(city, 1)
        points = sample_points(buildings[None], point_count)
        batches.append((EvaluationBatch(buildings, points, gather_points(targets, points)), targets))
    kriging = InterpolationBaseline("kriging", wall_classifier)
    kriging.tune_parameters(batches)
    return kriging


def _predict_with_walls(predict_maps: PredictMaps, wall_classifier: nn.Module, batch: EvaluationBatch) -> Tensor:
    """Masks the maps with `wall_classifier`, because a briefly trained network has not learned the walls."""
    free_probability = wall_classifier(batch.buildings[None])[0]
    maps = predict_maps(batch)
    return torch.where(batch.buildings, dilate_mask(maps), maps) * free_probability


def _score_folds(
    predictors: Sequence[PredictMaps], reader: RadioMapSeerReader, point_count: int
) -> Mapping[str, float]:
    """Scores each fold with its predictor. Every city has equal weight in the pooled metrics."""
    first_fold, second_fold = (
        score_maps(predict_maps, generate_city_batches(reader, cities, point_count, SAMPLE_COUNTS[point_count]))
        for predict_maps, cities in zip(predictors, reader.folds, strict=True)
    )
    metrics = {
        "rmse": math.sqrt(torch.cat([first_fold.mse, second_fold.mse]).mean()),
        "open_ground": math.sqrt(torch.cat([first_fold.free_mse, second_fold.free_mse]).mean()),
        "first_fold": first_fold.rmse,
        "second_fold": second_fold.rmse,
    }
    return {name: round(value, 4) for name, value in metrics.items()}

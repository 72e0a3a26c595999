"""The paper's figures."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from radioformer_fast.inference.inspection import attention_maps
from radioformer_fast.models.radioformer import PATCH_SIZE
from radioformer_fast.training.data.hdf5_dataset import Hdf5Dataset
from radioformer_fast.training.evaluation.batches import EvaluationConfig, LabeledBatch
from radioformer_fast.training.evaluation.evaluator import EvaluationResult
from radioformer_fast.training.evaluation.predictors import Predictor
from radioformer_fast.utils.plotting import Panel, draw_panels, save_figure

from .published_results import Metrics

PANEL_SIZE_INCHES = 3
MAX_ATTENTION_PANEL_COUNT = 25


def plot_comparison(
    path: Path, dataset: Hdf5Dataset, rows: Sequence[tuple[EvaluationConfig, Sequence[Predictor]]]
) -> None:
    """Figs. 3 and 6. Each of `rows` shows the ground truth of one map, then each predictor's estimate."""
    panels = []
    for config, predictors in rows:
        batch, targets = _sample_first_map(dataset, config)
        title = f"{dataset.subset} ({dataset.origin})\n{config.point_count} {config.sampler} points"
        panels.append(Panel(title, targets[0].numpy(), "", batch.points[0].numpy(), limits=(0, 1)))
        for predictor in predictors:
            prediction = predictor.predict_maps(batch)[0]
            rmse = (prediction - targets[0]).square().mean().sqrt()
            panels.append(Panel(f"{predictor.info.label}\nRMSE {rmse:.4f}", prediction.numpy(), "", limits=(0, 1)))
    column_count = len(panels) // len(rows)
    save_figure(path, draw_panels(batch.buildings.numpy(), panels, column_count, panel_size_inches=PANEL_SIZE_INCHES))


def plot_attention(path: Path, dataset: Hdf5Dataset, config: EvaluationConfig, model: str) -> None:
    """Fig. 4: each point's attention weights over the building patches."""
    batch, _ = _sample_first_map(dataset, config)
    points = batch.points[0].numpy()
    patch_weights = attention_maps(batch.buildings, points, batch.values[0], model)
    pixel_weights = patch_weights.repeat(PATCH_SIZE, 1).repeat(PATCH_SIZE, 2)
    panels = [
        Panel(f"Point {index + 1}", weights, "", points, "viridis", transmitters=points[index : index + 1])
        for index, weights in enumerate(pixel_weights[:MAX_ATTENTION_PANEL_COUNT])
    ]
    column_count = min(len(panels), 5 if len(panels) > 9 else 3)
    save_figure(path, draw_panels(batch.buildings.numpy(), panels, column_count, panel_size_inches=PANEL_SIZE_INCHES))


def plot_metrics_by_point_count(path: Path, results: Sequence[EvaluationResult], title: str) -> None:
    """Figs. 5 and 7: each metric against the point count, with one line per architecture."""
    results_by_model: dict[str, list[EvaluationResult]] = {}
    for result in results:
        results_by_model.setdefault(result.predictor.model_name, []).append(result)

    figure = Figure((13, 4), layout="constrained")
    figure.suptitle(f"{title}, on {results[0].dataset.origin}")
    for plot_index, metric_name in enumerate(Metrics._fields, 1):
        axes = figure.add_subplot(1, 3, plot_index, xscale="log", xlabel="points", ylabel=metric_name.upper())
        for model_name, model_results in results_by_model.items():
            curve = sorted(
                (result.config.point_count, result.compute_metrics()[metric_name]) for result in model_results
            )
            axes.plot(*zip(*curve, strict=True), "o-", label=model_name)
    axes.legend()
    save_figure(path, figure)


def _sample_first_map(dataset: Hdf5Dataset, config: EvaluationConfig) -> LabeledBatch:
    return next(config.generate_batches(dataset, config.select_map_indices(dataset)[:1]))

"""The `demo` command."""

import statistics
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
from typer import Option

from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.inference.radio_map import RadioMap
from radioformer_fast.inference.simulation import simulate
from radioformer_fast.kernels import gather_points, sample_points
from radioformer_fast.models.serialization import resolve_weights_path
from radioformer_fast.utils.array_types import ArrayOrTensor, NumericArray
from radioformer_fast.utils.atomic_io import validate_output_paths

from .options import Backend, Device, Model

READING_COUNT = 9
SUGGESTION_COUNT = 4
MAX_TIMED_CALLS = 7
MAX_TIMING_SECONDS = 1
GRAY_LIMITS = (0, 1)
ERROR_LIMITS = (-0.2, 0.2)  # in gray


class _Scene(NamedTuple):
    buildings: NumericArray  # (H, W)
    points: NumericArray  # (READING_COUNT, 2)
    values: NumericArray  # (READING_COUNT,) gray
    ground_truth: NumericArray  # (H, W) gray


def run_demo(
    output: Annotated[Path, Option("--output", "-o", help="The image file.")] = Path("demo.png"),
    seed: Annotated[int, Option(min=0, help="The random seed of the buildings and the readings.")] = 0,
    model: Model = "guided",
    device: Device = None,
    backend: Backend = "auto",
) -> None:
    """Estimate the radio map of a synthetic city from nine readings, and save a figure."""
    validate_output_paths([output], [resolve_weights_path(model)])
    estimator = Estimator(model, device=device, backend=backend)
    scene = _generate_scene(seed)
    result, seconds = _time_estimator(estimator, scene)
    rmse = float(np.sqrt(np.mean((np.asarray(result) - scene.ground_truth) ** 2)))
    _save_comparison(output, scene, result, rmse)
    timing = f"in {seconds * 1e3:.1f} ms on the {estimator.backend} backend"
    print(f"RMSE {rmse:.4f} gray from {READING_COUNT} readings, {timing}")
    print(f"Wrote {output}")


def _generate_scene(seed: int) -> _Scene:
    buildings = torch.from_numpy(generate_building_map(seed))[None]
    transmitter = sample_points(buildings, 1, "constrained", seed + 1)[0]
    ground_truth = simulate(buildings[0], transmitter)
    points = sample_points(buildings, READING_COUNT, seed=seed)
    values = gather_points(ground_truth, points)
    return _Scene(*(batch[0].numpy() for batch in (buildings, points, values, ground_truth)))


def _time_estimator(estimator: Estimator, scene: _Scene) -> tuple[RadioMap[ArrayOrTensor], float]:
    """Returns the estimate, and the median duration of a call in seconds."""
    durations: list[float] = []
    while len(durations) < MAX_TIMED_CALLS and sum(durations) < MAX_TIMING_SECONDS:
        start_time = time.perf_counter()
        result = estimator(scene.buildings, scene.points, scene.values)
        durations.append(time.perf_counter() - start_time)
    return result, statistics.median(durations)


def _save_comparison(path: Path, scene: _Scene, result: RadioMap[ArrayOrTensor], rmse: float) -> None:
    """Saves a figure of the ground truth, the estimate, the error and, if predicted, the standard deviation."""
    from radioformer_fast.utils.plotting import Panel, build_std_panel, draw_panels, save_figure

    gray = np.asarray(result)
    transmitters = None if result.transmitter is None else np.array([result.transmitter])
    estimate_title = f"Estimate from {READING_COUNT} readings"
    panels = [
        Panel("Truth (simulated)", scene.ground_truth, "gray", limits=GRAY_LIMITS),
        Panel(estimate_title, gray, "gray", scene.points, limits=GRAY_LIMITS, transmitters=transmitters),
        Panel(f"Error, RMSE {rmse:.3f}", gray - scene.ground_truth, "gray", colormap="RdBu_r", limits=ERROR_LIMITS),
    ]
    if result.std is not None:
        panels.append(build_std_panel(np.asarray(result.std), "gray", scene.points, result.suggest(SUGGESTION_COUNT)))
    save_figure(path, draw_panels(scene.buildings, panels))

"""Adapters that predict the maps of an evaluation batch: networks, interpolation baselines and saved maps."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.inference.options import BackendName
from radioformer_fast.inference.simulation import load_pretrained_wall_classifier
from radioformer_fast.models.radioformer import MAP_SIZE
from radioformer_fast.models.registry import build_model
from radioformer_fast.models.serialization import get_model_name, resolve_weights_path
from radioformer_fast.physics import interpolation
from radioformer_fast.training.data.radiomapseer import read_image
from radioformer_fast.utils import tensor_file
from radioformer_fast.utils.device import resolve_device
from radioformer_fast.utils.image_ops import dilate_mask

from .batches import EvaluationBatch, LabeledBatch, MapId

type PredictMaps = Callable[[EvaluationBatch], Tensor]  # returns (n, MAP_SIZE, MAP_SIZE) gray on the CPU
type WallClassifier = Callable[[Tensor], Tensor]  # (n, H, W) building masks to probabilities that pixels are free

TUNING_PIXEL_STRIDE = 97


class InterpolationMethod(NamedTuple):
    interpolate: Callable[..., Tensor]  # called with points, values, query pixels and one row of `parameter_grid`
    parameter_grid: Sequence[tuple[float, ...]]


INTERPOLATION_METHODS = {
    "kriging": InterpolationMethod(
        interpolation.interpolate_kriging,
        [(length_scale * MAP_SIZE, nugget) for length_scale, nugget in interpolation.KRIGING_PARAMETER_GRID],
    ),
    "idw": InterpolationMethod(interpolation.interpolate_inverse_distance, [(power,) for power in (1, 2, 3, 4)]),
}


class PredictorInfo(NamedTuple):
    """What result tables need to know about a predictor. It holds no weights."""

    label: str
    model_name: str = ""  # the architecture, which selects the published metrics
    model_options: Mapping[str, object] = MappingProxyType({})
    training_subsets: Sequence[str] = ()
    city_checksums: frozenset[int] = frozenset()  # of the training cities


class Predictor(NamedTuple):
    info: PredictorInfo
    predict_maps: PredictMaps


def wrap_estimator(estimator: Estimator) -> PredictMaps:
    def predict_maps(batch: EvaluationBatch) -> Tensor:
        return torch.as_tensor(estimator(batch.buildings, batch.points, batch.values).values).cpu()

    return predict_maps


def wrap_network(network: nn.Module, device: torch.device) -> PredictMaps:
    """Calls `network`, which is on `device`, with float32 inputs. The caller sets its training mode."""

    @torch.no_grad()
    def predict_maps(batch: EvaluationBatch) -> Tensor:
        buildings = batch.buildings.to(device, torch.float32).expand(len(batch.values), -1, -1)
        points = batch.points.to(device, torch.float32)
        values = batch.values.to(device, torch.float32)
        return network(buildings, points, values).float().cpu()

    return predict_maps


def is_class_reference(name: str) -> bool:
    """Returns whether `name` has the form module:Class, and is not the path of a file."""
    return ":" in name and not Path(name).is_file()


def import_model_module(name: str) -> None:
    """If `name` is module:Class, imports the module, also searching the working directory."""
    if not is_class_reference(name):
        return
    sys.path.append(str(Path.cwd()))
    try:
        importlib.import_module(name.partition(":")[0])
    except ModuleNotFoundError as error:
        raise ValueError(f"cannot import {name!r}: {error}") from error


def load_network_predictor(
    weights: str, label: str | None = None, *, device: str | torch.device | None = None, backend: BackendName = "auto"
) -> Predictor:
    """Loads `weights`, which is the name of a pretrained model or the path of a weights file."""
    estimator = Estimator(weights, device=device, backend=backend)
    metadata = tensor_file.load_tensor_file(resolve_weights_path(weights), "weights").metadata
    info = PredictorInfo(
        label=label or weights,
        model_name=get_model_name(metadata),
        model_options=metadata.get("recipe", {}).get("options", {}),
        training_subsets=metadata.get("subsets", ()),
        city_checksums=frozenset(metadata.get("cities", ())),
    )
    return Predictor(info, wrap_estimator(estimator))


def build_predictor(
    name: str,
    weights: Path | None = None,
    *,
    label: str | None = None,
    device: str | torch.device | None = None,
    backend: BackendName = "auto",
) -> Predictor:
    """Builds the predictor for `name`: a pretrained model, an interpolation method, a weights file or module:Class.

    `weights` applies to module:Class, which is untrained without it. `label` defaults to `name`.
    """
    label = label or name
    if name in INTERPOLATION_METHODS:
        return Predictor(PredictorInfo(label, name), InterpolationBaseline(name))
    if not is_class_reference(name):
        return load_network_predictor(name, label, device=device, backend=backend)
    import_model_module(name)
    if weights is None:
        network_device = resolve_device(device)
        network = build_model(name, {}).to(network_device).eval()
        return Predictor(PredictorInfo(label, name), wrap_network(network, network_device))
    predictor = load_network_predictor(str(weights), label, device=device, backend=backend)
    if predictor.info.model_name != name:
        raise ValueError(f"{weights} holds weights of {predictor.info.model_name}, not of {name}")
    return predictor


class InterpolationBaseline:
    """Kriging or inverse distance weighting, masked by the same wall classifier as the networks."""

    def __init__(self, method_name: str, wall_classifier: WallClassifier | None = None) -> None:
        self.wall_classifier = wall_classifier or load_pretrained_wall_classifier()
        self.method = INTERPOLATION_METHODS[method_name]
        self.parameters = self.method.parameter_grid[len(self.method.parameter_grid) // 2]

    @torch.no_grad()
    def __call__(self, batch: EvaluationBatch) -> Tensor:
        free_probability = self.wall_classifier(batch.buildings[None])[0]
        maps = free_probability.repeat(len(batch.values), 1, 1)
        maps[:, free_probability > 0] *= self._interpolate_pixels(batch, free_probability.nonzero(), self.parameters)
        return maps

    def tune_parameters(self, batches: Sequence[LabeledBatch]) -> None:
        """Selects the row of the parameter grid with the lowest squared error on a subset of the free pixels."""

        def compute_squared_error(parameters: tuple[float, ...]) -> float:
            total = 0.0
            for batch, targets in batches:
                pixels = (~dilate_mask(batch.buildings)).nonzero()[::TUNING_PIXEL_STRIDE]
                rows, columns = pixels.T
                residuals = self._interpolate_pixels(batch, pixels, parameters) - targets[:, rows, columns]
                total += float(residuals.square().sum())
            return total

        self.parameters = min(self.method.parameter_grid, key=compute_squared_error)

    def _interpolate_pixels(self, batch: EvaluationBatch, pixels: Tensor, parameters: tuple[float, ...]) -> Tensor:
        """Returns (n, P) gray at (P, 2) `pixels`. Zero readings beside a building are dropped, unless all are zero."""
        near_building_mask = dilate_mask(batch.buildings)
        predictions = []
        for points, values in zip(batch.points, batch.values, strict=True):
            rows, columns = points.T
            valid_mask = (values > 0) | ~near_building_mask[rows, columns] | ~values.any()
            valid_points = points[valid_mask].double()
            valid_values = values[valid_mask].double()
            predictions.append(self.method.interpolate(valid_points, valid_values, pixels.double(), *parameters))
        return torch.stack(predictions).float().clamp(0, 1)


def load_saved_predictions(directory: Path) -> Predictor:
    """Reads DIRECTORY/RUN/CITY_TRANSMITTER.npy or .png. With one run, the RUN subdirectory is optional."""

    @functools.cache
    def get_run_directory(run_index: int) -> Path:
        return directory / str(run_index) if run_index or (directory / "0").is_dir() else directory

    def predict_maps(batch: EvaluationBatch) -> Tensor:
        return torch.stack([_read_saved_map(get_run_directory(batch.run_index), map_id) for map_id in batch.map_ids])

    return Predictor(PredictorInfo(str(directory)), predict_maps)


def _read_saved_map(directory: Path, map_id: MapId) -> Tensor:
    array_path = directory / f"{map_id.city}_{map_id.transmitter}.npy"
    if not array_path.is_file():
        image_path = array_path.with_suffix(".png")
        if not image_path.is_file():
            raise ValueError(f"there is no {array_path} or .png. Each run needs one file per test map; see --runs")
        return read_image(image_path, str(image_path)) / 255
    try:
        gray = np.load(array_path, allow_pickle=False).astype(np.float32)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{array_path} is damaged ({error})") from error
    # Unclamped network outputs may overshoot 0..1; values outside -1..2 are in another unit.
    if gray.shape != (MAP_SIZE, MAP_SIZE) or not ((gray > -1) & (gray < 2)).all():
        raise ValueError(f"{array_path} must be {MAP_SIZE}×{MAP_SIZE} gray in 0..1, with no NaN")
    return torch.from_numpy(gray)

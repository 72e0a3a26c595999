"""`simulate`: the radio map of a known transmitter, by the dominant-path model."""

import functools
import math
from typing import TypedDict, Unpack, overload

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from radioformer_fast.data.units import GRAY_SPAN, REFERENCE_FREQUENCY
from radioformer_fast.data.validation import (
    MAX_SIDE_AND_AREA,
    find_nearest_pixels,
    to_numeric_array,
    validate_buildings,
)
from radioformer_fast.kernels.ops.propagation import compute_path_loss, to_occupancy_image
from radioformer_fast.models.serialization import load_model
from radioformer_fast.models.wall_classifiers import OrientedWallClassifier
from radioformer_fast.physics.path_loss import PathLossParams, build_ensemble_params, build_path_loss_params
from radioformer_fast.utils.array_types import ArrayInput, ArrayOrTensor, NumericArray

from .options import SimulationBackendName, validate_flag, validate_number

ENSEMBLE_SIZE = 4  # simulations per map; more do not improve the agreement with RadioMapSeer
MAX_CHUNK_PIXELS = 1 << 21  # of the result, per kernel call
MAX_RESULT_PIXELS = 1 << 30  # over all transmitters of a call: 4 GB in fp32
MIN_FREQUENCY = 1e6  # Hz; a lower value is probably in MHz or GHz


class SimulationOptions(TypedDict, total=False):
    """The keyword arguments of `simulate`, which documents them."""

    pixel_size: float
    frequency: float
    building_height: float
    antenna_height: float
    wall_offset: bool
    backend: SimulationBackendName


@overload
def simulate(buildings: Tensor, transmitter: ArrayInput, **options: Unpack[SimulationOptions]) -> Tensor: ...
@overload
def simulate(
    buildings: ArrayLike, transmitter: ArrayInput, **options: Unpack[SimulationOptions]
) -> NDArray[np.float32]: ...
def simulate(
    buildings: ArrayInput,
    transmitter: ArrayInput,
    *,
    pixel_size: float = 1.0,
    frequency: float = REFERENCE_FREQUENCY,
    building_height: float = 25.0,
    antenna_height: float = 1.5,
    wall_offset: bool = True,
    backend: SimulationBackendName = "auto",
) -> ArrayOrTensor:
    """Returns the simulated map in gray: (H, W), or (T, H, W) for T transmitters.

    buildings: (H, W), non-zero = building. For a tensor, the simulation runs on its device and returns a tensor
        there. Otherwise it runs on the CPU and returns an array.
    transmitter: (row, col) in pixels, or (T, 2).
    pixel_size, building_height: in meters.
    frequency: in Hz.
    antenna_height: of both antennas, in meters, below `building_height`.
    wall_offset: whether to draw walls half a pixel up and right, as RadioMapSeer's gain maps do.
    backend: of the propagation kernel.
    """
    validate_number("pixel_size", pixel_size)
    validate_number("frequency", frequency)
    validate_number("building_height", building_height)
    validate_number("antenna_height", antenna_height)
    validate_flag("wall_offset", wall_offset)
    path_loss_params = build_path_loss_params(pixel_size, building_height, antenna_height)
    if not MIN_FREQUENCY <= frequency < math.inf:
        raise ValueError(f"frequency is in Hz, such as 5.9e9, and cannot be {frequency:g}")
    building_masks, is_batched, output_device = validate_buildings(buildings, *MAX_SIDE_AND_AREA)
    if is_batched:
        raise ValueError(f"buildings must be one map, (H, W), not {tuple(building_masks.shape)}")
    building_mask = building_masks[0].cpu().bool()
    coordinates = to_numeric_array(transmitter, "transmitter")
    pixels = _find_transmitter_pixels(coordinates, *building_mask.shape)
    free_probability = _predict_free_probability(building_mask) if wall_offset else 1 - building_mask.float()
    _raise_if_indoors(pixels, building_mask & (free_probability == 0))

    device = output_device if output_device and backend != "cpu" else torch.device("cpu")
    gray = _simulate_gray(free_probability, pixels, path_loss_params, frequency, device, backend)
    if coordinates.ndim == 1:
        gray = gray[0]
    return gray.numpy() if output_device is None else gray.to(output_device)


def predict_gain_raster_walls(building_mask: Tensor) -> Tensor:
    """Returns (H, W) bool: the pixels that RadioMapSeer's gain map most likely has as buildings."""
    return _predict_free_probability(building_mask) < 0.5


@functools.cache
def load_pretrained_wall_classifier() -> OrientedWallClassifier:
    return load_model("guided").wall_classifier.requires_grad_(False)


def _predict_free_probability(building_mask: Tensor) -> Tensor:
    """(H, W) bool on the CPU -> (H, W) fp32."""
    return load_pretrained_wall_classifier()(building_mask[None])[0]


def _find_transmitter_pixels(coordinates: NumericArray, height: int, width: int) -> Tensor:
    """Validates `coordinates`, (2,) or (T, 2), and returns the nearest pixels as (T, 2) int64."""
    if coordinates.ndim not in (1, 2) or coordinates.shape[-1] != 2 or coordinates.size == 0:
        raise ValueError(f"transmitter must be (row, col) or (T, 2), not of shape {coordinates.shape}")
    coordinates = coordinates.reshape(-1, 2)
    if len(coordinates) * height * width > MAX_RESULT_PIXELS:
        raise ValueError(
            f"{len(coordinates):,} maps of {height}×{width} exceed the limit of {MAX_RESULT_PIXELS:,} pixels per call"
        )
    return torch.from_numpy(find_nearest_pixels(coordinates.T, height, width, "transmitter").T)


def _raise_if_indoors(pixels: Tensor, indoor_mask: Tensor) -> None:
    """pixels: (T, 2) row and col of the transmitters. indoor_mask: (H, W) bool."""
    rows, cols = pixels.T
    indoor_pixels = pixels[indoor_mask[rows, cols]]
    if len(indoor_pixels):
        row, col = indoor_pixels[0].tolist()
        raise ValueError(
            f"the transmitter at ({row}, {col}) is inside a building: "
            "the mask may be inverted, or transmitter may be x, y instead of row, col"
        )


def _simulate_gray(
    free_probability: Tensor,
    pixels: Tensor,
    path_loss_params: PathLossParams,
    frequency: float,
    device: torch.device,
    backend: str,
) -> Tensor:
    """Returns (T, H, W) gray on `device`: for each of the T `pixels`, the mean of ENSEMBLE_SIZE simulations."""
    occupancy = to_occupancy_image(free_probability).to(device)
    wall_mask = (free_probability < 0.5).to(device)
    ensemble_params = build_ensemble_params(path_loss_params, ENSEMBLE_SIZE)
    frequency_loss_db = 20 * math.log10(frequency / REFERENCE_FREQUENCY)
    sources = F.pad(pixels, (0, 1))  # the third column is the on-roof flag
    gray = torch.empty(len(pixels), *free_probability.shape, dtype=torch.float32, device=device)
    chunk_size = max(MAX_CHUNK_PIXELS // free_probability.numel(), 1)
    for gray_chunk, source_chunk in zip(gray.split(chunk_size), sources.split(chunk_size), strict=True):
        loss_db = compute_path_loss(
            occupancy,
            source_chunk.repeat_interleave(ENSEMBLE_SIZE, 0),
            ensemble_params.repeat(len(source_chunk), 1),
            backend=backend,
        )
        loss_db.add_(frequency_loss_db).clamp_(0, GRAY_SPAN)
        torch.mean(loss_db.unflatten(0, (-1, ENSEMBLE_SIZE)), 1, out=gray_chunk)
        gray_chunk.div_(-GRAY_SPAN).add_(1)

        # A transmitter's pixel keeps its value even if it is part of a wall.
        rows, cols, _ = source_chunk.T
        transmitter_indices = (torch.arange(len(gray_chunk)), rows, cols)
        peak_values = gray_chunk[transmitter_indices]
        gray_chunk.masked_fill_(wall_mask, 0)
        gray_chunk[transmitter_indices] = peak_values
    return gray

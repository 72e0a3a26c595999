"""Simulated maps on shifted views of building maps, held in the device's memory."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from radioformer_fast.data.units import GRAY_SPAN
from radioformer_fast.kernels import gather_points, sample_points
from radioformer_fast.kernels.ops.propagation import compute_path_loss
from radioformer_fast.models.radioformer import MAP_SIZE
from radioformer_fast.physics.path_loss import PathLossParams, build_ensemble_params
from radioformer_fast.training.config import MIXED_SAMPLER, TRANSMITTER_COUNT
from radioformer_fast.utils.image_ops import dilate_mask
from radioformer_fast.utils.progress import track_progress

from .augmentation import FLIP_COUNT, flip_images, flip_points
from .batches import SEED_STRIDE, Batch, BatchConfig, BatchShape, hash_uniforms, sample_batch_points, scale_to_indices

TRANSMITTER_REGION = (53, 203, 53, 203)  # the rows and columns of RadioMapSeer's transmitters
CENTRAL_TRANSMITTER_COUNT = 3 * TRANSMITTER_COUNT // 4  # within that region; the others can be anywhere
MAX_VIEW_SHIFT = MAP_SIZE // 4  # pixels
ENSEMBLE_SIZE = 4 * TRANSMITTER_COUNT  # variants of the path-loss model's tie-break parameters
VIEW_CHUNK_SIZE = 128  # views that a GPU simulates at once, in 3.5 GB
THREADS_PER_VIEW = 4  # on a CPU

# The largest noise std of a reading, in gray, is NOISE_SCALE × clamp(NOISE_FREE_GRAY − gray, *NOISE_DEPTH_RANGE).
NOISE_SCALE = 0.04
NOISE_FREE_GRAY = 0.6
NOISE_DEPTH_RANGE = (0.03, 0.4)
WALL_DROPOUT_PROBABILITY = 0.4  # for each building pixel after the first at a reading's corner


class SimulatedDataset(NamedTuple):
    buildings: Tensor  # (views, MAP_SIZE, MAP_SIZE) bool
    transmitters: Tensor  # (views, TRANSMITTER_COUNT, 2) row, col
    gray: Tensor  # (views, TRANSMITTER_COUNT, MAP_SIZE, MAP_SIZE) uint8, extended one pixel into the buildings

    @property
    def capturable(self) -> bool:
        return True

    def sample_batch(self, config: BatchConfig, k: int, seed: Tensor) -> Batch:
        batch = sample_simulated_batch(self, config.get_shape(k), k, seed, config.sampler)
        if config.zeroes_buildings:
            return batch._replace(gray=batch.gray * (1 - batch.buildings[:, None]))
        return batch


def simulate_dataset(building_maps: Tensor, view_count: int, seed: int) -> SimulatedDataset:
    """Simulates TRANSMITTER_COUNT maps on each of `view_count` views of `building_maps`, (n, MAP_SIZE, MAP_SIZE) bool.

    The result is on the device of `building_maps`, and is the same on any device.
    """
    device = building_maps.device
    dataset = SimulatedDataset(
        building_maps.new_empty(view_count, MAP_SIZE, MAP_SIZE),
        building_maps.new_empty(view_count, TRANSMITTER_COUNT, 2, dtype=torch.int64),
        building_maps.new_empty(view_count, TRANSMITTER_COUNT, MAP_SIZE, MAP_SIZE, dtype=torch.uint8),
    )
    uniforms = hash_uniforms(torch.tensor(~seed, device=device), view_count, 2 + TRANSMITTER_COUNT)
    shift_uniforms, ensemble_uniforms = uniforms.split([2, TRANSMITTER_COUNT], 1)
    _fill_views(dataset, building_maps, shift_uniforms, seed)
    _fill_gray_maps(dataset, ensemble_uniforms)
    return dataset


def _fill_views(dataset: SimulatedDataset, building_maps: Tensor, shift_uniforms: Tensor, seed: int) -> None:
    """Writes `dataset.buildings` and `dataset.transmitters`. The first view of each building map is not shifted."""
    offsets = (shift_uniforms * (2 * MAX_VIEW_SHIFT)).long()
    offsets[: len(building_maps)] = MAX_VIEW_SHIFT
    padded_maps = F.pad(building_maps.byte(), (MAX_VIEW_SHIFT,) * 4, mode="reflect")
    windows = padded_maps.unfold(1, MAP_SIZE, 1).unfold(2, MAP_SIZE, 1)
    for view_indices in torch.arange(len(offsets), device=offsets.device).split(VIEW_CHUNK_SIZE):
        row_offsets, col_offsets = offsets[view_indices].unbind(1)
        buildings = windows[view_indices % len(building_maps), row_offsets, col_offsets].bool()
        dataset.buildings[view_indices] = buildings
        dataset.transmitters[view_indices] = _sample_transmitters(buildings, seed * SEED_STRIDE + view_indices[0])


def _sample_transmitters(buildings: Tensor, seed: Tensor) -> Tensor:
    """Returns (views, TRANSMITTER_COUNT, 2). The first CENTRAL_TRANSMITTER_COUNT are central where possible."""
    positions = sample_points(buildings, TRANSMITTER_COUNT, "random", seed, check=False).clamp(min=0)
    central = sample_points(buildings, CENTRAL_TRANSMITTER_COUNT, "constrained", seed, TRANSMITTER_REGION, check=False)
    first_positions = positions[:, :CENTRAL_TRANSMITTER_COUNT]
    first_positions.copy_(torch.where(central >= 0, central, first_positions))
    return positions


def _fill_gray_maps(dataset: SimulatedDataset, ensemble_uniforms: Tensor) -> None:
    """Writes `dataset.gray`. ensemble_uniforms: (views, TRANSMITTER_COUNT), which select the path-loss parameters."""
    device = dataset.gray.device
    ensemble_params = build_ensemble_params(PathLossParams(), ENSEMBLE_SIZE).to(device)
    chunk_size = VIEW_CHUNK_SIZE if device.type == "cuda" else max(torch.get_num_threads() // THREADS_PER_VIEW, 1)
    chunks = torch.arange(len(dataset.gray), device=device).split(chunk_size)
    for view_indices in track_progress(chunks, "Simulating", len(chunks)):
        sources = F.pad(dataset.transmitters[view_indices], (0, 1)).flatten(0, 1)  # row, col, and 0 for ground level
        params_indices = (ensemble_uniforms[view_indices] * len(ensemble_params)).long()
        occupancy = dataset.buildings[view_indices].byte() * 255
        loss_db = compute_path_loss(occupancy, sources, ensemble_params[params_indices.flatten()])
        gray = loss_db.mul_(-255 / GRAY_SPAN).add_(255.5).clamp_(0, 255).byte()
        dataset.gray[view_indices] = gray.unflatten(0, params_indices.shape)


def sample_simulated_batch(
    dataset: SimulatedDataset, shape: BatchShape, k: int, seed: Tensor, sampler: str = MIXED_SAMPLER
) -> Batch:
    """Samples a batch of `shape`, with `k` noisy readings in each set, without host synchronization."""
    city_count, map_count, set_count = shape
    column_counts = [1, 1, FLIP_COUNT, TRANSMITTER_COUNT, set_count, set_count * k, set_count * k]
    uniforms = hash_uniforms(seed, city_count, sum(column_counts)).split(column_counts, 1)
    view_uniforms, sampler_uniforms, flip_uniforms, order_keys, noise_scales, noise_uniforms, dropout_uniforms = (
        uniforms
    )

    view_indices = scale_to_indices(view_uniforms[:, 0], len(dataset.gray))
    map_indices = view_indices[:, None] * TRANSMITTER_COUNT + order_keys.argsort(dim=1, stable=True)[:, :set_count]
    buildings = dataset.buildings.index_select(0, view_indices)
    points = sample_batch_points(buildings, set_count, k, sampler, sampler_uniforms, seed)
    values = _gather_readings(dataset.gray, map_indices, points)
    gray = dataset.gray.flatten(0, 1).index_select(0, map_indices[:, :map_count].flatten())

    flips = flip_uniforms < 0.5
    buildings = flip_images(buildings[:, None], flips)[:, 0]
    gray = flip_images(gray.unflatten(0, (city_count, map_count)), flips)
    points = flip_points(points.flatten(1, 2), flips)
    transmitters = flip_points(dataset.transmitters.flatten(0, 1)[map_indices], flips)

    values = _add_noise(values, noise_scales, noise_uniforms)
    values = values * _sample_wall_survivors(buildings, points, dropout_uniforms).view_as(values)
    readings = torch.cat([points.view(city_count, set_count, k, 2), values[..., None]], -1)
    loss_mask = dilate_mask(~buildings)
    return Batch(buildings.float(), readings, transmitters.float(), gray.float().div_(255), loss_mask.float())


def _gather_readings(gray: Tensor, map_indices: Tensor, points: Tensor) -> Tensor:
    """Returns (cities, sets, K) in 0..1, by viewing all maps of `gray` as one tall image so that none is copied."""
    rows, cols = points.unbind(-1)
    stacked_points = torch.stack([rows + map_indices[..., None] * MAP_SIZE, cols], -1)
    return gather_points(gray.view(1, -1, MAP_SIZE), stacked_points.view(1, -1, 2), check=False).view(rows.shape) / 255


def _add_noise(values: Tensor, noise_scales: Tensor, noise_uniforms: Tensor) -> Tensor:
    """Adds Gaussian noise that grows in shadow, where real maps deviate most from the path-loss model.

    values: (cities, sets, K) gray. noise_scales: (cities, sets) in 0..1. noise_uniforms: (cities, sets × K) in 0..1.
    """
    normals = math.sqrt(2) * (2 * noise_uniforms - 1).erfinv().view_as(values)
    shadow_depth = (NOISE_FREE_GRAY - values).clamp(*NOISE_DEPTH_RANGE)
    return (values + NOISE_SCALE * normals * noise_scales[..., None] * shadow_depth).clamp(0, 1)


def _sample_wall_survivors(buildings: Tensor, points: Tensor, dropout_uniforms: Tensor) -> Tensor:
    """Returns (cities, n) bool, which is False where the reading at `points`, (cities, n, 2), is to be 0.

    A real reading is often 0 if two or three of the other pixels at its corner are buildings: see
    `WindowWallClassifier`.
    """
    rows, cols = points.unbind(-1)
    neighbor_rows = torch.cat([rows + 1, rows, rows + 1], 1)
    neighbor_cols = torch.cat([cols, cols - 1, cols - 1], 1)
    is_building = gather_points(buildings, torch.stack([neighbor_rows, neighbor_cols], -1), check=False)
    building_counts = is_building.view(len(points), 3, -1).sum(1)
    return dropout_uniforms > WALL_DROPOUT_PROBABILITY * (building_counts - 1)

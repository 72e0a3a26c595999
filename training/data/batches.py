"""Training batches: their layout, the `BatchSource` protocol, and the sampling that all sources have in common.

Random numbers are hashes of a seed tensor, and no function here synchronizes with the host. A CUDA graph can
therefore replay the sampling, and every device samples the same batch.
"""

import math
import random
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from radioformer_fast.kernels import sample_points
from radioformer_fast.kernels.reference.points import hash_uint32
from radioformer_fast.training.config import MIXED_SAMPLER, TRANSMITTER_COUNT

SEED_STRIDE = 1_000_003  # between the first derived seeds of two consecutive run seeds
UNIFORM_BITS = 23  # fp32's mantissa

# The values of K in a mix. They are few enough for each to have its CUDA graph.
POINT_COUNTS = (*range(1, 17), 20, 25, 36, 49, 64, 100, 144, 256, 400, 625, 1000)
MEDIAN_POINT_COUNT = 10
LOG_POINT_COUNT_STD = 0.55
LOG_UNIFORM_PROBABILITY = 1 / 8
MAX_FULL_BATCH_K = 250  # in a mix, a larger K gets one map for each city, since attention among points is quadratic
# Readings for each city. A small reading set costs a twentieth of a decoded map, and trains the localization heads.
LOCALIZATION_READING_COUNT = 240

# The mixed sampler is "constrained" where a city's uniform is below the first value, and "uniform" above the second.
CONSTRAINED_SAMPLER_THRESHOLD = 0.1
UNIFORM_SAMPLER_THRESHOLD = 0.8
MAX_CONSTRAINED_K = 100


class Batch(NamedTuple):
    """Each city has several sets of readings. All locate a transmitter, and the first few have their maps decoded."""

    buildings: Tensor  # (cities, MAP_SIZE, MAP_SIZE)
    readings: Tensor  # (cities, sets, K, 3) row, col, gray
    transmitters: Tensor  # (cities, sets, 2) row, col
    gray: Tensor  # (cities, maps, MAP_SIZE, MAP_SIZE)
    loss_mask: Tensor  # (cities, MAP_SIZE, MAP_SIZE): 1 where a pixel may hold signal


class BatchShape(NamedTuple):
    city_count: int
    map_count: int  # for each city
    set_count: int  # of readings, for each city


class BatchConfig(NamedTuple):
    """All that determines a batch besides its source, K and seed."""

    city_count: int
    map_count: int  # for each city
    sampler: str = MIXED_SAMPLER
    has_variable_k: bool = True
    augments_stored_maps: bool = False
    adds_localization_sets: bool = False  # reading sets without a decoded map
    zeroes_buildings: bool = False  # in simulated target maps, for a model that has no wall classifier

    def get_shape(self, k: int) -> BatchShape:
        map_count = 1 if self.has_variable_k and k > MAX_FULL_BATCH_K else self.map_count
        if not self.adds_localization_sets:
            return BatchShape(self.city_count, map_count, map_count)
        set_count = min(max(LOCALIZATION_READING_COUNT // k, map_count), TRANSMITTER_COUNT)
        return BatchShape(self.city_count, map_count, set_count)


class BatchSource(Protocol):
    @property
    def capturable(self) -> bool:
        """Whether `sample_batch` runs without the host, so that a CUDA graph can replay it."""

    def sample_batch(self, config: BatchConfig, k: int, seed: Tensor) -> tuple[Tensor, ...]:
        """The batch of `seed`, an int64 scalar, with `k` readings for each map. Its type is a named tuple."""


class MixedSource(NamedTuple):
    """Takes the last `simulated_city_count` cities of each batch from `simulated`, and the others from `stored`."""

    stored: BatchSource
    simulated: BatchSource
    simulated_city_count: int

    @property
    def capturable(self) -> bool:
        return self.stored.capturable

    def sample_batch(self, config: BatchConfig, k: int, seed: Tensor) -> Batch:
        stored_config = config._replace(city_count=config.city_count - self.simulated_city_count)
        simulated_config = config._replace(city_count=self.simulated_city_count)
        stored_batch = self.stored.sample_batch(stored_config, k, seed)
        simulated_batch = self.simulated.sample_batch(simulated_config, k, seed)
        return Batch(*map(torch.cat, zip(stored_batch, simulated_batch, strict=True)))


def sample_point_count(seed: int) -> int:
    """One of POINT_COUNTS: log-normal around MEDIAN_POINT_COUNT, or with LOG_UNIFORM_PROBABILITY log-uniform."""
    rng = random.Random(seed)
    if rng.random() < LOG_UNIFORM_PROBABILITY:
        log_k = rng.uniform(0, math.log(POINT_COUNTS[-1]))
    else:
        log_k = rng.gauss(math.log(MEDIAN_POINT_COUNT), LOG_POINT_COUNT_STD)
    return min(POINT_COUNTS, key=lambda k: abs(math.log(k) - log_k))


def hash_uniforms(seed: Tensor, row_count: int, column_count: int) -> Tensor:
    """(row_count, column_count) fp32, uniform in the open interval 0..1, hashed from the int64 scalar `seed`."""
    counters = torch.arange(row_count * column_count, device=seed.device)
    bits = hash_uint32(hash_uint32(seed) + hash_uint32(counters)) >> (32 - UNIFORM_BITS)
    return ((bits + 0.5) / (1 << UNIFORM_BITS)).view(row_count, column_count)


def scale_to_indices(uniforms: Tensor, count: int) -> Tensor:
    """Turns `uniforms` in 0..1 into int64 indices below `count`."""
    return (uniforms.double() * count).long()


def sample_batch_points(
    blocked_mask: Tensor, set_count: int, k: int, sampler: str, sampler_uniforms: Tensor, seed: Tensor
) -> Tensor:
    """Returns (cities, set_count, k, 2) row, col outside `blocked_mask`, which is (cities, MAP_SIZE, MAP_SIZE) bool.

    sampler_uniforms: (cities, 1) in 0..1. They select each city's sampler if `sampler` is MIXED_SAMPLER.
    """
    if sampler != MIXED_SAMPLER:
        points = sample_points(blocked_mask.repeat_interleave(set_count, 0), k, sampler, seed, check=False)
        return points.unflatten(0, (-1, set_count)).clamp(min=0)
    sampler_uniforms = sampler_uniforms[..., None, None]
    points = sample_points(blocked_mask, set_count * k, "random", seed, check=False).unflatten(1, (set_count, k))
    if k <= MAX_CONSTRAINED_K:
        central_points = sample_points(blocked_mask, set_count * k, "constrained", seed, check=False).view_as(points)
        is_constrained = (sampler_uniforms < CONSTRAINED_SAMPLER_THRESHOLD) & (central_points >= 0)
        points = torch.where(is_constrained, central_points, points)
    if math.isqrt(k) ** 2 == k:
        grid_points = sample_points(blocked_mask, k, "uniform", seed, check=False)[:, None]
        points = torch.where(sampler_uniforms > UNIFORM_SAMPLER_THRESHOLD, grid_points, points)
    return points.clamp(min=0)

"""Fixed synthetic model inputs, for benchmarks and tests."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.inference.simulation import simulate
from radioformer_fast.kernels import gather_points, sample_points

CITY_COUNT = 16  # distinct building maps; a larger workload repeats them
MAX_RAGGED_POINT_COUNT = 100


class Workload(NamedTuple):
    buildings: Tensor  # (maps, 256, 256) fp32
    points: list[Tensor]  # each (K, 2) row, col
    values: list[Tensor]  # each (K,) gray

    def to_padded_inputs(self) -> tuple[Tensor, ...]:
        """Returns the arguments of `RadioFormer.forward`, with `lengths` only if K differs among the maps."""
        lengths = torch.tensor([len(map_values) for map_values in self.values])
        points = pad_sequence(self.points, batch_first=True)
        values = pad_sequence(self.values, batch_first=True)
        if lengths.min() == lengths.max():
            return self.buildings, points, values
        return self.buildings, points, values, lengths


def sample_point_counts(map_count: int, k: int | None) -> list[int]:
    """Returns `k` for each map, or if `k` is None a fixed log-uniform mix of 1 to MAX_RAGGED_POINT_COUNT."""
    if k:
        return [k] * map_count
    exponents = np.random.default_rng(0).uniform(size=map_count)
    return (MAX_RAGGED_POINT_COUNT**exponents).round().astype(int).tolist()


@functools.cache
def simulate_city(seed: int) -> tuple[Tensor, Tensor]:
    """Returns a synthetic building mask and the gray map of a transmitter near its center, both (256, 256)."""
    buildings = torch.from_numpy(generate_building_map(seed))
    transmitter_position = sample_points(buildings[None], 1, "constrained", seed)[0, 0]
    return buildings, simulate(buildings, transmitter_position)


def make_workload(map_count: int, k: int | None) -> Workload:
    """Returns `map_count` maps with the reading counts of `sample_point_counts(map_count, k)`."""
    cities = [simulate_city(map_index % CITY_COUNT) for map_index in range(map_count)]
    buildings, gray = map(torch.stack, zip(*cities, strict=True))
    point_counts = sample_point_counts(map_count, k)
    points = sample_points(buildings, max(point_counts))
    values = gather_points(gray, points)
    return Workload(
        buildings.float(),
        [map_points[:count] for map_points, count in zip(points.float(), point_counts, strict=True)],
        [map_values[:count] for map_values, count in zip(values, point_counts, strict=True)],
    )

"""Evaluation batches with seeded points, from an HDF5 dataset or from a RadioMapSeer directory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radioformer_fast.kernels import gather_points, sample_points
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader

if TYPE_CHECKING:  # h5py is optional
    from radioformer_fast.training.data.hdf5_dataset import Hdf5Dataset

EVALUATION_BATCH_SIZE = 16  # maps, all of one city
CITY_COLUMN = 0  # of `Hdf5Dataset.names`

type MapIndices = NDArray[np.int64]


class MapId(NamedTuple):
    """Identifies a map. In a directory, `transmitter` is the map's index among those of its city."""

    city: int
    transmitter: int


class EvaluationBatch(NamedTuple):
    """The model inputs for `n` maps of one city in one run."""

    buildings: Tensor  # (MAP_SIZE, MAP_SIZE) bool
    points: Tensor  # (n, K, 2) row and column
    values: Tensor  # (n, K) gray
    map_ids: tuple[MapId, ...] = ()
    run_index: int = 0


type LabeledBatch = tuple[EvaluationBatch, Tensor]  # with the ground truth: (n, MAP_SIZE, MAP_SIZE) gray


@dataclass(frozen=True)
class EvaluationConfig:
    """Selects the maps of an HDF5 dataset to score, and the points to sample from them."""

    sampler: str = "random"
    point_count: int = 9
    run_count: int = 5
    seed: int = 0
    split_name: str = "test"
    max_map_count: int = 0  # 0 selects the whole split

    def select_map_indices(self, dataset: Hdf5Dataset) -> MapIndices:
        """Returns at most `max_map_count` evenly spaced map indices of the split."""
        indices = dataset.get_split_indices(self.split_name)
        if not len(indices):
            raise ValueError(f"{dataset.path} has no {self.split_name} maps: choose another --part, such as all")
        return select_evenly_spaced(indices, self.max_map_count)

    def generate_batches(self, dataset: Hdf5Dataset, indices: MapIndices | None = None) -> Iterator[LabeledBatch]:
        """Yields each map of `indices` once per run. The default is `select_map_indices(dataset)`."""
        if indices is None:
            indices = self.select_map_indices(dataset)
        for city, city_indices in itertools.groupby(indices, lambda index: int(dataset.names[index, CITY_COLUMN])):
            buildings = dataset.read_buildings(city)
            for batch_indices in itertools.batched(city_indices, EVALUATION_BATCH_SIZE):
                map_ids = tuple(MapId(*dataset.names[index].tolist()) for index in batch_indices)
                targets = dataset.read_images(batch_indices) / 255
                for run_index in range(self.run_count):
                    points = torch.cat([self._sample_map_points(buildings, map_id, run_index) for map_id in map_ids])
                    values = gather_points(targets, points)
                    yield EvaluationBatch(buildings, points, values, map_ids, run_index), targets

    def count_batches(self, dataset: Hdf5Dataset, indices: MapIndices) -> int:
        """Returns the number of batches that `generate_batches` yields."""
        _, city_map_counts = np.unique(dataset.names[indices, CITY_COLUMN], return_counts=True)
        return int(np.ceil(city_map_counts / EVALUATION_BATCH_SIZE).sum()) * self.run_count

    def _sample_map_points(self, buildings: Tensor, map_id: MapId, run_index: int) -> Tensor:
        """Returns (1, K, 2) points whose seed depends only on `self.seed`, `run_index` and `map_id`."""
        seed = int(np.random.SeedSequence([self.seed, run_index, *map_id]).generate_state(1)[0])
        return sample_points(buildings[None], self.point_count, self.sampler, seed)


def select_evenly_spaced(indices: MapIndices, max_count: int) -> MapIndices:
    """Returns at most `max_count` of `indices`, or all of them if `max_count` is 0."""
    if not 0 < max_count < len(indices):
        return indices
    return indices[np.linspace(0, len(indices) - 1, max_count).astype(int)]


def generate_city_batches(
    reader: RadioMapSeerReader, cities: Iterable[int], point_count: int, sample_count: int, seed: int = 0
) -> Iterator[LabeledBatch]:
    """Yields one batch per city of a directory: `sample_count` sets of `point_count` random points.

    A city with fewer than `sample_count` maps repeats them, so that all cities have equal weight.
    """
    for city in cities:
        buildings = reader.read_buildings(city)
        city_maps = reader.read_gray_maps(city, sample_count)
        map_indices = torch.arange(sample_count) % len(city_maps)
        targets = city_maps[map_indices]
        points = sample_points(buildings.expand_as(targets), point_count, seed=seed + city)
        map_ids = tuple(MapId(city, index) for index in map_indices.tolist())
        yield EvaluationBatch(buildings, points, gather_points(targets, points), map_ids), targets

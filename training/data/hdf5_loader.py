"""Training batches from sets. A batch depends only on its seed, whether the maps are on the device or on disk."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from radioformer_fast.models.radioformer import MAP_SIZE
from radioformer_fast.training import distributed
from radioformer_fast.utils.image_ops import dilate_mask

from .augmentation import UNIFORM_COUNT, GridTransform
from .batches import Batch, BatchConfig, BatchShape, BatchSource, hash_uniforms, sample_batch_points, scale_to_indices
from .hdf5_dataset import CITY_COLUMN, Hdf5Dataset

MAX_MEMORY_FRACTION = 0.5  # of the device's available memory, for resident maps
READ_CHUNK_SIZE = 256  # maps


class MapIndex(NamedTuple):
    """The training maps of several datasets, in order. Each field is (maps,) int64; a city's maps are adjacent."""

    dataset_indices: Tensor
    row_indices: Tensor  # within the dataset
    city_indices: Tensor  # counted over all datasets

    @classmethod
    def from_datasets(cls, datasets: Sequence[Hdf5Dataset]) -> Self:
        tables = []
        for dataset_index, dataset in enumerate(datasets):
            rows = dataset.get_split_indices("train")
            if not len(rows):
                raise ValueError(f"{dataset.path} has no training maps")
            tables.append(np.stack([np.full_like(rows, dataset_index), dataset.names[rows, CITY_COLUMN], rows]))
        dataset_indices, cities, row_indices = torch.from_numpy(np.concatenate(tables, 1)).long()
        _, city_indices = torch.stack([dataset_indices, cities], 1).unique(dim=0, return_inverse=True)
        return cls(dataset_indices, row_indices, city_indices)


def select_maps(city_indices: Tensor, shape: BatchShape, seed: Tensor) -> Tensor:
    """Returns (cities, reading sets) indices: any map with equal probability, then the next of its city, cyclically."""
    first_indices = scale_to_indices(hash_uniforms(~seed, shape.city_count, 1), len(city_indices))
    starts = torch.searchsorted(city_indices, city_indices[first_indices])
    ends = torch.searchsorted(city_indices, city_indices[first_indices], right=True)
    return starts + (first_indices - starts + torch.arange(shape.set_count, device=seed.device)) % (ends - starts)


def locate_peaks(gray: Tensor) -> Tensor:
    """(n, MAP_SIZE, MAP_SIZE) -> (n, 2) fp32: the center of the rows and of the columns that hold a map's maximum."""
    maxima = torch.stack([gray.amax(2), gray.amax(1)], 1)
    is_peak = maxima == maxima.amax(2, keepdim=True)
    return (is_peak * torch.arange(MAP_SIZE, device=gray.device)).sum(2) / is_peak.sum(2)


class ResidentMaps(NamedTuple):
    """Maps in the device's memory. Sampling a batch does not involve the host, so a CUDA graph can replay it."""

    buildings: Tensor  # (cities, MAP_SIZE, MAP_SIZE) bool
    gray: Tensor  # (maps, MAP_SIZE, MAP_SIZE) uint8
    transmitters: Tensor  # (maps, 2)
    city_indices: Tensor  # (maps,) ascending, into `buildings`

    @classmethod
    def from_index(cls, datasets: Sequence[Hdf5Dataset], index: MapIndex, device: torch.device) -> Self:
        """Reads the maps that `index` lists."""
        _, city_indices, map_counts = index.city_indices.unique_consecutive(return_inverse=True, return_counts=True)
        keys = torch.stack([index.dataset_indices, index.row_indices], 1)
        first_keys = keys[map_counts.cumsum(0) - map_counts].tolist()
        buildings = torch.stack([datasets[dataset_index].read_map_buildings(row) for dataset_index, row in first_keys])
        gray = torch.empty(len(keys), MAP_SIZE, MAP_SIZE, dtype=torch.uint8, device=device)
        for chunk, chunk_keys in zip(gray.split(READ_CHUNK_SIZE), keys.split(READ_CHUNK_SIZE), strict=True):
            images = [datasets[dataset_index].read_images([row]) for dataset_index, row in chunk_keys.tolist()]
            chunk.copy_(torch.cat(images))
        return cls(buildings.to(device), gray, locate_peaks(gray), city_indices.to(device))

    @property
    def capturable(self) -> bool:
        return True

    def sample_batch(self, config: BatchConfig, k: int, seed: Tensor) -> Batch:
        return self.build_batch(select_maps(self.city_indices, config.get_shape(k), seed), config, k, seed)

    def build_batch(self, map_indices: Tensor, config: BatchConfig, k: int, seed: Tensor) -> Batch:
        """Augments the maps that `select_maps` returned, and takes `k` readings from each."""
        shape = config.get_shape(k)
        uniforms = hash_uniforms(seed, shape.city_count, 1 + UNIFORM_COUNT)
        sampler_uniforms, transform_uniforms = uniforms.split([1, UNIFORM_COUNT], 1)
        if not config.augments_stored_maps:
            transform_uniforms = torch.full_like(transform_uniforms, 0.5)
        building_transform = GridTransform.from_uniforms(transform_uniforms)
        gain_transform = building_transform.to_gain_raster()

        city_indices = self.city_indices[map_indices[:, :1]]
        buildings, has_buildings = building_transform.resample_images(self.buildings, city_indices)
        buildings = buildings[:, 0]
        gray, has_gain = gain_transform.resample_images(self.gray, map_indices[:, : shape.map_count])
        valid_mask = has_buildings & has_gain
        # Next to a wall, a pixel that is 0 in every map is inside the building.
        loss_mask = ((gray.amax(1) > 0) | ~dilate_mask(buildings)) & valid_mask

        blocked_mask = buildings | ~valid_mask
        points = sample_batch_points(blocked_mask, shape.set_count, k, config.sampler, sampler_uniforms, seed)
        rows, cols = gain_transform.map_to_source(points.flatten(1, 2)).clamp(0, MAP_SIZE - 1).view_as(points).unbind(3)
        values = self.gray[map_indices[..., None], rows, cols] / 255
        readings = torch.cat([points, values[..., None]], 3)
        transmitters = gain_transform.map_to_output(self.transmitters[map_indices])
        return Batch(buildings.float(), readings, transmitters, gray / 255, loss_mask.float())


class StreamedMaps:
    """Maps that stay on disk, and are read for each batch."""

    capturable = False

    def __init__(self, datasets: Sequence[Hdf5Dataset], device: torch.device) -> None:
        self.datasets = datasets
        self.device = device
        self.index = MapIndex.from_datasets(datasets)

    def read_maps(self, map_indices: Tensor) -> ResidentMaps:
        """map_indices: (n,) ascending, on the CPU."""
        index = MapIndex(*(field[map_indices] for field in self.index))
        return ResidentMaps.from_index(self.datasets, index, self.device)

    def sample_batch(self, config: BatchConfig, k: int, seed: Tensor) -> Batch:
        map_indices = select_maps(self.index.city_indices, config.get_shape(k), seed.cpu())
        distinct_indices, local_indices = map_indices.unique(return_inverse=True)
        return self.read_maps(distinct_indices).build_batch(local_indices.to(self.device), config, k, seed)


def open_training_maps(datasets: Sequence[Hdf5Dataset], device: torch.device) -> BatchSource:
    """The training maps: resident if they fit in MAX_MEMORY_FRACTION of the available memory, else streamed."""
    index = MapIndex.from_datasets(datasets)
    if len(index.row_indices) * MAP_SIZE * MAP_SIZE > MAX_MEMORY_FRACTION * _get_available_bytes(device):
        return StreamedMaps(datasets, device)
    return ResidentMaps.from_index(datasets, index, device)


def _get_available_bytes(device: torch.device) -> int:
    """The free memory of `device` that this process may use."""
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return free_bytes
    import psutil  # optional, like h5py

    return psutil.virtual_memory().available // distributed.get_world_size()

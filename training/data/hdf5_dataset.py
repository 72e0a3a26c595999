"""A set: radio maps and their buildings in one HDF5 file. docs/experiments.md specifies the format.

h5py is an optional dependency, so it is imported when a file is opened.
"""

import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from radioformer_fast.models.radioformer import MAP_SIZE
from radioformer_fast.utils.atomic_io import write_atomically
from radioformer_fast.utils.progress import track_progress

from .radiomapseer import CITY_COUNT, LAST_TRAINING_CITY, MAPS_PER_CITY

if TYPE_CHECKING:
    import h5py

FORMAT_KIND = "radioformer set"
FORMAT_VERSION = 1
ORIGIN_RADIOMAPSEER = "RadioMapSeer"
ORIGIN_SIMULATED = "simulated maps"
WRITE_CHUNK_SIZE = 256  # maps between flushes
MAX_LISTED_ERRORS = 20

CITY_COLUMN = 0  # of `names`; the other column holds the transmitter numbers
SPLIT_NAMES = ("train", "validation", "test")
TRAIN_SPLIT, VALIDATION_SPLIT, TEST_SPLIT = range(len(SPLIT_NAMES))
PAPER_VALIDATION_INTERVAL = 13  # one in 13 maps of the training cities
RADIOUNET_SEED = 42
RADIOUNET_VALIDATION_START = 501  # in the shuffled cities
RADIOUNET_TEST_START = 601

type BuildingsReader = Callable[[int], np.ndarray]  # city number -> (MAP_SIZE, MAP_SIZE) bool


class DatasetSpec(NamedTuple):
    """The contents of a set that is to be written."""

    origin: str
    subset: str
    names: np.ndarray  # (maps, 2) city and transmitter numbers, sorted
    read_buildings: BuildingsReader
    # Takes rows of `names` and a reader of the buildings already written. Yields, for each row, its map as
    # (MAP_SIZE, MAP_SIZE) uint8, or an error message.
    generate_maps: Callable[[np.ndarray, BuildingsReader], Iterable[np.ndarray | str]]
    settings: tuple[int, ...] | None = None  # any other values that determine the maps


def _assign_paper_splits(names: np.ndarray) -> np.ndarray:
    """The test cities are those above LAST_TRAINING_CITY. The other cities' maps are split at random."""
    cities, transmitters = names.T
    permutation = np.random.RandomState(0).permutation((LAST_TRAINING_CITY + 1) * MAPS_PER_CITY)
    ranks = permutation[(cities * MAPS_PER_CITY + transmitters) % len(permutation)]
    non_test_splits = np.where(ranks % PAPER_VALIDATION_INTERVAL == 0, VALIDATION_SPLIT, TRAIN_SPLIT)
    return np.where(cities > LAST_TRAINING_CITY, TEST_SPLIT, non_test_splits)


def _assign_radiounet_splits(names: np.ndarray) -> np.ndarray:
    """Shuffles cities 1 to 700 into 501 for training, 100 for validation and 99 for testing. City 0 is for training."""
    shuffled_cities = np.random.RandomState(RADIOUNET_SEED).permutation(CITY_COUNT - 1) + 1
    _, validation_cities, test_cities = np.split(shuffled_cities, [RADIOUNET_VALIDATION_START, RADIOUNET_TEST_START])
    cities = names[:, CITY_COLUMN]
    conditions = [np.isin(cities, validation_cities), np.isin(cities, test_cities)]
    return np.select(conditions, [VALIDATION_SPLIT, TEST_SPLIT], TRAIN_SPLIT)


SPLIT_SCHEMES = {"paper": _assign_paper_splits, "radiounet": _assign_radiounet_splits}


def assign_splits(names: np.ndarray, split_scheme: str) -> np.ndarray:
    """Returns each map's index in SPLIT_NAMES. It depends only on the row of `names`, so all subsets split alike."""
    if split_scheme not in SPLIT_SCHEMES:
        raise ValueError(f"split must be one of {', '.join(SPLIT_SCHEMES)}, not {split_scheme!r}")
    return SPLIT_SCHEMES[split_scheme](names)


def write_dataset(path: Path, spec: DatasetSpec, split_scheme: str) -> None:
    """Writes `spec` to PATH.partial, which it resumes if it exists, and renames that to `path` once it is complete."""
    splits = assign_splits(spec.names, split_scheme)
    if path.exists():
        raise ValueError(f"{path} exists: remove it, or choose another name")
    partial_path = path.with_name(path.name + ".partial")
    attributes = {"origin": spec.origin, "subset": spec.subset, "split": split_scheme}
    identity = zlib.crc32(json.dumps([attributes, spec.settings]).encode() + spec.names.tobytes())
    if not partial_path.exists():
        _create_file(partial_path, spec, splits, {**attributes, "identity": identity})

    with _open_file(partial_path, "r+") as file:
        if file.attrs["identity"] != identity:
            raise ValueError(
                f"{partial_path} was started from other images or settings: remove it, or choose another name"
            )
        error_messages = _write_pending_maps(file, spec)
    if error_messages:
        omitted_count = len(error_messages) - MAX_LISTED_ERRORS
        suffix = f"; and {omitted_count:,} more" if omitted_count > 0 else ""
        raise ValueError(
            f"{'; '.join(error_messages[:MAX_LISTED_ERRORS])}{suffix}. Replace them, and the same command resumes"
        )
    partial_path.replace(path)


def _create_file(path: Path, spec: DatasetSpec, splits: np.ndarray, attributes: dict[str, str | int]) -> None:
    """Writes everything except the maps, for which it allocates the space."""
    import h5py

    cities = np.unique(spec.names[:, CITY_COLUMN])
    with write_atomically(path) as temporary_path, h5py.File(temporary_path, "w") as file:
        file.attrs.update(attributes | {"kind": FORMAT_KIND, "version": FORMAT_VERSION})
        file["names"] = spec.names
        file["cities"] = cities
        file["parts"] = splits.astype(np.uint8)
        buildings = file.create_dataset("buildings", (len(cities), MAP_SIZE, MAP_SIZE), np.uint8)
        for city_index, city in enumerate(track_progress(cities.tolist(), "Buildings")):
            buildings[city_index] = spec.read_buildings(city)
        maps = file.create_dataset("maps", (len(splits), MAP_SIZE, MAP_SIZE), np.uint8, fill_time="never")
        maps[-1] = 0  # allocates all maps now, so that an interrupted write can corrupt only its own pixels
        file["done"] = np.zeros(len(splits), bool)


def _write_pending_maps(file: "h5py.File", spec: DatasetSpec) -> list[str]:
    """Writes the maps whose "done" flag is not set. Returns the error messages of those that `spec` cannot provide."""
    cities = file["cities"][:]
    stored_maps = file["maps"]
    done_mask = file["done"][:]
    pending_indices = np.flatnonzero(~done_mask)

    def read_stored_buildings(city: int) -> np.ndarray:
        return file["buildings"][cities.searchsorted(city)] > 0

    error_messages = []
    for start in track_progress(range(0, len(pending_indices), WRITE_CHUNK_SIZE), "Maps"):
        chunk_indices = pending_indices[start : start + WRITE_CHUNK_SIZE]
        results = spec.generate_maps(spec.names[chunk_indices], read_stored_buildings)
        for map_index, result in zip(chunk_indices.tolist(), results, strict=True):
            if isinstance(result, str):
                error_messages.append(result)
            else:
                stored_maps[map_index] = result
                done_mask[map_index] = True
        file.flush()  # the maps must reach the disk before their flags
        file["done"][:] = done_mask
        file.flush()
    return error_messages


def _open_file(path: Path, mode: str) -> "h5py.File":
    """Opens a set and checks its format. In `mode` "r" it must be complete."""
    import h5py

    try:
        file = h5py.File(path, mode)
    except OSError as error:
        raise ValueError(f"cannot open {path} as a set made by `radioformer data`: {error}") from error
    if file.attrs.get("kind") != FORMAT_KIND:
        reason = "is not a set made by `radioformer data`"
    elif file.attrs["version"] != FORMAT_VERSION:
        reason = f"has set format {file.attrs['version']}, and this release reads {FORMAT_VERSION}: upgrade it"
    elif mode == "r" and not file["done"][:].all():
        reason = "is not finished: run its `radioformer data` command again"
    else:
        return file
    file.close()
    raise ValueError(f"{path} {reason}")


class Hdf5Dataset:
    """An open set, which reads images on demand.

    names: (maps, 2) city and transmitter numbers, sorted.
    cities: the distinct city numbers, sorted.
    identity: a checksum of the settings that the set was written with.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = _open_file(path, "r")
        self.origin: str = self.file.attrs["origin"]
        self.subset: str = self.file.attrs["subset"]
        self.split_scheme: str = self.file.attrs["split"]
        self.identity = int(self.file.attrs["identity"])
        self.names: np.ndarray = self.file["names"][:]
        self.cities: np.ndarray = self.file["cities"][:]
        self._splits: np.ndarray = self.file["parts"][:]
        self._buildings = self.file["buildings"]
        self._maps = self.file["maps"]

    def get_split_indices(self, split_name: str) -> np.ndarray:
        """Returns the indices of the maps in one of SPLIT_NAMES, or in "all"."""
        if split_name == "all":
            return np.arange(len(self._splits))
        if split_name not in SPLIT_NAMES:
            raise ValueError(f"part must be one of {', '.join(SPLIT_NAMES)}, all, not {split_name!r}")
        return np.flatnonzero(self._splits == SPLIT_NAMES.index(split_name))

    def get_training_cities(self) -> list[int]:
        """Returns the numbers of the cities that have a training map."""
        return np.unique(self.names[self.get_split_indices("train"), CITY_COLUMN]).tolist()

    def read_buildings(self, city: int) -> Tensor:
        """Returns (MAP_SIZE, MAP_SIZE) bool."""
        return torch.from_numpy(self._buildings[self.cities.searchsorted(city)]) > 0

    def read_map_buildings(self, map_index: int) -> Tensor:
        """Returns the buildings of the city of one map."""
        return self.read_buildings(self.names[map_index, CITY_COLUMN])

    def read_images(self, map_indices: Iterable[int]) -> Tensor:
        """Returns (n, MAP_SIZE, MAP_SIZE) uint8."""
        return torch.from_numpy(np.stack([self._maps[map_index] for map_index in map_indices]))

    def read_gray_maps(self, city: int, max_map_count: int | None = None) -> Tensor:
        """Returns the first `max_map_count` maps of `city`, (n, MAP_SIZE, MAP_SIZE) in 0..1."""
        return self.read_images(np.flatnonzero(self.names[:, CITY_COLUMN] == city)[:max_map_count]) / 255

"""Reads RadioMapSeer's layout from a directory or a zip file.

The layout is png/buildings_complete/{city}.png and gain/{subset}/{city}_{transmitter}.png, below any common prefix.
"""

import io
import re
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from radioformer_fast.models.radioformer import MAP_SIZE

CITY_COUNT = 701
MAPS_PER_CITY = 80  # in the DPM and IRT2 subsets
LAST_TRAINING_CITY = 550  # the paper tests on the cities with higher numbers
BUILDINGS_DIRECTORY = "png/buildings_complete"
BUILDINGS_PATH_PATTERN = re.compile(rf"(|.*/){BUILDINGS_DIRECTORY}/\d+\.png")
CITY_FILE_PATTERN = re.compile(r"(\d+)\.png")
GAIN_FILE_PATTERN = re.compile(r"(0|[1-9]\d*)_(0|[1-9]\d*)\.png")


class _DirectoryStorage:
    """The files below `path`, by relative POSIX name."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def find_roots(self) -> set[str]:
        if (self.path / BUILDINGS_DIRECTORY).is_dir():  # saves a walk over 400,000 files
            return _match_roots([f"{BUILDINGS_DIRECTORY}/{name}" for name in self.list_files(BUILDINGS_DIRECTORY)])
        names = []
        for directory, _, file_names in self.path.walk(follow_symlinks=True):
            prefix = directory.relative_to(self.path).as_posix()
            names += [f"{prefix}/{file_name}" for file_name in file_names]
        return _match_roots(names)

    def list_files(self, directory: str) -> list[str]:
        return [path.name for path in (self.path / directory).glob("*")]

    def read_bytes(self, name: str) -> bytes:
        return (self.path / name).read_bytes()


class _ZipStorage:
    """The members of the zip file at `path`, with the methods of `_DirectoryStorage`."""

    def __init__(self, path: Path) -> None:
        try:
            self.archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{path} is neither a directory nor a complete zip file") from error

    def find_roots(self) -> set[str]:
        return _match_roots(self.archive.namelist())

    def list_files(self, directory: str) -> list[str]:
        split_names = (name.rpartition("/") for name in self.archive.namelist())
        return [file_name for parent, _, file_name in split_names if parent == directory]

    def read_bytes(self, name: str) -> bytes:
        return self.archive.read(name)


def _match_roots(names: list[str]) -> set[str]:
    """The prefixes of the building maps among `names`. Each is empty or ends with a slash."""
    return {match[1] for match in map(BUILDINGS_PATH_PATTERN.fullmatch, names) if match}


class RadioMapSeerReader:
    """The building maps of `path`, a directory or a zip file, and the gain maps of one `subset`.

    cities: the numbers of all cities that have a building map.
    transmitters: for each city that has gain maps, their transmitter numbers, in the order of the file names.
    training_cities: those to simulate on. They never include the paper's test cities.
    scoring_cities: those with gain maps that are not trained on. If few cities have gain maps, these are all of them.
    folds: two alternating halves of `scoring_cities`.
    """

    def __init__(self, path: Path, subset: str = "DPM") -> None:
        self.path = path
        self.subset = subset
        self._storage = _DirectoryStorage(path) if path.is_dir() else _ZipStorage(path)
        roots = self._storage.find_roots()
        if not roots:
            raise ValueError(f"{path} has no building maps: expected {BUILDINGS_DIRECTORY}/0.png and so on")
        if len(roots) > 1:
            raise ValueError(f"{path} must hold one {BUILDINGS_DIRECTORY}/ directory, but it holds {len(roots)}")
        self._root = roots.pop()

        self.cities = sorted(int(match[1]) for match in self._match_files(BUILDINGS_DIRECTORY, CITY_FILE_PATTERN))
        self.transmitters: dict[int, list[int]] = {}
        for match in self._match_files(f"gain/{subset}", GAIN_FILE_PATTERN):
            self.transmitters.setdefault(int(match[1]), []).append(int(match[2]))

        non_test_cities = [city for city in self.cities if city <= LAST_TRAINING_CITY]
        cities_without_maps = [city for city in non_test_cities if city not in self.transmitters]
        has_few_maps = 2 * len(cities_without_maps) >= len(non_test_cities)
        self.training_cities = cities_without_maps if has_few_maps else non_test_cities
        self.scoring_cities = sorted(set(self.cities).intersection(self.transmitters).difference(self.training_cities))
        self.folds = (self.scoring_cities[::2], self.scoring_cities[1::2])

    def get_gain_name(self, city: int, transmitter: int) -> str:
        return f"gain/{self.subset}/{city}_{transmitter}.png"

    def has_file(self, name: str) -> bool:
        """name: relative to the layout's root."""
        path = PurePosixPath(name)
        return path.name in self._storage.list_files(f"{self._root}{path.parent}")

    def read_image(self, name: str) -> Tensor:
        """Returns (MAP_SIZE, MAP_SIZE) uint8 from the PNG file `name`, which is relative to the layout's root."""
        try:
            data = self._storage.read_bytes(self._root + name)
        except (OSError, KeyError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{name} is damaged or missing ({error})") from error
        return read_image(io.BytesIO(data), name)

    def read_buildings(self, city: int) -> Tensor:
        """Returns (MAP_SIZE, MAP_SIZE) bool."""
        return self.read_image(get_buildings_name(city)) > 0

    def read_transmitters(self, city: int) -> list[list[int]]:
        """Returns the transmitter's row and col for each map of `read_gray_maps(city)`."""
        names = (f"png/antennas/{city}_{transmitter}.png" for transmitter in self.transmitters[city])
        return [self.read_image(name).nonzero()[0].tolist() for name in names]

    def read_gray_maps(self, city: int, max_map_count: int | None = None) -> Tensor:
        """Returns the first `max_map_count` gain maps of `city`, (n, MAP_SIZE, MAP_SIZE) in 0..1."""
        names = (self.get_gain_name(city, transmitter) for transmitter in self.transmitters[city][:max_map_count])
        return torch.stack([self.read_image(name) for name in names]) / 255

    def _match_files(self, directory: str, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        file_names = sorted(self._storage.list_files(self._root + directory))
        return [match for match in map(pattern.fullmatch, file_names) if match]


def get_buildings_name(city: int) -> str:
    return f"{BUILDINGS_DIRECTORY}/{city}.png"


def read_image(file: Path | BinaryIO, name: str | None = None) -> Tensor:
    """Returns (MAP_SIZE, MAP_SIZE) uint8 from a PNG file. `name` replaces `file` in the error message."""
    try:
        with Image.open(file, formats=["PNG"]) as image:
            if image.size != (MAP_SIZE, MAP_SIZE) or image.mode.startswith("I"):
                actual_format = f"{image.height}×{image.width} in mode {image.mode}"
                raise ValueError(f"expected {MAP_SIZE}×{MAP_SIZE} pixels of 8 bits, not {actual_format}")
            return torch.from_numpy(np.array(image.convert("L")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{name or file} is damaged or missing ({error})") from error


def compute_city_checksum(buildings: Tensor) -> int:
    """The CRC-32 of a building mask, which identifies a city independently of its number."""
    return zlib.crc32(np.packbits(buildings.numpy()).data)

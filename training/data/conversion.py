"""Builds the `DatasetSpec` of a set, from a RadioMapSeer directory or zip file, or from simulated maps."""

import warnings
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.inference.simulation import simulate
from radioformer_fast.kernels import sample_points

from .hdf5_dataset import ORIGIN_RADIOMAPSEER, ORIGIN_SIMULATED, BuildingsReader, DatasetSpec
from .radiomapseer import (
    CITY_COUNT,
    LAST_TRAINING_CITY,
    MAPS_PER_CITY,
    RadioMapSeerReader,
    get_buildings_name,
)
from .simulated_dataset import TRANSMITTER_REGION

SUBSETS = ("DPM", "IRT2", "IRT4", "carsDPM", "carsIRT2", "carsIRT4")
IRT4_MAPS_PER_CITY = 2
ORIGIN_PARTIAL = "a part of RadioMapSeer"
ORIGIN_OTHER = "other maps in RadioMapSeer's layout"
# The CRC-32 of the pixels of two of RadioMapSeer's files. The building map's pixels are bool, and the gain map's uint8.
BUILDINGS_CHECKSUM = 3535087195  # of city 0
GAIN_CHECKSUM = 2965694671
GAIN_CHECKSUM_NAME = "gain/DPM/0_0.png"
MAX_LISTED_NAMES = 10

# Simulated subsets differ only in their building height, in meters. They do not model ray tracing.
SIMULATED_HEIGHTS = {"DPM": 25.0, "IRT2": 16.0, "IRT4": 12.0}
MAX_SIMULATED_TRANSMITTER_COUNT = 1000


def build_converted_spec(source: Path, subset: str) -> DatasetSpec:
    """The spec of all maps of `subset` in `source`, a directory or zip file. It warns of missing maps."""
    if subset not in SUBSETS:
        raise ValueError(f"subset must be one of {', '.join(SUBSETS)}, not {subset!r}")
    reader = RadioMapSeerReader(source, subset)
    names = sorted((city, transmitter) for city, numbers in reader.transmitters.items() for transmitter in numbers)
    if not names:
        raise ValueError(f"{source} has no maps such as {reader.get_gain_name(0, 0)}")
    _check_for_missing_files(reader, names)

    def read_buildings(city: int) -> np.ndarray:
        return reader.read_buildings(city).numpy()

    def read_map(name: np.ndarray) -> np.ndarray | str:
        try:
            return reader.read_image(reader.get_gain_name(*name)).numpy()
        except ValueError as error:
            return str(error)

    def read_maps(chunk_names: np.ndarray, _read_stored_buildings: BuildingsReader) -> list[np.ndarray | str]:
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            return list(executor.map(read_map, chunk_names))

    return DatasetSpec(_identify_origin(reader, len(names)), subset, np.array(names), read_buildings, read_maps)


def _check_for_missing_files(reader: RadioMapSeerReader, names: list[tuple[int, int]]) -> None:
    """Raises if a map in `names` has no building map, and warns of the gain maps that a complete subset would add."""
    missing_cities = sorted(reader.transmitters.keys() - set(reader.cities))
    if missing_cities:
        missing_names = [get_buildings_name(city) for city in missing_cities]
        raise ValueError(f"{reader.path} has maps whose buildings are missing: {_format_names(missing_names)}")
    transmitter_count = min(max(transmitter for _, transmitter in names) + 1, MAPS_PER_CITY)
    expected_names = {(city, transmitter) for city in reader.cities for transmitter in range(transmitter_count)}
    missing_names = [reader.get_gain_name(*name) for name in sorted(expected_names.difference(names))]
    if missing_names:
        warnings.warn(f"missing, and left out of the set: {_format_names(missing_names)}", stacklevel=3)


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _identify_origin(reader: RadioMapSeerReader, map_count: int) -> str:
    if not _has_radiomapseer_checksums(reader):
        return ORIGIN_OTHER
    maps_per_city = IRT4_MAPS_PER_CITY if "IRT4" in reader.subset else MAPS_PER_CITY
    return ORIGIN_RADIOMAPSEER if map_count == CITY_COUNT * maps_per_city else ORIGIN_PARTIAL


def _has_radiomapseer_checksums(reader: RadioMapSeerReader) -> bool:
    """Whether at least one of the two reference files is present, and each that is present has its checksum."""
    matches = []
    try:
        if 0 in reader.cities:
            matches.append(zlib.crc32(reader.read_buildings(0).numpy().tobytes()) == BUILDINGS_CHECKSUM)
        if reader.has_file(GAIN_CHECKSUM_NAME):
            matches.append(zlib.crc32(reader.read_image(GAIN_CHECKSUM_NAME).numpy().tobytes()) == GAIN_CHECKSUM)
    except ValueError:
        return False
    return bool(matches) and all(matches)


def build_simulated_spec(
    source: Path | None, subset: str, city_count: int, transmitter_count: int, seed: int
) -> DatasetSpec:
    """The spec of `transmitter_count` simulated maps in each of `city_count` cities.

    source: a RadioMapSeer directory or zip file that provides the building maps, or None for synthetic ones.
    """
    if subset not in SIMULATED_HEIGHTS:
        raise ValueError(f"to simulate, subset must be one of {', '.join(SIMULATED_HEIGHTS)}, not {subset!r}")
    if not 1 <= city_count <= CITY_COUNT:
        raise ValueError(f"cities must be from 1 to {CITY_COUNT}, not {city_count}")
    if not 1 <= transmitter_count <= MAX_SIMULATED_TRANSMITTER_COUNT:
        raise ValueError(f"transmitters must be from 1 to {MAX_SIMULATED_TRANSMITTER_COUNT:,}, not {transmitter_count}")
    reader = None if source is None else RadioMapSeerReader(source)
    cities = _select_simulated_cities(reader, city_count)
    names = np.stack(np.meshgrid(cities, np.arange(transmitter_count), indexing="ij"), -1).reshape(-1, 2)

    def read_buildings(city: int) -> np.ndarray:
        if reader is None:
            return generate_building_map(seed * CITY_COUNT + city)
        return reader.read_buildings(city).numpy()

    def simulate_maps(chunk_names: np.ndarray, read_stored_buildings: BuildingsReader) -> Iterator[np.ndarray]:
        chunk_cities, chunk_transmitters = chunk_names.T
        for city in np.unique(chunk_cities).tolist():
            buildings = torch.from_numpy(read_stored_buildings(city))
            city_seed = seed * CITY_COUNT + city
            positions = sample_points(buildings[None], transmitter_count, "constrained", city_seed, TRANSMITTER_REGION)
            chunk_positions = positions[0][chunk_transmitters[chunk_cities == city]]
            gray = simulate(buildings, chunk_positions, building_height=SIMULATED_HEIGHTS[subset])
            yield from (gray * 255).round().byte().numpy()

    return DatasetSpec(ORIGIN_SIMULATED, subset, names, read_buildings, simulate_maps, (seed, reader is None))


def _select_simulated_cities(reader: RadioMapSeerReader | None, city_count: int) -> np.ndarray:
    """At most `city_count` evenly spaced city numbers. A reader's non-test scoring cities are excluded."""
    if reader is None:
        candidates = list(range(CITY_COUNT))
    else:
        candidates = reader.training_cities + [city for city in reader.cities if city > LAST_TRAINING_CITY]
    indices = np.linspace(0, len(candidates) - 1, min(city_count, len(candidates))).round().astype(int)
    return np.array(candidates)[indices]

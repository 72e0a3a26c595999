"""The wall time and peak memory of `radioformer estimate` on synthetic logs that cover 2×2 km."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

ROW_COUNTS = (100_000, 1_000_000)
ORIGIN_DEGREES = np.array([11.6, 48.1])  # longitude and latitude of the south-west corner
DEGREES_PER_METER = np.array([1 / 74_470, 1 / 111_200])
AREA_SIZE_METERS = 2000
BUILDING_COUNT = 3000
BUILDING_SIZE_METERS = 18
TRANSMITTER_POSITION_METERS = np.array([700, 700])
FADING_STD_DB = 6
ESTIMATE_ARGUMENTS = ("estimate", "log.csv", "--buildings", "buildings.geojson", "-o", "map.tif")


def time_large_logs(row_counts: Sequence[int] = ROW_COUNTS) -> None:
    """Runs the command on a log of each size, and prints its report, wall time and peak resident memory."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        _write_footprints(directory / "buildings.geojson", rng)
        for row_count in row_counts:
            _write_log(directory / "log.csv", row_count, rng)
            start_time = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-m", "radioformer_fast", *ESTIMATE_ARGUMENTS], cwd=directory)
            _, wait_status, usage = os.wait4(process.pid, 0)  # unlike `Popen.wait`, this gives the peak memory
            seconds = time.perf_counter() - start_time
            process.returncode = os.waitstatus_to_exitcode(wait_status)
            if process.returncode:
                raise RuntimeError(f"`radioformer estimate` exited with status {process.returncode}")
            print(f"{row_count:,} rows: {seconds:.1f} s, {usage.ru_maxrss / 1e6:.1f} GB\n")


def _convert_to_degrees(positions_meters: NDArray[np.float64]) -> NDArray[np.float64]:
    return ORIGIN_DEGREES + positions_meters * DEGREES_PER_METER


def _write_footprints(path: Path, rng: np.random.Generator) -> None:
    corners = rng.uniform(0, AREA_SIZE_METERS, (BUILDING_COUNT, 2))
    west, south = _convert_to_degrees(corners).T
    east, north = _convert_to_degrees(corners + BUILDING_SIZE_METERS).T
    geometries = shapely.to_geojson(shapely.box(west, south, east, north))
    features = [{"type": "Feature", "properties": {}, "geometry": json.loads(geometry)} for geometry in geometries]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def _write_log(path: Path, row_count: int, rng: np.random.Generator) -> None:
    """Writes one cell's readings, from a log-distance path-loss model with log-normal fading."""
    positions = rng.uniform(0, AREA_SIZE_METERS, (row_count, 2))
    distances = np.hypot(*(positions - TRANSMITTER_POSITION_METERS).T)
    rsrp = -25 - 30 * np.log10(distances + 20) + rng.normal(0, FADING_STD_DB, row_count)
    longitudes, latitudes = _convert_to_degrees(positions).round(7).T
    pd.DataFrame({"PCI": 7, "lat": latitudes, "lon": longitudes, "rsrp": rsrp.round()}).to_csv(path)

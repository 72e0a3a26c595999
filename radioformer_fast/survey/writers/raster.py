"""A coverage map as a GeoTIFF."""

import math
from typing import NamedTuple

import numpy as np
from rasterio.io import MemoryFile

from radioformer_fast.survey.coverage import BestServerCoverage, CoverageData
from radioformer_fast.utils.array_types import FloatArray

from .report import escape_unprintable

FLOATING_POINT_PREDICTOR = 3  # the TIFF predictor that improves the compression of floating-point samples
SERVER_BAND_NUMBER = 4  # 1-based


class _Band(NamedTuple):
    description: str
    unit: str
    values: FloatArray


def encode_geotiff(coverage: CoverageData) -> bytes:
    """An fp32 GeoTIFF in the grid's projection, with NaN as the nodata value."""
    bands = _list_bands(coverage)
    height, width = coverage.grid.shape
    with MemoryFile() as memory_file:
        with memory_file.open(
            driver="GTiff",
            height=height,
            width=width,
            count=len(bands),
            crs=coverage.grid.projection.crs,
            transform=coverage.grid.transform,
            dtype="float32",
            nodata=math.nan,
            compress="deflate",
            predictor=FLOATING_POINT_PREDICTOR,
        ) as dataset:
            dataset.write(np.stack([band.values for band in bands]))
            dataset.descriptions = [band.description for band in bands]
            dataset.units = [band.unit for band in bands]
            dataset.update_tags(TITLE=escape_unprintable(coverage.title))
            if isinstance(coverage, BestServerCoverage):
                tags = {f"SERVER_{number}": escape_unprintable(label) for number, label in enumerate(coverage.maps, 1)}
                dataset.update_tags(SERVER_BAND_NUMBER, **tags)
        return bytes(memory_file.read())


def _list_bands(coverage: CoverageData) -> list[_Band]:
    bands = [
        _Band("signal (dBm)", "dBm", coverage.values),
        _Band("standard deviation (dB)", "dB", coverage.std),
        _Band("distance to the nearest reading (m)", "m", coverage.distance),
    ]
    if isinstance(coverage, BestServerCoverage):
        bands.append(_Band("best server", "", coverage.server))
    return bands

"""The immutable data of a survey's result. results.py adds the methods that call the writers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from radioformer_fast.inference.guided_engine import SingleEstimate
from radioformer_fast.kernels.ops.selection import snap_to_pixels
from radioformer_fast.physics.active_sampling import BatchPosterior
from radioformer_fast.utils.array_types import BoolArray, FloatArray, IntArray, NumericArray

from .binning import BinnedReadings
from .cross_validation import CrossValidationResult, LazyCrossValidation
from .grid import Grid
from .readers.footprints import Footprints

DEFAULT_THRESHOLD_DBM = -100.0
DEFAULT_SUGGESTION_COUNT = 5


def find_free_pixels(building_mask: BoolArray, coordinates: FloatArray) -> IntArray:
    """(n,) flat indices of the pixels outside buildings that are nearest to (n, 2) pixel coordinates."""
    snapped = snap_to_pixels(torch.from_numpy(building_mask)[None], torch.from_numpy(coordinates.astype(float))[None])
    return snapped.nearest_free[0].numpy()


def _mask_buildings(raster: NumericArray, footprints: Footprints) -> FloatArray:
    """`raster` in fp32, with NaN inside buildings."""
    return np.where(footprints.building_mask, np.nan, raster).astype(np.float32)


class Provenance(NamedTuple):
    """How the log's rows became the inputs of one cell's estimate."""

    row_count: int  # the rows used
    censored_count: int  # of those, the rows with no coverage, or at or below the floor
    floor_dbm: float | None
    dropped_counts: dict[str, int]  # rows, by reason
    bins: BinnedReadings
    receiver_offsets: dict[str, float]  # dB, by receiver
    is_transmitter_known: bool


@dataclass(frozen=True, eq=False, repr=False)
class CoverageData:
    """Rasters are (H, W) fp32 with north up, and NaN inside buildings."""

    title: str
    grid: Grid
    footprints: Footprints
    values: FloatArray  # dBm
    std: FloatArray  # dB
    distance: FloatArray  # meters to the nearest reading
    unit: ClassVar[str] = "dBm"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.title!r}, {self.grid.shape} pixels of {self.grid.pixel_size:g} m>"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NumericArray:
        return np.asarray(self.values, dtype, copy=copy)

    @overload
    def at(self, *, lat: float, lon: float) -> float: ...
    @overload
    def at(self, *, lat: ArrayLike, lon: ArrayLike) -> FloatArray: ...
    def at(self, *, lat: ArrayLike, lon: ArrayLike) -> float | FloatArray:
        """The signal in dBm at `lat` and `lon`, which are in degrees and are broadcast together.

        A position inside a building gets the value of the nearest free pixel, and one outside the map gets NaN.
        """
        return self._sample_raster(self.values, lat, lon)

    @overload
    def std_at(self, *, lat: float, lon: float) -> float: ...
    @overload
    def std_at(self, *, lat: ArrayLike, lon: ArrayLike) -> FloatArray: ...
    def std_at(self, *, lat: ArrayLike, lon: ArrayLike) -> float | FloatArray:
        """The standard deviation in dB, sampled as in `at`."""
        return self._sample_raster(self.std, lat, lon)

    def _sample_raster(self, raster: FloatArray, lat: ArrayLike, lon: ArrayLike) -> float | FloatArray:
        latitudes, longitudes = np.broadcast_arrays(np.asarray(lat, float), np.asarray(lon, float))
        coordinates = self.grid.to_pixels(latitudes.ravel(), longitudes.ravel())
        inside_mask = self.grid.contains_points(coordinates)
        samples = np.full(len(coordinates), np.nan)
        samples[inside_mask] = raster.take(find_free_pixels(self.footprints.building_mask, coordinates[inside_mask]))
        return samples.reshape(latitudes.shape) if latitudes.ndim else float(samples[0])

    def compute_fraction_above(self, threshold: float = DEFAULT_THRESHOLD_DBM) -> float:
        """The fraction of the pixels outside buildings whose signal is at least `threshold` dBm."""
        return float(np.mean(self.values[~self.footprints.building_mask] >= threshold))

    def list_cells(self) -> list["CellCoverage"]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class CellCoverage(CoverageData):
    transmitter: tuple[float, float]  # latitude, longitude
    transmitter_pixel: tuple[float, float]  # row, col
    provenance: Provenance
    _posterior: BatchPosterior
    _cross_validation: LazyCrossValidation

    @classmethod
    def from_estimate(
        cls,
        title: str,
        grid: Grid,
        footprints: Footprints,
        estimate: SingleEstimate,
        distance: FloatArray,
        provenance: Provenance,
        cross_validation: LazyCrossValidation,
    ) -> Self:
        transmitters = estimate.posterior.compute_transmitters()
        row, col = transmitters[0].tolist()
        lat, lon = grid.to_degrees(transmitters)[0].tolist()
        return cls(
            title=title,
            grid=grid,
            footprints=footprints,
            values=_mask_buildings(estimate.signal_db, footprints),
            std=_mask_buildings(estimate.std, footprints),
            distance=_mask_buildings(distance, footprints),
            transmitter=(lat, lon),
            transmitter_pixel=(row, col),
            provenance=provenance,
            _posterior=estimate.posterior,
            _cross_validation=cross_validation,
        )

    def list_cells(self) -> list["CellCoverage"]:
        return [self]

    def suggest(self, n: int = 1) -> FloatArray:
        """(n, 2) latitude and longitude of the outdoor positions whose readings would reduce the error most, ranked."""
        return self.grid.to_degrees(self._posterior.suggest_pixels(n))

    def suggest_pixels(self, max_count: int) -> IntArray:
        """Like `suggest`, but as row and col, and limited to the number of candidate pixels."""
        return self._posterior.suggest_pixels(min(max_count, self._posterior.count_candidates()))

    def cross_validate(self) -> CrossValidationResult | None:
        """Computed on the first call. None with fewer than five bins of readings."""
        return self._cross_validation.get_result()


@dataclass(frozen=True, eq=False, repr=False)
class BestServerCoverage(CoverageData):
    """At each pixel, `values`, `std` and `distance` are those of the cell with the strongest signal."""

    maps: Mapping[str, CellCoverage]  # by label
    server: FloatArray  # the strongest cell's 1-based index in `maps`
    dropped_counts: dict[str, int] = field(default_factory=dict)  # the rows that belong to no cell's map, by reason

    @classmethod
    def from_cells(cls, maps: Mapping[str, CellCoverage], column_name: str, dropped_counts: Mapping[str, int]) -> Self:
        """maps: on one grid. column_name: the log column whose labels identify the cells."""
        cells = list(maps.values())
        best_indices = np.argmax([cell.values for cell in cells], 0)

        def select_best(rasters: list[FloatArray]) -> FloatArray:
            return np.take_along_axis(np.array(rasters), best_indices[None], 0)[0]

        return cls(
            title=f"Best server by {column_name}",
            grid=cells[0].grid,
            footprints=cells[0].footprints,
            values=select_best([cell.values for cell in cells]),
            std=select_best([cell.std for cell in cells]),
            distance=select_best([cell.distance for cell in cells]),
            maps=dict(maps),
            server=_mask_buildings(best_indices + 1, cells[0].footprints),
            dropped_counts=dict(dropped_counts),
        )

    def list_cells(self) -> list[CellCoverage]:
        return list(self.maps.values())

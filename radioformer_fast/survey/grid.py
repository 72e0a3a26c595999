"""Georeferencing: geographic bounds, the map projection, and the pixel grid."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pyproj import Proj, Transformer
from rasterio.transform import Affine
from scipy.ndimage import distance_transform_edt

from radioformer_fast.data.validation import MAX_SIDE_AND_AREA, validate_map_size
from radioformer_fast.utils.array_types import BoolArray, FloatArray, IntArray

type Float64Array = NDArray[np.float64]  # coordinates need double precision

WGS84_CRS = "EPSG:4326"
EARTH_RADIUS_M = 6371e3
UTM_LATITUDE_RANGE = (-80, 84)  # degrees
POLAR_ZONE = 61  # the EPSG codes of the polar stereographic projections follow those of the 60 UTM zones
NORTH_EPSG_BASE = 32600
SOUTH_EPSG_BASE = 32700

# The default pixel size is the smallest of these that gives at most MAX_DEFAULT_MAP_SIZE pixels per side.
PIXEL_SIZES_M = (0.25, 0.5, 1, 2, 3, 4, 5, 8, 10, 15, 20, 30, 50, 100, 200)
MAX_DEFAULT_MAP_SIZE = 700
MARGIN_FRACTION = 0.15  # of the readings' extent, on each side
MIN_MARGIN_M = 20.0
BOUNDS_MARGIN_M = 0.01  # keeps a reading on the edge of the bounds inside the grid
BOUNDS_EDGE_SAMPLE_COUNT = 9  # parallels are curved in the projection, so the corners alone do not give the extent
MAX_EXTENT_M = 100_000.0


def compute_median_longitude(lon: Float64Array) -> float:
    """A circular median in degrees, which is also correct across the antimeridian."""
    radians = np.radians(lon)
    return float(np.degrees(np.arctan2(np.median(np.sin(radians)), np.median(np.cos(radians)))))


class Bounds(NamedTuple):
    """A bounding box in degrees. Across the antimeridian, `west` is greater than `east`."""

    west: float
    south: float
    east: float
    north: float

    @classmethod
    def from_sequence(cls, bounds: ArrayLike) -> Self:
        """Validates a user's (west, south, east, north)."""
        degrees = np.asarray(bounds, float)
        message = f"bounds must be west, south, east, north in degrees, not {degrees.tolist()}"
        if degrees.shape != (4,) or not (np.abs(degrees) <= [180, 90, 180, 90]).all():
            raise ValueError(message)
        west, south, east, north = degrees.tolist()
        if south >= north:
            raise ValueError(message)
        if not 0 < (east - west) % 360 < 180:
            raise ValueError(f"bounds must be west, south, east, north, but {west:g} is not west of {east:g}")
        return cls(west, south, east, north)

    @classmethod
    def from_points(cls, lat: Float64Array, lon: Float64Array, padding: float = 2e-4) -> Self:
        """The bounding box of the points, extended by `padding` degrees on each side."""
        unwrapped_lon = (lon - compute_median_longitude(lon) + 180) % 360
        west = lon[unwrapped_lon.argmin()]
        east = lon[unwrapped_lon.argmax()]
        return cls(west - padding, lat.min() - padding, east + padding, lat.max() + padding)

    @property
    def longitude_span(self) -> float:
        return (self.east - self.west) % 360

    def contains_points(self, lat: Float64Array, lon: Float64Array) -> BoolArray:
        return (lat >= self.south) & (lat <= self.north) & ((lon - self.west) % 360 <= self.longitude_span)

    def sample_edges(self) -> tuple[Float64Array, Float64Array]:
        """Latitudes and longitudes of evenly spaced points on the southern and northern edges."""
        lon = self.west + np.linspace(0, self.longitude_span, BOUNDS_EDGE_SAMPLE_COUNT)
        return np.repeat([self.south, self.north], len(lon)), np.tile(lon, 2)

    def __str__(self) -> str:
        """In the syntax of --bounds."""
        return ",".join(f"{degrees:.4f}" for degrees in self)


class Projection:
    """The UTM zone that contains a center point, or the polar stereographic projection outside the zones."""

    def __init__(self, lat: float, lon: float) -> None:
        min_lat, max_lat = UTM_LATITUDE_RANGE
        zone = int((lon + 180) % 360 // 6) + 1 if min_lat <= lat <= max_lat else POLAR_ZONE
        self.center = (lat, lon)
        self.crs = f"EPSG:{(NORTH_EPSG_BASE if lat >= 0 else SOUTH_EPSG_BASE) + zone}"
        self._transformer = Transformer.from_crs(WGS84_CRS, self.crs, always_xy=True)

    @classmethod
    def from_points(cls, lat: Float64Array, lon: Float64Array) -> Self:
        return cls(float(np.median(lat)), compute_median_longitude(lon))

    def project_points(self, lat: Float64Array, lon: Float64Array) -> Float64Array:
        """(n, 2) easting and northing in meters."""
        return np.column_stack(self._transformer.transform(lon, lat))

    def unproject_points(self, easting: Float64Array, northing: Float64Array) -> Float64Array:
        """(n, 2) latitude and longitude."""
        lon, lat = self._transformer.transform(easting, northing, direction="INVERSE")
        return np.column_stack([lat, lon])

    def project_azimuthal(self, lat: Float64Array, lon: Float64Array) -> Float64Array:
        """(n, 2) meters east and north of the center. Unlike UTM coordinates, these are finite everywhere."""
        center_lat, center_lon = self.center
        projection = Proj(proj="aeqd", lat_0=center_lat, lon_0=center_lon, R=EARTH_RADIUS_M)
        return np.column_stack(projection(lon, lat))


@dataclass(frozen=True)
class Grid:
    """A north-up pixel grid. Pixel coordinates are (row, col), and are integers at pixel centers."""

    projection: Projection
    left: float  # easting of the western edge, in meters
    top: float  # northing of the northern edge, in meters
    pixel_size: float  # meters
    shape: tuple[int, int]  # (H, W)

    @classmethod
    def from_points(cls, lat: Float64Array, lon: Float64Array, bounds: Bounds | None, pixel_size: float | None) -> Self:
        """Covers `bounds` if provided, and otherwise the points with a margin. pixel_size: None for the default."""
        if bounds is not None:
            lat, lon = bounds.sample_edges()
        projection = Projection.from_points(lat, lon)
        positions = projection.project_points(lat, lon)
        extent = float(np.ptp(positions, axis=0).max())
        if not extent <= MAX_EXTENT_M:  # also true for NaN
            raise ValueError(
                f"the area {Bounds.from_points(lat, lon, padding=0)} is wider than the limit of "
                f"{MAX_EXTENT_M / 1000:g} km: select a smaller area with --bounds WEST,SOUTH,EAST,NORTH"
            )
        margin = max(MARGIN_FRACTION * extent, MIN_MARGIN_M) if bounds is None else BOUNDS_MARGIN_M
        min_corner = positions.min(0) - margin
        max_corner = positions.max(0) + margin
        if pixel_size is None:
            padded_extent = (max_corner - min_corner).max()
            pixel_size = next(size for size in PIXEL_SIZES_M if padded_extent <= size * MAX_DEFAULT_MAP_SIZE)
        left_index, bottom_index = np.floor(min_corner / pixel_size)
        right_index, top_index = np.ceil(max_corner / pixel_size)
        shape = (int(top_index - bottom_index), int(right_index - left_index))
        validate_map_size(*shape, *MAX_SIDE_AND_AREA)
        return cls(projection, left_index * pixel_size, top_index * pixel_size, float(pixel_size), shape)

    @property
    def transform(self) -> Affine:
        """From (col, row), with integers at pixel corners, to easting and northing."""
        return Affine(self.pixel_size, 0, self.left, 0, -self.pixel_size, self.top)

    @property
    def projected_bounds(self) -> tuple[float, float, float, float]:
        """Left, bottom, right and top in meters."""
        height, width = self.shape
        return self.left, self.top - height * self.pixel_size, self.left + width * self.pixel_size, self.top

    def to_pixels(self, lat: Float64Array, lon: Float64Array) -> Float64Array:
        """(n, 2) pixel coordinates."""
        easting, northing = self.projection.project_points(lat, lon).T
        return np.column_stack([self.top - northing, easting - self.left]) / self.pixel_size - 0.5

    def to_degrees(self, coordinates: Float64Array | IntArray) -> Float64Array:
        """(n, 2) latitude and longitude of (n, 2) pixel coordinates."""
        south_offset, east_offset = ((coordinates + 0.5) * self.pixel_size).T
        return self.projection.unproject_points(self.left + east_offset, self.top - south_offset)

    def contains_points(self, coordinates: Float64Array) -> BoolArray:
        """(n,) for (n, 2) pixel coordinates."""
        return np.all((coordinates >= -0.5) & (coordinates < np.array(self.shape) - 0.5), axis=1)

    def compute_distance_raster(self, coordinates: Float64Array) -> FloatArray:
        """(H, W) fp32 meters from each pixel to the nearest pixel that contains one of the (n, 2) `coordinates`."""
        rows, cols = np.floor(coordinates + 0.5).astype(int).clip(0, np.array(self.shape) - 1).T
        empty_mask = np.ones(self.shape, bool)
        empty_mask[rows, cols] = False
        return distance_transform_edt(empty_mask).astype(np.float32) * self.pixel_size

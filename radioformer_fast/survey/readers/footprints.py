"""Reads building footprints from OSM, GeoJSON, GeoPackage or Shapefile, and rasterizes them on a grid."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyogrio
import shapely
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import Transformer
from pyproj.exceptions import ProjError
from rasterio.features import rasterize

from radioformer_fast.survey.grid import WGS84_CRS, Grid
from radioformer_fast.utils.array_types import BoolArray

FOOTPRINT_SUFFIXES = (".osm", ".pbf", ".geojson", ".json", ".gpkg", ".shp", ".zip")
MAX_BUILDING_FRACTION = 0.98  # of the map's pixels
EXTENT_TOLERANCE_DEGREES = 0.01  # how far outside the footprints' bounding box the map's center may lie

type Polygons = NDArray[np.object_]  # of shapely geometries


class Footprints(NamedTuple):
    building_mask: BoolArray  # (H, W)
    building_count: int = 0
    hull_fraction: float = 0.0  # of the map's area that lies within the convex hull of the footprints

    @classmethod
    def from_empty_grid(cls, grid: Grid) -> "Footprints":
        return cls(np.zeros(grid.shape, bool))


class _Layer(NamedTuple):
    path: Path
    name: str
    crs: str
    building_field: str | None  # the attribute that marks buildings, if the layer has one
    is_osm: bool


def validate_footprints_path(path: Path) -> None:
    if path.suffix.lower() not in FOOTPRINT_SUFFIXES:
        raise ValueError(f"cannot read {path} as footprints: the suffix must be one of {', '.join(FOOTPRINT_SUFFIXES)}")
    if not path.is_file():
        raise ValueError(f"{path}: no such file")


def load_footprints(path: Path, grid: Grid, layer_name: str | None = None) -> Footprints:
    """path: has passed `validate_footprints_path`. layer_name: by default the only layer of buildings or polygons."""
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # GDAL warns about unclosed OSM ways
            layer = _read_layer_metadata(path, layer_name or _select_layer_name(path))
            polygons = _read_projected_polygons(layer, grid)
    except (DataSourceError, DataLayerError, ProjError, shapely.errors.GEOSException) as error:
        raise ValueError(f"cannot read {path} as building footprints: {error}") from error

    map_box = shapely.box(*grid.projected_bounds)
    polygons = polygons[shapely.intersects(shapely.envelope(polygons), map_box)]
    if len(polygons) == 0:
        return Footprints.from_empty_grid(grid)
    building_mask = rasterize(polygons, grid.shape, transform=grid.transform, dtype="uint8").astype(bool)
    if building_mask.mean() > MAX_BUILDING_FRACTION:
        raise ValueError(f"the polygons in {path} cover the whole map: are they buildings?")
    hull = shapely.convex_hull(shapely.multipoints(shapely.get_coordinates(polygons)))
    return Footprints(building_mask, len(polygons), shapely.intersection(hull, map_box).area / map_box.area)


def _select_layer_name(path: Path) -> str:
    layers = pyogrio.list_layers(path.resolve())
    polygon_layers = [
        name for name, geometry_type in layers if geometry_type == "Unknown" or "Polygon" in (geometry_type or "")
    ]
    candidates = [name for name in polygon_layers if "building" in name.lower()] or polygon_layers
    if not candidates:
        raise ValueError(f"{path} has no polygons in {', '.join(repr(name) for name, _ in layers)}")
    if len(candidates) > 1:
        choices = ", ".join(map(repr, candidates))
        raise ValueError(f"{path} has several layers of polygons: {choices}. Choose one with --layer")
    return str(candidates[0])


def _read_layer_metadata(path: Path, layer_name: str) -> _Layer:
    metadata = pyogrio.read_info(path.resolve(), layer_name)
    if metadata["crs"] is None:
        raise ValueError(f"{path} has no coordinate reference system: a Shapefile needs its .prj file beside it")
    building_field = next((name for name in metadata["fields"] if name.lower() == "building"), None)
    return _Layer(path, layer_name, metadata["crs"], building_field, is_osm=metadata["driver"] == "OSM")


def _read_projected_polygons(layer: _Layer, grid: Grid) -> Polygons:
    """The buildings on and near the grid, in its projection."""
    transformer = Transformer.from_crs(layer.crs, grid.projection.crs, always_xy=True)
    bbox = transformer.transform_bounds(*grid.projected_bounds, direction="INVERSE")
    min_x, _, max_x, _ = bbox
    is_valid_bbox = np.isfinite(bbox).all() and min_x < max_x  # not so across the antimeridian
    polygons = _read_polygons(layer, bbox if is_valid_bbox else None)
    if len(polygons) == 0:
        _validate_layer_extent(layer, grid)
    polygons = shapely.transform(polygons, transformer.transform, interleaved=False)
    return polygons[np.isfinite(shapely.bounds(polygons)).all(1)]


def _read_polygons(layer: _Layer, bbox: tuple[float, float, float, float] | None) -> Polygons:
    """The buildings that intersect `bbox`, or all of them. Both are in the layer's CRS."""
    columns = [layer.building_field] if layer.building_field else []
    _, _, wkb, fields = pyogrio.raw.read(layer.path.resolve(), layer.name, columns=columns, bbox=bbox, force_2d=True)
    geometries = shapely.from_wkb(wkb, on_invalid="fix")
    is_building = shapely.area(geometries) > 0
    if layer.building_field:
        tags = fields[0]
        has_tag = pd.notna(tags)
        if layer.is_osm or has_tag.any():  # an OpenStreetMap export also contains parks and campuses
            is_building &= has_tag & ~np.isin(tags.astype(str), ["no", ""])
    return geometries[is_building]


def _validate_layer_extent(layer: _Layer, grid: Grid) -> None:
    """For a grid without buildings: raises ValueError unless the layer's bounding box contains the grid's center."""
    polygons = _read_polygons(layer, None)
    if len(polygons) == 0:
        raise ValueError(f"{layer.path} has no building footprints")
    transformer = Transformer.from_crs(layer.crs, WGS84_CRS, always_xy=True)
    west, south, east, north = transformer.transform_bounds(*shapely.total_bounds(polygons))
    extent = shapely.box(west, south, east, north).buffer(EXTENT_TOLERANCE_DEGREES)
    lat, lon = grid.projection.center
    if extent.contains(shapely.Point(lon, lat)):
        return
    is_swapped = extent.contains(shapely.Point(lat, lon))
    hint = (
        "latitude and longitude are swapped: name them with --lat and --lon" if is_swapped else "is it the right file?"
    )
    raise ValueError(
        f"the readings, at latitude {lat:.4f} and longitude {lon:.4f}, are outside the footprints in {layer.path}, "
        f"at latitude {(south + north) / 2:.4f} and longitude {(west + east) / 2:.4f}: {hint}"
    )

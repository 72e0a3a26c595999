"""Suggested measurement positions as GPX or GeoJSON."""

import json
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from radioformer_fast.survey.coverage import CoverageData

from .report import escape_unprintable

GPX_NAMESPACE = "http://www.topografix.com/GPX/1/1"
DEGREE_DECIMALS = 7  # about 1 cm


class _Waypoint(NamedTuple):
    lat: float
    lon: float
    rank: int  # within its cell; 1 is the most informative
    name: str


def encode_gpx(coverage: CoverageData, suggestion_count: int) -> bytes:
    """A GPX 1.1 document with up to `suggestion_count` waypoints per cell."""
    root = ElementTree.Element("gpx", version="1.1", creator="radioformer-fast", xmlns=GPX_NAMESPACE)
    for waypoint in _generate_waypoints(coverage, suggestion_count):
        element = ElementTree.SubElement(
            root, "wpt", lat=f"{waypoint.lat:.{DEGREE_DECIMALS}f}", lon=f"{waypoint.lon:.{DEGREE_DECIMALS}f}"
        )
        ElementTree.SubElement(element, "name").text = waypoint.name
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def encode_geojson(coverage: CoverageData, suggestion_count: int) -> bytes:
    """A FeatureCollection with up to `suggestion_count` points per cell."""
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Point", "coordinates": [waypoint.lon, waypoint.lat]},
            "properties": {"rank": waypoint.rank, "name": waypoint.name},
        }
        for waypoint in _generate_waypoints(coverage, suggestion_count)
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}, indent=1).encode()


def _generate_waypoints(coverage: CoverageData, suggestion_count: int) -> Iterator[_Waypoint]:
    for cell in coverage.list_cells():
        positions = coverage.grid.to_degrees(cell.suggest_pixels(suggestion_count)).round(DEGREE_DECIMALS)
        for rank, (lat, lon) in enumerate(positions.tolist(), 1):
            yield _Waypoint(lat, lon, rank, escape_unprintable(f"{rank}: {cell.title}"))

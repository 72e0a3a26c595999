"""A synthetic campus, and readings of one cell on it."""

import json

import numpy as np
import pandas as pd
import shapely

CENTER_LAT = 48.1
CENTER_LON = 11.6
CENTER = np.array([CENTER_LAT, CENTER_LON])
DEGREES_PER_METER = np.array([1 / 111_200, 1 / 74_470])  # of latitude and of longitude
TRANSMITTER_POSITION = CENTER + [20, -30] * DEGREES_PER_METER
TRANSMITTER_HEIGHT_M = 10
BUILDING_SIZE_M = np.array([16, 24])  # north, east
COARSE_PIXEL_SIZE = 4  # meters; keeps the maps small


def build_footprint(north_m, east_m):
    """A rectangle whose southwestern corner is at these offsets from CENTER."""
    corner = np.array([north_m, east_m])
    south, west = CENTER + corner * DEGREES_PER_METER
    north, east = CENTER + (corner + BUILDING_SIZE_M) * DEGREES_PER_METER
    return shapely.box(west, south, east, north)


FOOTPRINTS = [build_footprint(10, 10), build_footprint(-50, -60), build_footprint(-70, 40)]


def compute_true_signal_dbm(lat, lon):
    offsets_m = (np.column_stack([lat, lon]) - TRANSMITTER_POSITION) / DEGREES_PER_METER
    distances_m = np.hypot(np.hypot(*offsets_m.T), TRANSMITTER_HEIGHT_M)
    return -35 - 30 * np.log10(distances_m)


def make_survey_log(row_count=30, seed=0, noise_std_db=2):
    """Readings at uniformly random positions within 100 m of CENTER on each axis."""
    rng = np.random.default_rng(seed)
    lat, lon = (CENTER + rng.uniform(-100, 100, (row_count, 2)) * DEGREES_PER_METER).round(6).T
    rsrp = compute_true_signal_dbm(lat, lon) + rng.normal(0, noise_std_db, row_count)
    return pd.DataFrame({"lat": lat, "lon": lon, "rsrp": rsrp.round()})


def write_geojson(path, geometries=FOOTPRINTS, properties=None):
    features = [
        {"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": feature_properties}
        for geometry, feature_properties in zip(geometries, properties or [{}] * len(geometries), strict=True)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path

"""Reading building footprints in each supported format."""

import pyogrio
import pytest
import shapely
from pyproj import Transformer
from synthetic_survey import (
    BUILDING_SIZE_M,
    CENTER_LAT,
    CENTER_LON,
    DEGREES_PER_METER,
    FOOTPRINTS,
    make_survey_log,
    write_geojson,
)

import radioformer_fast as rf
from radioformer_fast.survey.grid import Grid
from radioformer_fast.survey.readers.footprints import load_footprints

PARK = FOOTPRINTS[0].buffer(5e-4)
WEB_MERCATOR_EPSG = 3857
GAUSS_KRUGER_EPSG = 31468  # its axis order is northing, easting


def write_osm(path):
    tagged_polygons = [(polygon, "building", "yes") for polygon in FOOTPRINTS] + [(PARK, "leisure", "park")]
    nodes = []
    ways = []
    for way_id, (polygon, key, value) in enumerate(tagged_polygons, 1):
        node_ids = []
        for lon, lat in polygon.exterior.coords[:-1]:
            node_ids.append(len(nodes) + 1)
            nodes.append(f'<node id="{node_ids[-1]}" lat="{lat:.7f}" lon="{lon:.7f}"/>')
        node_references = "".join(f'<nd ref="{node_id}"/>' for node_id in [*node_ids, node_ids[0]])
        ways.append(f'<way id="{way_id}">{node_references}<tag k="{key}" v="{value}"/></way>')
    path.write_text("\n".join(['<?xml version="1.0"?>', '<osm version="0.6">', *nodes, *ways, "</osm>"]))


def write_tagged_geojson(path):
    write_geojson(path, [*FOOTPRINTS, PARK, FOOTPRINTS[1].centroid], [{"building": "yes"}] * 3 + [{}] * 2)


def write_projected_footprints(path, epsg_code, **options):
    transformer = Transformer.from_crs(4326, epsg_code, always_xy=True)
    wkb = shapely.to_wkb(shapely.transform(FOOTPRINTS, transformer.transform, interleaved=False))
    pyogrio.raw.write(path, wkb, [], [], crs=f"EPSG:{epsg_code}", geometry_type="Polygon", **options)


FOOTPRINT_WRITERS = {
    "campus.osm": write_osm,
    "campus.geojson": write_tagged_geojson,
    "campus.gpkg": lambda path: write_projected_footprints(path, GAUSS_KRUGER_EPSG),
    "campus.shp": lambda path: write_projected_footprints(path, WEB_MERCATOR_EPSG),
}


def assert_footprints_rejected(path, expected_message, table=None):
    with pytest.raises(ValueError, match=expected_message):
        rf.estimate_survey(make_survey_log() if table is None else table, path)


@pytest.mark.parametrize("file_name", FOOTPRINT_WRITERS)
def test_load_footprints_gives_same_buildings_in_each_format(tmp_path, file_name):
    table = make_survey_log()
    grid = Grid.from_points(table.lat.to_numpy(), table.lon.to_numpy(), bounds=None, pixel_size=1)
    FOOTPRINT_WRITERS[file_name](tmp_path / file_name)
    actual = load_footprints(tmp_path / file_name, grid)
    expected = load_footprints(write_geojson(tmp_path / "expected.json"), grid)
    assert expected.building_mask.sum() == pytest.approx(len(FOOTPRINTS) * BUILDING_SIZE_M.prod(), rel=0.03)
    assert actual.building_count == 3
    assert (actual.building_mask != expected.building_mask).sum() < 10
    assert 0.05 < actual.hull_fraction < 0.3


def test_readings_outside_footprints_raise_with_cause(tmp_path):
    path = write_geojson(tmp_path / "campus.geojson")
    swapped_table = make_survey_log().rename(columns={"lat": "lon", "lon": "lat"})
    assert_footprints_rejected(path, "latitude and longitude are swapped", swapped_table)
    assert_footprints_rejected(path, "is it the right file", make_survey_log().eval("lat = lat + 1"))


def test_polygon_over_whole_map_raises(tmp_path):
    disk = shapely.Point(CENTER_LON, CENTER_LAT).buffer(900 * DEGREES_PER_METER[0])
    assert_footprints_rejected(write_geojson(tmp_path / "campus.geojson", [disk]), "cover the whole map")


def test_shapefile_without_crs_raises(tmp_path):
    write_projected_footprints(tmp_path / "campus.shp", WEB_MERCATOR_EPSG)
    (tmp_path / "campus.prj").unlink()
    assert_footprints_rejected(tmp_path / "campus.shp", r"needs its \.prj")


def test_ambiguous_layer_raises_with_choices(tmp_path):
    for layer in ("parks", "houses"):
        write_projected_footprints(tmp_path / "campus.gpkg", WEB_MERCATOR_EPSG, layer=layer)
    assert_footprints_rejected(tmp_path / "campus.gpkg", "several layers of polygons: .*'parks'")


def test_corrupt_footprints_raise_with_path(tmp_path):
    (tmp_path / "campus.geojson").write_text("{")
    assert_footprints_rejected(tmp_path / "campus.geojson", r"cannot read .*campus\.geojson")

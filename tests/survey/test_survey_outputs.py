"""A survey's output files and report, from Python and from the command line."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from playwright.sync_api import sync_playwright
from pyproj import Transformer
from synthetic_survey import CENTER_LON, FOOTPRINTS, make_survey_log, write_geojson

import radioformer_fast as rf
from radioformer_fast.survey.writers import outputs

# A label with characters that are special in HTML, XML, mathtext, paths and terminals.
PRINTABLE_LABEL_PREFIX = '</script><img src=x onerror="document.title=1">$\\frac{$ ../../&'
SPECIAL_LABEL = PRINTABLE_LABEL_PREFIX + "\x1b[2J"
# Indices into an array of all GeoTIFF bands.
SIGNAL_BAND = 0
DISTANCE_BAND = 2
SERVER_BAND = 3


@pytest.fixture(scope="module")
def footprints_path(tmp_path_factory):
    return write_geojson(tmp_path_factory.mktemp("footprints") / "campus.geojson")


@pytest.fixture(scope="module")
def survey_map(footprints_path):
    table = make_survey_log().assign(SSID=SPECIAL_LABEL)
    return rf.estimate_survey(table, footprints_path, where={"SSID": SPECIAL_LABEL}, pixel_size=2)


def read_bands(path):
    with rasterio.open(path) as dataset:
        return dataset.read()


def test_geotiff_is_georeferenced(survey_map, tmp_path):
    survey_map.save(tmp_path / "map.tif")
    table = make_survey_log()
    with rasterio.open(tmp_path / "map.tif") as dataset:
        assert dataset.units == ("dBm", "dB", "m")
        transformer = Transformer.from_crs(4326, dataset.crs, always_xy=True)
        building_center = transformer.transform(*FOOTPRINTS[1].centroid.coords[0])
        assert next(dataset.sample([building_center], masked=True)).mask.all()
        reading_positions = np.column_stack(transformer.transform(table.lon, table.lat))
        expected_corner_distance = np.hypot(*(reading_positions - dataset.xy(0, 0)).T).min()
        assert dataset.read()[DISTANCE_BAND, 0, 0] == pytest.approx(expected_corner_distance, abs=2)
        samples = np.array(list(dataset.sample(reading_positions)))
    outdoor_mask = ~np.isnan(samples[:, SIGNAL_BAND])
    expected_dbm = survey_map.at(lat=table.lat, lon=table.lon)
    assert np.array_equal(samples[outdoor_mask, SIGNAL_BAND], expected_dbm[outdoor_mask])
    assert not samples[outdoor_mask, DISTANCE_BAND].any()


def test_gpx_and_geojson_contain_suggestions(survey_map, tmp_path):
    survey_map.save(tmp_path / "next.gpx", tmp_path / "next.geojson", suggestions=3)
    waypoints = list(ElementTree.parse(tmp_path / "next.gpx").getroot())
    features = json.loads((tmp_path / "next.geojson").read_text())["features"]
    actual_gpx = [[float(waypoint.get("lat")), float(waypoint.get("lon"))] for waypoint in waypoints]
    actual_geojson = [feature["geometry"]["coordinates"][::-1] for feature in features]
    expected = survey_map.suggest(3)
    np.testing.assert_allclose(actual_gpx, expected, atol=1e-7)
    np.testing.assert_allclose(actual_geojson, expected, atol=1e-7)
    assert PRINTABLE_LABEL_PREFIX in waypoints[0][0].text


def test_suggestions_are_outside_buildings(survey_map):
    lat, lon = survey_map.suggest(50).T
    assert not shapely.intersects_xy(shapely.union_all(FOOTPRINTS), lon, lat).any()


@pytest.mark.slow
def test_plot_has_scale_bar_and_literal_title(survey_map, tmp_path):
    axes = survey_map.plot(tmp_path / "map.png").axes[0]
    assert axes.artists[0].txt_label.get_text() == "50 m"
    assert PRINTABLE_LABEL_PREFIX in axes.get_title()


def test_report_escapes_control_characters(survey_map):
    assert "\x1b" not in survey_map.report()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_html_page_is_interactive_and_self_contained(survey_map, tmp_path):
    path = tmp_path / "map.html"
    survey_map.save(path)
    requested_urls = []
    page_errors = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: page_errors.append(error))
        page.goto(path.as_uri())
        assert PRINTABLE_LABEL_PREFIX in page.title()
        assert page.locator("img").count() == 0
        assert page.locator("#readings circle").count() == 30
        for _ in range(2):  # before and after zooming
            page.mouse.move(300, 200)
            position_line, signal_line, _ = page.locator("output").inner_text().splitlines()
            lat, lon = map(float, position_line.split(","))
            assert float(signal_line.split()[1]) == pytest.approx(survey_map.at(lat=lat, lon=lon), abs=0.3)
            page.mouse.wheel(0, -100)
            page.wait_for_timeout(100)
        assert page.evaluate("map.viewBox.baseVal.width") < survey_map.values.shape[1]
        signal_image = page.locator("#raster").get_attribute("href")
        page.get_by_label("Standard deviation").click()
        assert page.locator("#raster").get_attribute("href") != signal_image
    assert page_errors == []
    assert [url for url in requested_urls if not url.startswith("data:")] == [path.as_uri()]


@pytest.mark.slow
def test_estimate_command_reports_and_maps_each_cell(run_cli, tmp_path, footprints_path):
    mirrored_table = make_survey_log(30, seed=1)
    mirrored_table["lon"] = 2 * CENTER_LON - mirrored_table.lon
    pd.concat([make_survey_log().assign(PCI="../a"), mirrored_table.assign(PCI="A")]).to_csv("log.csv")
    output_text = run_cli(
        f"estimate log.csv --buildings {footprints_path} --by pci -o m.tif -o m.html --plot m.png "
        "--pixel-size 4 --threshold -85"
    )
    for expected_text in (
        "Footprints: 3 buildings",
        "Server 2: rsrp pci=A",
        "Readings used: 30",
        "At or above -85 dBm",
        "against kriging's",
    ):
        assert expected_text in output_text
    assert sorted(path.name for path in tmp_path.glob("*.tif")) == ["m.tif", "m_A_2.tif", "m_a.tif"]
    best_server_bands = read_bands("m.tif")
    expected_dbm = np.maximum(read_bands("m_a.tif")[SIGNAL_BAND], read_bands("m_A_2.tif")[SIGNAL_BAND])
    assert np.array_equal(best_server_bands[SIGNAL_BAND], expected_dbm, equal_nan=True)
    assert best_server_bands[SERVER_BAND, 30, 5] == 1
    assert best_server_bands[SERVER_BAND, 30, -5] == 2


def test_failed_estimate_command_preserves_existing_files(run_cli, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("the disk is full")

    make_survey_log(4).to_csv("log.csv")
    (tmp_path / "m.tif").write_text("original")
    monkeypatch.setattr(outputs, "encode_gpx", raise_disk_full)
    assert "disk is full" in run_cli("estimate log.csv -o m.tif -o m.gpx --pixel-size 4", fails=True)
    assert "would overwrite" in run_cli("estimate log.csv -o log.csv", fails=True)
    assert "not as m.npy" in run_cli("estimate log.csv -o m.npy", fails=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "m.tif"]
    assert (tmp_path / "m.tif").read_text() == "original"

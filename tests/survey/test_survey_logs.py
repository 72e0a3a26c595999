"""Reading and filtering survey logs, in the variants that common tools save."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_survey import COARSE_PIXEL_SIZE, make_survey_log

import radioformer_fast as rf
from radioformer_fast.data import tables
from radioformer_fast.survey.filtering import filter_rows
from radioformer_fast.survey.readers.columns import ColumnSpec
from radioformer_fast.survey.readers.logs import read_logs

EXPECTED_ROWS = [[48.1, 11.6, -71], [48.2, 11.7, -95]]
# Each has the file's text, the `where` conditions, and the `signal` column.
LOG_VARIANTS = {
    "plain": ("lat,lon,rsrp\n48.1,11.6,-71\n48.2,11.7,-95", {}, None),
    "spreadsheet": (
        "\ufeffWalk 1;;\r\n\r\nLATITUDE;Longitude;RSRP (dBm)\r\n48,1;11,6;-71\r\n;;\r\n48,2;11,7;−95,0\r\n",
        {},
        None,
    ),
    "quoted decimal commas": ('"lon", "lat", "dBm"\n"11,6","48,1",-71,\n"11,7","48,2",-95 dBm,\n', {}, None),
    "concatenated": (
        "Walk\nlat,lon,rssi\n48.1,11.6,-71\nWalk\nlat,lon,rssi\n48.2,11.7,-95\n0,0,-80\n48.3",
        {},
        None,
    ),
    "WiGLE": (
        "WigleWifi-1.6,appRelease=2.8,model=x\nMAC,SSID,AuthMode,FirstSeen,Channel,Frequency,RSSI,CurrentLatitude,"
        "CurrentLongitude,AltitudeMeters,AccuracyMeters,RCOIs,MfgrId,Type\n"
        'aa:01,"Cafe, upstairs",[ESS],2024-01-01 10:00:00,6,2437,-71,48.1,11.6,500,4,,,WIFI\n'
        "bb:02,Other,[ESS],2024-01-01 10:00:00,6,2437,-50,48.1,11.6,500,4,,,WIFI\n"
        "aa:01,Caf\udce9,[ESS],2024-01-01 10:00:01,6,2437,0,48.1,11.6,500,4,,,WIFI\n"
        'aa:01,"Cafe, upstairs",[ESS],2024-01-01 10:00:02,6,2437,-95,48.2,11.7,500,4\n',
        {"MAC": "AA:01"},
        None,
    ),
    "G-NetTrack": (
        "Timestamp\tLongitude\tLatitude\tCellID\tLevel\tQual\n1\t11.6\t48.1\t7\t-71\t-9\tmore\t1\n"
        "2\t11.6\t48.1\t7\t-\t-\n3\t\t\t7\t-80\t-9\n4\t11.7\t48.2\t7\t-95\t-9\t\t\n",
        {"cellid": 7.0},
        None,
    ),
    "TTN Mapper": (
        "time,nodeaddr,appeui,gwaddr,datarate,snr,rssi,freq,lat,lon,alt,accuracy\r1,n,a,G1,SF7,9,-71,868,48.1,11.6,null,3\r"
        "2,n,a,G1,SF7,9,null,868,48.1,11.6,1,3\r3,n,a,G1,SF7,9,-95,868,48.2,11.7,1,3\r",
        {},
        None,
    ),
    "OpenCelliD": (
        "mcc,mnc,lac,cellid,lat,lon,signal,measured_at\n1,2,3,4,48.1,11.6,-71,0\n1,2,3,4,48.2,11.7,-95,0\n",
        {},
        None,
    ),
    "Tower Collector": (
        "mcc,mnc,lac,cell_id,asu,dbm,ta,lat,lon,accuracy,rsrp,rsrq,rssi\n1,2,3,4,9,-70,1,48.1,11.6,3,-71,-9,-50\n"
        "1,2,3,4,9,-70,1,48.1,11.6,3,2147483647,-9,-50\n1,2,3,4,9,-90,1,48.2,11.7,3,-95,-9,-60\n",
        {},
        "RSRP",
    ),
}


@pytest.mark.parametrize("variant", LOG_VARIANTS)
def test_read_logs_accepts_log_variant(tmp_path, variant):
    text, where, signal = LOG_VARIANTS[variant]
    path = tmp_path / "log"
    path.write_bytes(text.encode(errors="surrogateescape"))
    log = read_logs([path], ColumnSpec(signal=signal, labels=list(where)))
    actual = filter_rows(log, where, None, Counter()).readings.to_numpy().tolist()
    assert actual == EXPECTED_ROWS


@given(
    delimiter=st.sampled_from(",;\t"),
    line_terminator=st.sampled_from(["\n", "\r\n", "\r"]),
    column_order=st.permutations(range(4)),
    note=st.text(st.characters(categories=["L", "P", "S", "Zs"])),
)
def test_read_logs_gives_equal_rows_for_file_and_dataframe(
    tmp_path, monkeypatch, delimiter, line_terminator, column_order, note
):
    monkeypatch.setattr(tables, "CHUNK_ROW_COUNT", 4)
    table = make_survey_log(9).assign(note=note).iloc[:, column_order]
    decimal_separator = "," if delimiter == ";" else "."
    table.to_csv(
        tmp_path / "log", sep=delimiter, decimal=decimal_separator, lineterminator=line_terminator, index=False
    )
    actual = read_logs([tmp_path / "log"], ColumnSpec()).readings
    expected = read_logs([table], ColumnSpec()).readings
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        ("", {}, "log.csv is empty"),
        ("lat,lon,rsrp\n", {}, "no row under it"),
        ("a,b,c\n1,2,3\n", {}, "name them with --lat and --lon"),
        ("lat,lon,snr\n1,2,3\n", {}, "no signal column.*'lat', 'lon', 'snr'"),
        ("lat,lon,rsrp,rssi\n1,2,-80,-60\n", {}, "several signal columns: 'rsrp', 'rssi'"),
        ("lat,lon,rsrp\n\n1,2,-80\n1,2,weak\n", {}, "log.csv, line 4: rsrp is 'weak', not a number"),
        ("lat,lon,rsrp\n48,1,11,6,-80\n", {}, "line 2: expected 3 fields, got 5"),
        ('lat,lon,rsrp,ssid\n1,2,-80,"open\n1,2,-81,x\n', {}, "line 2: a quotation mark"),
        ("lat,lon,rsrp\n139.7,35.6,-80\n", {}, "line 2: lat is '139.7'.*swapped"),
        ("lat,lon,rsrp\n1,2,0.002\n", {}, "milliwatts"),
        ("lat,lon,rsrp\n1,2,-555\n", {}, "pass it to --missing"),
        ("lat,lon,rsrp\n1,2,-555\n", {"missing": -555}, "no reading is left.*1 with no value"),
        ("lat,lon,rsrp\n1,2,-201\n", {}, "no coverage"),
        ("lat,lon,rsrp,PCI\n1,2,-80,7\n1,2,-80,7\n1,2,-80,8\n", {}, r"PCI is '7' \(2 rows\), '8' \(1 rows\)"),
        ("lat,lon,rsrp,PCI,device\n1,2,-80,7,a\n1,2,-80,8,a\n", {"where": {"device": "a"}}, "several cells"),
        ("lat,lon,rsrp,PCI\n1,2,-80,7\n", {"where": {"PCI": 9}}, "no row has PCI='9'. The choices are '7'"),
        ("lat,lon,rsrp\n1,2,-80\n", {"where": {"PCI": 9}}, "has no column 'PCI'"),
        ("lat,lon,rsrp\n1,2,-80\n5,2,-80\n", {}, "limit of 100 km"),
        ("lat,lon,rsrp\n1,2,-80\n", {"bounds": (2, 1, 3, 0)}, "west, south, east, north"),
        ("radio,mcc,net,area,cell,lon,lat,averageSignal\nLTE,1,2,3,4,5,6,0\n", {}, "list of towers"),
        ("lat,lon,rsrp\n".encode("utf-16").decode("latin-1"), {}, "not a CSV file in UTF-8"),
    ],
)
def test_invalid_log_raises_with_cause(tmp_path, text, options, expected_message):
    (tmp_path / "log.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=expected_message):
        rf.estimate_survey(tmp_path / "log.csv", **options)


@pytest.mark.parametrize("keyword", ["pixelsize", "unit", "field"])
def test_unknown_keyword_raises_before_log_is_opened(tmp_path, keyword):
    with pytest.raises(TypeError, match=rf"estimate_survey\(\) got an unexpected keyword argument '{keyword}'"):
        rf.estimate_survey(tmp_path / "absent.csv", **{keyword: 1})


def test_array_as_readings_raises_type_error():
    with pytest.raises(TypeError, match=r"readings must be a path.*not ndarray"):
        rf.estimate_survey(make_survey_log().to_numpy())


def test_log_over_row_limit_raises(tmp_path):
    (tmp_path / "log.csv").write_bytes(b"\n" * 10_001_000)
    with pytest.raises(ValueError, match="limit of 10,000,000 rows"):
        rf.estimate_survey(tmp_path / "log.csv")


def test_cell_at_two_sites_raises_with_usable_bounds():
    table = pd.concat([make_survey_log(30), make_survey_log(20, seed=1).eval("lat = lat + 0.02")])
    with pytest.raises(ValueError, match=r"two sites, 2\.2 km apart") as error_info:
        rf.estimate_survey(table)
    first_bounds_text = str(error_info.value).split("--bounds ")[1].split()[0]
    bounds = [float(degrees) for degrees in first_bounds_text.split(",")]
    actual = rf.estimate_survey(table, bounds=bounds, pixel_size=COARSE_PIXEL_SIZE).provenance.dropped_counts
    assert actual == {"outside the bounds": 20}


def test_position_outlier_is_dropped_and_counted():
    table = pd.concat([make_survey_log(99), pd.DataFrame({"lat": [-33.0], "lon": [-170.0], "rsrp": [-80.0]})])
    actual = rf.estimate_survey(table, pixel_size=COARSE_PIXEL_SIZE).provenance.dropped_counts
    assert actual == {"far from all the others": 1}

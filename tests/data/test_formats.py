"""Building maps and tables of readings, in the variants that common tools save."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from radioformer_fast.data import formats

TABLE_TEXTS = {
    "no header": "3,4,0.5\n10,20,0.25",
    "no header and decimal commas": "3;4;0,5\n10;20;0,25",
    "byte order mark": "\ufeffRow,Col,Value\r\n3,4,0.5\r\n10,20,0.25\r\n,,\r\n",
    "decimal commas": "row;col;value\n3;4;0,5\n10;20;0,25\n",
    "tabs": "row\tcol\tvalue\n3\t4\t0.5\n\n10\t20\t.25\n",
    "title and extra columns": 'Walk 1\n\nnote,value,col,row\n"a, b",0.5,4,3\n,2.5e-1,20,10\n',
    "many title lines": "# comment\n" * 100 + "row,col,value\n3,4,0.5\n10,20,0.25\n",
    "repeated header": "row,col,value\n3,4,0.5\nrow,col,value\n10,20,0.25\n",
    "quotes and whitespace": '"row", "col", "value"\n"3", "4", "0.5"\n\t\n 10 , 20 , 0.25 \n',
}

IMAGE_ENCODERS = {
    "1 bit": Image.fromarray,
    "labels 0 and 1": lambda mask: Image.fromarray(mask.astype(np.uint8)),
    "16 bits": lambda mask: Image.fromarray(mask.astype(np.uint16) * 256),
    "opaque RGBA": lambda mask: Image.fromarray(mask).convert("RGBA"),
    "palette": lambda mask: Image.fromarray(~mask).convert("RGB").point(lambda value: 255 - value).quantize(2),
    "black on transparent": lambda mask: Image.fromarray(np.dstack([0 * mask, 255 * mask]).astype(np.uint8)),
}


@pytest.mark.parametrize("variant", TABLE_TEXTS)
def test_load_readings_accepts_table_variant(tmp_path, variant):
    path = tmp_path / "readings.csv"
    path.write_bytes(TABLE_TEXTS[variant].encode())
    actual_points, actual_values = formats.load_readings(path)
    assert actual_points.tolist() == [[3, 4], [10, 20]]
    assert actual_values.tolist() == [0.5, 0.25]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("Title\nrow,col,value,Row\n", "line 2: two columns have the name 'row'"),
        ("row\tcol\tvalue\n3\t4\t0.5\t1\n", "line 2: expected 3 fields, got 4"),
        ("row,col,value\n3,4\n", "line 2: value is '', not a number$"),
        ("row,col,value\n3,inf,0.5\n", "line 2: col is 'inf'"),
        ('row,col,value\n3,4,0.5\n3,4,"0.5\n', "line 3: a quotation mark"),
        ("x,y,value,note\n", "line 1: expected 3 fields.*must name the columns row, col and value"),
    ],
)
def test_load_readings_reports_line_of_invalid_row(tmp_path, text, expected_message):
    path = tmp_path / "readings.csv"
    path.write_text(text)
    with pytest.raises(ValueError, match=expected_message):
        formats.load_readings(path)


@pytest.mark.slow
@pytest.mark.host_only
def test_load_readings_works_without_pandas(tmp_path):
    path = tmp_path / "readings.csv"
    path.write_text(TABLE_TEXTS["decimal commas"])
    script = (
        "import pathlib, sys; sys.modules['pandas'] = None; from radioformer_fast.data import formats; "
        "print(formats.load_readings(pathlib.Path(sys.argv[1]))[1].tolist())"
    )
    actual = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert actual.strip() == "[0.5, 0.25]"


@pytest.mark.parametrize("variant", IMAGE_ENCODERS)
def test_load_buildings_accepts_png_variant(tmp_path, default_scene, variant):
    expected = default_scene.buildings
    IMAGE_ENCODERS[variant](expected).save(tmp_path / "buildings.png")
    actual = formats.load_buildings(tmp_path / "buildings.png")
    assert np.array_equal(actual, expected)

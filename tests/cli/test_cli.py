from importlib import metadata

import numpy as np
import pytest
from PIL import Image

import radioformer_fast as rf
from radioformer_fast.utils.atomic_io import write_atomically

ESTIMATE_COMMAND = "estimate readings.csv --buildings city.png -o map.npy"


@pytest.fixture(autouse=True)
def input_files(tmp_path, default_scene):
    Image.fromarray(default_scene.buildings).convert("L").save(tmp_path / "city.png")
    readings = zip(default_scene.points, default_scene.values.tolist(), strict=True)
    lines = [f"{row},{col},{value}" for (row, col), value in readings]
    (tmp_path / "readings.csv").write_text("\n".join(["row,col,value", *lines, ""]))


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_version_option_prints_installed_version(run_cli):
    assert run_cli("--version") == f"radioformer-fast {metadata.version('radioformer-fast')}\n"


def test_no_arguments_prints_help(run_cli):
    output_text = run_cli([])
    assert "Radio maps from a building map" in output_text
    assert "experiments" in output_text


@pytest.mark.slow
def test_demo_reports_low_rmse_and_saves_figure(run_cli):
    rmse = float(run_cli("demo").split()[1])
    assert 0 < rmse < 0.08
    with Image.open("demo.png") as image:
        assert image.width > 3 * image.height


def test_info_reports_every_backend(run_cli):
    lines = run_cli("info").splitlines()
    assert "reference: works" in lines
    assert sum(": works" in line or ": unavailable: " in line for line in lines) == 5


def test_estimate_command_matches_api(run_cli, default_scene):
    expected = rf.estimate(default_scene.buildings, default_scene.points, default_scene.values.tolist()).values
    run_cli(ESTIMATE_COMMAND + " --plot plot.png")
    assert np.array_equal(np.load("map.npy"), expected)

    np.save("city.npy", np.asfortranarray(default_scene.buildings * 25.0))
    run_cli("estimate readings.csv --buildings city.npy -o map.png")
    with Image.open("map.png") as map_image, Image.open("plot.png") as plot_image:
        assert np.abs(np.asarray(map_image) - expected * 255).max() <= 0.5
        assert plot_image.width > 256


def test_simulate_command_matches_api(run_cli, default_scene):
    row, col = default_scene.points[0]
    run_cli(f"simulate city.png --transmitter {row},{col} --pixel-size 2 -o map.npy")
    expected = rf.simulate(default_scene.buildings, (row, col), pixel_size=2)
    assert np.array_equal(np.load("map.npy"), expected)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"row,col,value\n", "no points"),
        (b"x,y,value\n3,4,0.5\n", "must name the columns row, col and value"),
        (b"row,col,value\n3,4,0.5\n5,6,\n", "line 3: value is ''"),
        (b"row,col,value\n3,4,0,5\n", "line 2: expected 3 fields"),
        (b"row,col,value\n3,4,-80\n", "look like dBm"),
        ("row,col,value\n".encode("utf-16"), "not a CSV file in UTF-8"),
    ],
)
def test_invalid_table_keeps_existing_output(run_cli, tmp_path, table, message):
    (tmp_path / "readings.csv").write_bytes(table)
    (tmp_path / "map.npy").write_text("previous")
    assert message in run_cli(ESTIMATE_COMMAND, fails=True)
    assert (tmp_path / "map.npy").read_text() == "previous"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("estimate readings.csv --buildings city.png -o ./city.png", "would overwrite city.png"),
        ("estimate readings.csv --buildings city.png -o link.png", "would overwrite city.png"),
        ("estimate readings.csv --buildings city.png -o a.png --plot a.png", "would overwrite a.png"),
        ("estimate readings.csv --buildings readings.csv -o a.png", "cannot read readings.csv"),
        ("estimate absent.csv --buildings city.png -o a.png", "absent.csv"),
        ("estimate readings.csv --buildings city.png -o absent/a.png", "existing directory"),
        ("estimate readings.csv --buildings city.png -o a.png --unit dBm --tx-power 23", "saved as .npy"),
        (ESTIMATE_COMMAND + " --model city.png", "city.png is damaged"),
        (ESTIMATE_COMMAND + " --plot plot.xyz", "xyz"),
        (ESTIMATE_COMMAND + " --backend fast", "--backend"),
        (ESTIMATE_COMMAND + " --unit W", "--unit"),
        (ESTIMATE_COMMAND + " --where PCI=1", "no survey options"),
        ("estimate readings.csv", "--output"),
        ("simulate city.png --transmitter 12 -o a.npy", "ROW,COL"),
        ("simulate city.png --transmitter 1,1 -o city.png", "would overwrite"),
        pytest.param("train . -o run", "no building maps", marks=pytest.mark.slow),
        ("bench --only nothing", "no case matches"),
    ],
)
def test_invalid_command_prints_one_line_and_changes_no_file(run_cli, tmp_path, command, message):
    (tmp_path / "link.png").symlink_to("city.png")
    expected = read_directory(tmp_path)
    assert message in run_cli(command, fails=True)
    assert read_directory(tmp_path) == expected


def test_interrupted_write_leaves_no_partial_file(tmp_path):
    (tmp_path / "map.npy").write_text("previous")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "map.npy") as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert (tmp_path / "map.npy").read_text() == "previous"
    assert {path.name for path in tmp_path.iterdir()} == {"city.png", "readings.csv", "map.npy"}

"""The declared types of the public API, and its errors for arguments of other types."""

import inspect
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
import torch

import radioformer_fast as rf
from radioformer_fast.inference.options import BackendName, EstimatorOptions
from radioformer_fast.inference.simulation import SimulationOptions
from radioformer_fast.kernels import backends

ARGUMENTS = {"buildings": np.zeros((9, 9)), "points": [(2, 2), (7, 7)], "values": [0.5, 0.4]}
OPTIONAL_MODULES = {"pandas", "pyproj", "pyogrio", "shapely", "rasterio", "h5py", "psutil", "onnx", "matplotlib"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", 3),
        ("model", None),
        ("model", torch.nn.Linear),
        ("device", 1.5),
        ("backend", 3),
        ("backend", None),
        ("unit", 3),
        ("tx_power", "23"),
        ("pixel_size", None),
        ("pixel_size", np.ones(2)),
        ("building_height", "25"),
        ("floor", [-100]),
        ("wall_offset", "no"),
        ("check", "no"),
        ("field", "no"),
        ("transmitter", "north"),
        ("buildings", "city.png"),
        ("buildings", None),
        ("points", {"row": 2}),
        ("values", None),
        ("pixelsize", 2),
    ],
)
def test_estimate_type_error_names_parameter(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        rf.estimate(**ARGUMENTS | {name: value})


@pytest.mark.parametrize("name", SimulationOptions.__annotations__)
def test_simulate_type_error_names_parameter(name):
    with pytest.raises((TypeError, ValueError), match=name):
        rf.simulate(ARGUMENTS["buildings"], (2, 2), **{name: "1"})


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("n", lambda: rf.estimate(**ARGUMENTS).suggest(1.5)),
        ("path", lambda: rf.estimate(**ARGUMENTS).plot(3)),
        ("suggestions", lambda: rf.estimate(**ARGUMENTS).plot(suggestions="4")),
        ("model", lambda: rf.attention_maps(**ARGUMENTS, model=3)),
        ("path", lambda: rf.export_onnx(3)),
    ],
)
def test_other_type_errors_name_parameter(name, call):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        call()


def test_numpy_scalars_are_valid_options():
    actual = rf.estimate(**ARGUMENTS, pixel_size=np.int64(2), building_height=np.float32(8), field=np.True_)
    expected = rf.estimate(**ARGUMENTS, pixel_size=2, building_height=8, field=True)
    assert np.array_equal(actual, expected)


def test_declared_options_match_signatures():
    assert list(EstimatorOptions.__annotations__) == list(inspect.signature(rf.Estimator).parameters)
    assert ["buildings", "transmitter", *SimulationOptions.__annotations__] == list(
        inspect.signature(rf.simulate).parameters
    )
    assert get_args(BackendName) == ("auto", *backends.BACKENDS)


def test_declared_survey_options_match_signature():
    from radioformer_fast.survey.estimation import estimate_survey

    parameters = inspect.signature(estimate_survey).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert {"by", *rf._SurveyOptions.__annotations__} == keywords | {"model", "device", "backend"}


@pytest.mark.slow
@pytest.mark.host_only
def test_package_import_loads_no_optional_dependency():
    script = "import sys; from radioformer_fast import *; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    loaded_modules = set(process.stdout.split())
    assert "radioformer_fast" in loaded_modules
    assert not loaded_modules & OPTIONAL_MODULES

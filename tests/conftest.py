"""With a GPU the Triton and CUDA tests run on it. Without one, Triton kernels run under its interpreter."""

import math
import os
import sys
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # an idle thread would spin on another test's core

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import pytest
from helpers import make_scene
from hypothesis import HealthCheck, settings
from PIL import Image

import radioformer_fast as rf
from radioformer_fast import cli
from radioformer_fast.data.synthetic_city import generate_building_map
from radioformer_fast.kernels import cpu

settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["avx512_bf16", "avx512_vnni", "avx_vnni", "avx2", "avx2_emulated"])
def isa(request, monkeypatch):
    """Runs a test on each build of the CPU kernels."""
    if request.param not in cpu.get_builds():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("RADIOFORMER_ISA", request.param)


@pytest.fixture
def nan_filled_allocations(monkeypatch):
    """Fills fresh tensors with NaN, which exposes any output element that a kernel does not write."""

    def wrap_allocator(allocate):
        def allocate_filled(*arguments, **options):
            tensor = allocate(*arguments, **options)
            return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

        return allocate_filled

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, wrap_allocator(getattr(owner, name)))


@pytest.fixture
def large_interpreter_tiles(monkeypatch):
    """Triton's interpreter takes time for each program, so whole maps use 128-row tiles there. A GPU keeps its own."""
    launch = pytest.importorskip("radioformer_fast.kernels.gpu.launch")
    tile_configs = launch.load_tile_configs(torch.device("cpu"))
    for case_name, tile_config in tile_configs.items():
        if "BLOCK_M" in tile_config and not case_name.startswith("attention"):
            monkeypatch.setitem(tile_configs, case_name, tile_config | {"BLOCK_M": 128})


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Runs a command, as a string or a list, in `tmp_path`. Returns its output, or its message if it fails."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, fails=False):
        monkeypatch.setattr(sys, "argv", ["radioformer", *(command.split() if isinstance(command, str) else command)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        exit_code = exit_info.value.code
        assert bool(exit_code) == fails, exit_code
        assert not fails or "\n" not in exit_code
        return exit_code or capsys.readouterr().out

    return run_command


@pytest.fixture(scope="session")
def reference_estimator():
    return rf.Estimator("paper", device="cpu", backend="reference")


@pytest.fixture(scope="session")
def default_scene():
    return make_scene(0)


@pytest.fixture(scope="session")
def synthetic_dataset_directory(tmp_path_factory):
    """Synthetic building maps in RadioMapSeer's layout. Cities 3 and 600 have maps, which are simulated."""
    root = tmp_path_factory.mktemp("dataset")
    for directory in ("png/buildings_complete", "gain/DPM"):
        (root / directory).mkdir(parents=True)
    for city in (0, 1, 2, 3, 600):
        Image.fromarray(generate_building_map(city)).convert("L").save(root / f"png/buildings_complete/{city}.png")
    for city in (3, 600):
        gray_levels = (make_scene(city).truth * 255).round().astype(np.uint8)
        Image.fromarray(gray_levels).save(root / f"gain/DPM/{city}_0.png")
    return root


@pytest.fixture(scope="session")
def hdf5_dataset_path(tmp_path_factory):
    """A simulated set of four cities with three maps each."""
    pytest.importorskip("h5py", reason="sets need h5py, which has no build for Python 3.15")
    from radioformer_fast.training.data import conversion, hdf5_dataset

    path = tmp_path_factory.mktemp("set") / "DPM.h5"
    hdf5_dataset.write_dataset(path, conversion.build_simulated_spec(None, "DPM", 4, 3, 0), "paper")
    return path


def get_real_data_directory(name):
    root = Path(os.environ.get("RADIOFORMER_DATA", "")).resolve() / name
    if not root.is_dir():
        pytest.skip(f"RADIOFORMER_DATA does not name a directory that contains {name}/")
    return root


@pytest.fixture(scope="session")
def radiomapseer_directory():
    return get_real_data_directory("radiomapseer")


@pytest.fixture(scope="session")
def duke_directory():
    return get_real_data_directory("duke-cbrs")

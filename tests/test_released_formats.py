"""Files and outputs of commit 9cfbbc5, as fixtures/write_format_1.py recorded them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import radioformer_fast as rf
from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.run import read_metric_history
from radioformer_fast.training.trainer import Trainer
from radioformer_fast.utils.tensor_file import load_tensor_file, save_tensor_file

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/format_1"
GOLDEN = dict(np.load(FIXTURE_DIRECTORY / "golden.npz"))
INPUTS = GOLDEN["buildings"], GOLDEN["points"], GOLDEN["values"]
RELEASED_PATCH_EMBEDDING_L1_NORM = 2383.34  # of that commit's pretrained `paper`
GRAY_TOLERANCE = 5e-4  # RMSE; the CPU backend's arithmetic differs among instruction sets
DB_TOLERANCE = 100 * GRAY_TOLERANCE


def assert_matches_golden(actual, name, tolerance):
    actual = np.asarray(actual)[::8, ::8]
    expected = GOLDEN[name]
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    assert np.nanstd(expected) > 3 * tolerance
    assert np.sqrt(np.nanmean((actual - expected) ** 2)) < tolerance


@pytest.mark.parametrize("name", ["paper", "ablation", "unet", "cbam", "swin-unet", "radiounet", "pixel-transformer"])
def test_weights_give_the_released_maps(name):
    actual = rf.estimate(*INPUTS, model=FIXTURE_DIRECTORY / f"{name}.safetensors", device="cpu", backend="reference")
    assert_matches_golden(actual, name, 1e-5)


def test_checkpoint_restores_every_tensor(tmp_path):
    config = TrainConfig(steps=8, cities=1, maps=1, points=9, precision="fp32", options={"width": 32})
    trainer = Trainer(config, torch.device("cpu"))
    trainer.data_identity = load_tensor_file(FIXTURE_DIRECTORY / "checkpoint.safetensors", "checkpoint")[1]["data"]
    trainer.resume(FIXTURE_DIRECTORY / "checkpoint.safetensors")
    trainer.save(tmp_path / "checkpoint.safetensors")
    saved = load_file(tmp_path / "checkpoint.safetensors")
    frozen_names = {f"model.wall_classifier.{name}" for name in trainer.model.wall_classifier.state_dict()}
    assert frozen_names <= saved.keys()
    actual = [tensor.numpy().tobytes() for name, tensor in saved.items() if name not in frozen_names]
    expected = [tensor.numpy().tobytes() for tensor in load_file(FIXTURE_DIRECTORY / "checkpoint.safetensors").values()]
    assert sorted(actual) == sorted(expected)


def test_guided_checkpoint_without_frozen_parameters_gets_the_released_building_stream(tmp_path):
    """Format 1 relies on the pretrained weights for these parameters, so they must keep the released values."""
    path = tmp_path / "checkpoint.safetensors"
    trainer = Trainer(TrainConfig(model="guided"), torch.device("cpu"))
    trainer.save(path)
    save_tensor_file(path, "checkpoint", trainer.parameters, load_tensor_file(path, "checkpoint").metadata)
    trainer.resume(path)
    actual = trainer.model.radioformer.patch_embedding.linear.weight.detach().double().abs().sum()
    assert float(actual) == pytest.approx(RELEASED_PATCH_EMBEDDING_L1_NORM, rel=1e-4)


@pytest.mark.slow
def test_checkpoint_resumes_on_its_set(run_cli, tmp_path):
    pytest.importorskip("h5py", reason="sets need h5py, which has no build for Python 3.15")
    (tmp_path / "run").mkdir()
    shutil.copy(FIXTURE_DIRECTORY / "checkpoint.safetensors", tmp_path / "run")
    command = (
        f"train {FIXTURE_DIRECTORY}/set.h5 -o run --option width=32 --cities 1 --maps 1 --points 9 --precision fp32"
    )
    run_cli(f"{command} --steps 8")
    # Format 1 does not store the frozen wall classifier, so the export has the current pretrained one.
    model = rf.load_model("run/weights.safetensors")
    model.wall_classifier = rf.load_model(FIXTURE_DIRECTORY / "paper.safetensors").wall_classifier
    assert_matches_golden(rf.estimate(*INPUTS, model=model, device="cpu"), "paper", 1e-4)
    run_cli(f"{command} --steps 10")
    assert [row["step"] for row in read_metric_history(tmp_path / "run")] == ["0", "8", "10"]


def test_simulate_gives_the_released_map():
    assert_matches_golden(rf.simulate(GOLDEN["buildings"], GOLDEN["transmitter"]), "simulate", 1e-6)


def test_guided_gives_the_released_maps():
    buildings, points, values = INPUTS
    actual = rf.estimate(buildings, points, values)
    assert_matches_golden(actual.values, "guided", GRAY_TOLERANCE)
    assert_matches_golden(actual.std, "guided_std", GRAY_TOLERANCE)
    assert actual.transmitter == pytest.approx(GOLDEN["guided_transmitter"], abs=0.05)
    assert_matches_golden(rf.estimate(buildings, points, values * 99.16 - 124, unit="dBm"), "guided_dbm", DB_TOLERANCE)


def test_survey_gives_the_released_map():
    pytest.importorskip("pyogrio")
    actual = rf.estimate_survey(FIXTURE_DIRECTORY / "log.csv", FIXTURE_DIRECTORY / "footprints.geojson", pixel_size=2)
    assert_matches_golden(actual.values, "survey", DB_TOLERANCE)
    assert_matches_golden(actual.std, "survey_std", DB_TOLERANCE)
    assert actual.transmitter == pytest.approx(GOLDEN["survey_transmitter"], abs=1e-6)

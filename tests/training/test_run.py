"""Complete runs: resuming, fine-tuning, exporting and several processes."""

import dataclasses
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import BACKEND_RMSE_TOLERANCE, DEVICE, HAS_GPU, compute_max_rmse, make_scene
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import radioformer_fast as rf
from radioformer_fast.training import run as run_module
from radioformer_fast.training import wall_fitting
from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.data import sources
from radioformer_fast.training.run import read_metric_history, run_training
from radioformer_fast.training.trainer import Trainer

TINY_CONFIG = TrainConfig(steps=4, views=2, cities=1, maps=2)
USER_MODEL_SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 1))

    def forward(self, buildings, points, values, lengths=None):
        return (1 - buildings) * (0.3 + 0.1 * self.layers(values.mean(1, keepdim=True))[..., None])
"""


class InterruptedTrainer(Trainer):
    """Receives SIGTERM during its third step."""

    def train_step(self, *arguments):
        if self.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return super().train_step(*arguments)


@pytest.fixture
def reduced_export(monkeypatch):
    """Makes a short run fit its wall classifier and select int8 layers, on little data."""
    monkeypatch.setattr(run_module, "MIN_QUANTIZATION_STEP_COUNT", 1)
    monkeypatch.setattr(
        sources, "fit_wall_classifier", functools.partial(wall_fitting.fit_wall_classifier, step_count=20)
    )
    monkeypatch.setattr(sources, "TRIAL_CITY_COUNT", 1)


def load_run_weights(directory):
    return rf.load_model(Path(directory) / "weights.safetensors").state_dict()


def read_validation_curve(directory):
    return [float(row["validation_rmse"]) for row in read_metric_history(Path(directory))]


def build_train_command(arguments, launcher=()):
    return [sys.executable, *launcher, "-m", "radioformer_fast", "train", *arguments.split(), "--device", "cpu"]


@pytest.mark.slow
@pytest.mark.usefixtures("reduced_export")
def test_interrupted_run_resumes_to_the_same_weights(synthetic_dataset_directory, tmp_path, default_scene):
    data_paths = [synthetic_dataset_directory]
    reference_directory = tmp_path / "reference"
    resumed_directory = tmp_path / "resumed"
    run_training(Trainer(TINY_CONFIG, DEVICE), data_paths, reference_directory, checkpoint_interval=2)

    interrupted_trainer = InterruptedTrainer(TINY_CONFIG, DEVICE)
    assert run_training(interrupted_trainer, data_paths, resumed_directory, checkpoint_interval=2) is None
    with pytest.raises(ValueError, match="trained with seed=0"):
        run_training(Trainer(dataclasses.replace(TINY_CONFIG, seed=1), DEVICE), data_paths, resumed_directory)
    weights_path = run_training(Trainer(TINY_CONFIG, DEVICE), data_paths, resumed_directory, checkpoint_interval=2)

    actual = load_run_weights(resumed_directory)
    expected = load_run_weights(reference_directory)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 if HAS_GPU else 0)  # a GPU's sum order varies
    assert [row["step"] for row in read_metric_history(resumed_directory)] == ["0", "2", "3", "4"]
    actual_map = rf.estimate(*default_scene.inputs, model=weights_path, backend="auto")
    expected_map = rf.estimate(*default_scene.inputs, model=weights_path, backend="reference")
    assert compute_max_rmse(actual_map, expected_map) < BACKEND_RMSE_TOLERANCE


def test_weights_without_a_checkpoint_are_not_replaced(synthetic_dataset_directory, tmp_path):
    (tmp_path / "weights.safetensors").write_text("existing")
    with pytest.raises(ValueError, match="choose another directory"):
        run_training(Trainer(TINY_CONFIG, DEVICE), [synthetic_dataset_directory], tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("reduced_export")
def test_guided_model_converges_and_its_weights_load(synthetic_dataset_directory, tmp_path, default_scene):
    trainer = Trainer(TrainConfig(steps=8, views=2, cities=2, maps=1, model="guided"), DEVICE)
    weights_path = run_training(trainer, [synthetic_dataset_directory], tmp_path, checkpoint_interval=4)
    _, middle_row, last_row = read_metric_history(tmp_path)
    assert float(last_row["error_against_prior"]) < float(middle_row["error_against_prior"]) < 1.01
    actual = rf.estimate(*default_scene.inputs, model=weights_path, wall_offset=False).values
    assert compute_max_rmse(actual * ~default_scene.buildings, default_scene.truth) < 0.08


@pytest.mark.slow
def test_saved_config_repeats_its_run_and_the_weights_fine_tune(run_cli, hdf5_dataset_path):
    common_arguments = f"{hdf5_dataset_path} --cities 1 --points 4 --sampler uniform"
    run_cli(f"train {common_arguments} -o original --model unet --option width=4 --option reverse=false --steps 3")
    run_cli("train --config original/config.toml -o repeated")
    torch.testing.assert_close(load_run_weights("repeated"), load_run_weights("original"))
    events = EventAccumulator("original/tensorboard").Reload().Scalars("validation_rmse")
    assert [event.step for event in events] == [0, 3]

    run_cli(f"train {common_arguments} -o tuned --start original/weights.safetensors --steps 1")
    assert read_validation_curve("tuned")[0] == read_validation_curve("original")[-1]
    table = run_cli(f"evaluate {hdf5_dataset_path} --model tuned/weights.safetensors --part train --runs 1")
    assert "FITTED ON 3 of these cities" in table


@pytest.mark.slow
@pytest.mark.host_only
def test_user_model_resumes_after_sigkill(run_cli, hdf5_dataset_path, tmp_path, monkeypatch):
    (tmp_path / "user_model.py").write_text(USER_MODEL_SOURCE)
    arguments = f"{hdf5_dataset_path} --model user_model:Net --steps 60 --every 1 --cities 2 --points 3"
    with subprocess.Popen(build_train_command(f"{arguments} -o killed")) as process:
        while not (tmp_path / "killed/curve.csv").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert len(read_metric_history(tmp_path / "killed")) < 60
    run_cli(f"train {arguments} -o killed --device cpu")
    run_cli(f"train {arguments} -o reference --device cpu")
    torch.testing.assert_close(load_run_weights("killed"), load_run_weights("reference"), rtol=0, atol=0)

    monkeypatch.delitem(sys.modules, "user_model")
    evaluate_command = f"evaluate {hdf5_dataset_path} --runs 1"
    assert "import its module first" in run_cli(f"{evaluate_command} --model reference/weights.safetensors", fails=True)
    table = run_cli(f"{evaluate_command} --model user_model:Net --weights reference/weights.safetensors")
    assert "| user_model:Net" in table


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the CPU suite covers it")
def test_two_processes_match_one(run_cli, hdf5_dataset_path):
    arguments = f"{hdf5_dataset_path} --option width=32 --steps 4 --cities 2 --maps 2 --precision fp32 --points 9"
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(build_train_command(f"{arguments} -o parallel", launcher), check=True, env=environment)
    run_cli(f"train {arguments} -o single")
    parallel_curve = read_validation_curve("parallel")
    assert parallel_curve[-1] == pytest.approx(read_validation_curve("single")[-1], rel=1e-3)
    assert parallel_curve[-1] != parallel_curve[0]
    actual = rf.estimate(*make_scene(0).inputs, model="parallel/weights.safetensors").values
    expected = rf.estimate(*make_scene(0).inputs, model="single/weights.safetensors").values
    np.testing.assert_allclose(actual, expected, atol=1e-3)

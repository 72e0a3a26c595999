"""The learning-rate schedule, by steps and by a time budget."""

import itertools
import types

import pytest
import torch

from radioformer_fast.training import trainer as trainer_module
from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.run import read_metric_history

STEP_SECONDS = 2


class RecordingTrainer(trainer_module.Trainer):
    """A step only records its learning rate, and advances a fake clock by STEP_SECONDS."""

    def __init__(self, config, monkeypatch):
        super().__init__(config, torch.device("cpu"))
        self.learning_rates = []
        fake_time = types.SimpleNamespace(perf_counter=self.get_fake_time, process_time=float)
        monkeypatch.setattr(trainer_module, "time", fake_time)

    def get_fake_time(self):
        return 50.0 + STEP_SECONDS * len(self.learning_rates)

    def train_step(self, source, k, seed, learning_rate):
        self.learning_rates.append(learning_rate)


@pytest.mark.parametrize("method", ["ours", "paper"])
def test_time_budget_gives_the_schedule_of_the_steps_that_fit(method, monkeypatch, tmp_path):
    reference = RecordingTrainer(TrainConfig(steps=600, method=method, options={"width": 32}), monkeypatch)
    list(reference.run(None))

    config = TrainConfig(steps=5, minutes=600 * STEP_SECONDS / 60, method=method, options={"width": 32})
    interrupted = RecordingTrainer(config, monkeypatch)
    list(itertools.islice(interrupted.run(None), 250))
    interrupted.save(tmp_path / "checkpoint")
    resumed = RecordingTrainer(config, monkeypatch)
    resumed.resume(tmp_path / "checkpoint")
    list(resumed.run(None))

    actual = interrupted.learning_rates + resumed.learning_rates
    assert actual == pytest.approx(reference.learning_rates)
    assert actual[-1] < 0.01 * config.rate


def test_train_command_stops_at_its_time_budget_and_writes_weights(run_cli, hdf5_dataset_path, tmp_path):
    run_cli(f"train {hdf5_dataset_path} -o run --model unet --option width=4 --cities 1 --minutes 0.005")
    last_row = read_metric_history(tmp_path / "run")[-1]
    assert float(last_row["seconds"]) >= 0.3
    assert 0 < int(last_row["step"]) < TrainConfig.steps
    assert (tmp_path / "run/weights.safetensors").exists()

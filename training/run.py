"""A training run in one directory: its config, checkpoint, learning curve and exported weights."""

import csv
import importlib.util
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from radioformer_fast.models.registry import build_model
from radioformer_fast.models.serialization import save_model
from radioformer_fast.utils.atomic_io import write_csv
from radioformer_fast.utils.progress import track_fraction

from . import distributed
from .config import write_config
from .data.data_source import DataSource
from .data.sources import open_source
from .evaluation.predictors import wrap_network
from .trainer import Trainer

CONFIG_FILE_NAME = "config.toml"
CHECKPOINT_FILE_NAME = "checkpoint.safetensors"
CURVE_FILE_NAME = "curve.csv"
WEIGHTS_FILE_NAME = "weights.safetensors"
TENSORBOARD_DIRECTORY_NAME = "tensorboard"
MIN_QUANTIZATION_STEP_COUNT = 1000  # a shorter run is a smoke test, whose weights are not worth quantizing
METRIC_DECIMAL_COUNT = 5

type MetricLogger = Callable[[dict[str, float]], None]  # takes a row of the learning curve


def run_training(
    trainer: Trainer, data_paths: Sequence[Path], output_directory: Path, checkpoint_interval: int = 500
) -> Path | None:
    """Starts or resumes the run in `output_directory`, and saves it every `checkpoint_interval` steps.

    Returns the path of the weights, or None if SIGINT or SIGTERM stopped the run.
    """
    checkpoint_path = output_directory / CHECKPOINT_FILE_NAME
    weights_path = output_directory / WEIGHTS_FILE_NAME
    source = open_source(data_paths, trainer.config)
    trainer.data_identity = source.identity
    if checkpoint_path.exists():
        trainer.resume(checkpoint_path)
    elif weights_path.exists():
        raise ValueError(f"{weights_path} exists and has no checkpoint to resume from: choose another directory")
    if distributed.is_main_process():
        output_directory.mkdir(parents=True, exist_ok=True)
        write_config(output_directory / CONFIG_FILE_NAME, trainer.config, list(data_paths))

    if trainer.completed_fraction < 1:
        is_complete = _train_with_checkpoints(trainer, source, output_directory, checkpoint_interval)
        if not is_complete:
            return None
    if distributed.is_main_process():
        write_csv(output_directory / CURVE_FILE_NAME, trainer.progress.metric_history)
        export_weights(trainer, source, weights_path)
    return weights_path


def read_metric_history(output_directory: Path) -> list[dict[str, str]]:
    """Returns the rows of a run's learning curve."""
    with (output_directory / CURVE_FILE_NAME).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def export_weights(trainer: Trainer, source: DataSource, path: Path) -> None:
    """Writes a finalized copy of `trainer.model`. Its metadata includes the training of the initial weights."""
    config = trainer.config
    initial_metadata = trainer.initial_metadata
    model = build_model(config.model, config.options)
    model.load_state_dict(trainer.model.state_dict())
    metadata = {
        "recipe": asdict(config),
        "step": trainer.step,
        "cpu_seconds": round(trainer.progress.cpu_seconds + initial_metadata.get("cpu_seconds", 0)),
        "cities": sorted({*source.compute_city_checksums(), *initial_metadata.get("cities", ())}),
        "subsets": sorted({*source.subsets, *initial_metadata.get("subsets", ())}),
    }
    metadata |= trainer.spec.prepare_export(model, source, quantize=trainer.step >= MIN_QUANTIZATION_STEP_COUNT)
    save_model(model, path, metadata)


def _train_with_checkpoints(
    trainer: Trainer, source: DataSource, output_directory: Path, checkpoint_interval: int
) -> bool:
    """Runs the remaining steps. Returns False if a signal stopped them, after saving a checkpoint."""
    is_main_process = distributed.is_main_process()
    steps = trainer.run(source.build_batch_source(trainer.device))
    if is_main_process:
        steps = track_fraction(steps, "Training", lambda: trainer.completed_fraction)
    tensorboard_directory = output_directory / TENSORBOARD_DIRECTORY_NAME
    with _defer_stop_signals() as stop_event, _open_summary_writer(tensorboard_directory, trainer.step) as log_metrics:
        if is_main_process and not trainer.progress.metric_history:
            log_metrics(_record_metrics(trainer, source, {}))
        step_metrics = []  # since the last checkpoint; they stay on the device until then
        for metrics in steps:
            step_metrics.append(metrics)
            should_stop = distributed.all_reduce_scalar_mean(float(stop_event.is_set()), trainer.device) > 0
            if should_stop or trainer.step % checkpoint_interval == 0 or trainer.completed_fraction == 1:
                loss_metrics = _average_loss_metrics(trainer, step_metrics)
                step_metrics.clear()
                if is_main_process:
                    log_metrics(_record_metrics(trainer, source, loss_metrics))
                    trainer.save(output_directory / CHECKPOINT_FILE_NAME)
                    write_csv(output_directory / CURVE_FILE_NAME, trainer.progress.metric_history)
            if should_stop:
                return False
    return True


def _average_loss_metrics(trainer: Trainer, step_metrics: list[Tensor]) -> dict[str, float]:
    """Averages over the steps and the processes, all of which must call it."""
    means = distributed.all_reduce_mean(torch.stack(step_metrics).mean(0))
    if not means.isfinite().all():
        raise ValueError(f"the loss is not finite by step {trainer.step}: lower the rate")
    return dict(zip(trainer.loss_module.METRIC_NAMES, means.tolist(), strict=True))


def _record_metrics(trainer: Trainer, source: DataSource, loss_metrics: dict[str, float]) -> dict[str, float]:
    """Appends a row of timing, `loss_metrics` and validation metrics to the metric history, and returns the row."""
    metrics = trainer.get_timing_metrics() | loss_metrics
    if trainer.spec.has_validation_curve:
        trainer.model.eval()
        with torch.compiler.set_stance("force_eager"):
            metrics |= source.compute_validation_metrics(wrap_network(trainer.model, trainer.device))
        trainer.model.train()
    row = {name: round(value, METRIC_DECIMAL_COUNT) for name, value in metrics.items()}
    trainer.progress.metric_history.append(row)
    return row


@contextmanager
def _open_summary_writer(directory: Path, step: int) -> Iterator[MetricLogger]:
    """Yields a TensorBoard logger, which purges the events that an earlier process wrote after `step`."""
    if not distributed.is_main_process():
        yield lambda _row: None
        return
    if not importlib.util.find_spec("tensorboard"):
        warnings.warn(f"TensorBoard is not installed, so the curves are only in {CURVE_FILE_NAME}", stacklevel=2)
        yield lambda _row: None
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(directory), purge_step=step + 1 if step else 0) as writer:

        def log_metrics(row: dict[str, float]) -> None:
            for name in row.keys() - {"step"}:
                writer.add_scalar(name, row[name], row["step"])
            writer.flush()

        yield log_metrics


@contextmanager
def _defer_stop_signals() -> Iterator[threading.Event]:
    """SIGINT and SIGTERM only set the yielded event, so that the current step can finish and be saved."""
    stop_event = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, lambda *_: stop_event.set()) for number in signal_numbers}
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

"""Trains each baseline and ablation briefly on simulated maps, and scores it on the free pixels of real maps.

The column `shuffled` is the RMSE when the values are rotated among the points. It exceeds `after` only if the network
uses the readings.
"""

import multiprocessing
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from radioformer_fast.models.baselines import BASELINES
from radioformer_fast.models.radioformer import EMBED_DIM
from radioformer_fast.models.registry import PAPER_SPEC
from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.data.radiomapseer import RadioMapSeerReader
from radioformer_fast.training.data.sources import MAX_VALIDATION_COUNT, VALIDATION_SAMPLES_PER_CITY, DirectorySource
from radioformer_fast.training.evaluation.batches import EvaluationBatch, generate_city_batches
from radioformer_fast.training.evaluation.evaluator import score_maps
from radioformer_fast.training.evaluation.predictors import wrap_network
from radioformer_fast.training.experiments.published_results import ABLATION_METRICS, DEFAULT_POINT_COUNT
from radioformer_fast.training.trainer import Trainer
from radioformer_fast.utils.allocator import keep_freed_memory
from radioformer_fast.utils.atomic_io import write_csv
from radioformer_fast.utils.device import resolve_device

type ModelOptions = Mapping[str, str | int]

DEFAULT_STEP_COUNT = 400
MODEL_VARIANTS: list[tuple[str, ModelOptions]] = [
    *((model, {}) for model in (PAPER_SPEC.name, *BASELINES)),
    *((model, {option_name: value}) for model, option_name, value in ABLATION_METRICS),
]
POINT_COUNTS = {"swin-unet": 100}  # with the default 9, Swin-UNet is slow to start using the readings
CPU_WIDTHS = {"swin-unet": 16, "radiounet": 8, "pixel-transformer": 64}
CPU_MAPS_PER_CITY = {PAPER_SPEC.name: 4}  # its maps share one encoding of the buildings; other models get 1
GPU_WORKER_COUNT = 10  # one process cannot saturate a GPU with batches this small


def train_model_variants(data_directory: Path, output_path: Path, step_count: int = DEFAULT_STEP_COUNT) -> None:
    """Prints one row per variant, and saves the rows as CSV after each. `data_directory` has RadioMapSeer's layout."""
    device = resolve_device(None)
    configs = [build_train_config(model, options, step_count, device) for model, options in MODEL_VARIANTS]
    worker_count = GPU_WORKER_COUNT if device.type == "cuda" else 1
    rows = []
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), keep_freed_memory) as executor:
        for row in executor.map(partial(train_and_score, data_directory, device), configs):
            print(row, flush=True)
            rows.append(row)
            write_csv(output_path, rows)


def build_train_config(model: str, options: ModelOptions, step_count: int, device: torch.device) -> TrainConfig:
    """A CPU gets smaller batches, narrower baselines, and fewer steps for the wide ablations."""
    point_count = POINT_COUNTS.get(model, DEFAULT_POINT_COUNT)
    build_config = partial(TrainConfig, model=model, sampler="random", points=point_count)
    if device.type == "cuda":
        return build_config(steps=step_count, views=128, cities=8, maps=2, options={**options})
    width_option = {"width": CPU_WIDTHS[model]} if model in CPU_WIDTHS else {}
    return build_config(
        steps=min(step_count, step_count * EMBED_DIM // int(options.get("width", EMBED_DIM))),
        views=32,
        cities=2,
        maps=CPU_MAPS_PER_CITY.get(model, 1),
        options={**width_option, **options},
    )


def format_run_name(config: TrainConfig) -> str:
    return " ".join([config.model, *(f"{name}={value}" for name, value in config.options.items())])


def train_and_score(data_directory: Path, device: torch.device, config: TrainConfig) -> dict[str, object]:
    """Returns the CSV row of one training run."""
    source = DirectorySource(data_directory, config)
    reader = source.reader
    trainer = Trainer(config, device)
    initial_rmse = _score_network(trainer, reader)
    for _ in trainer.run(source.build_batch_source(device)):
        pass
    return {
        "run": format_run_name(config),
        "readings": config.points,
        "steps": config.steps,
        "before": initial_rmse,
        "after": _score_network(trainer, reader),
        "shuffled": _score_network(trainer, reader, value_shift=1),
    }


def _score_network(trainer: Trainer, reader: RadioMapSeerReader, value_shift: int = 0) -> float:
    """Returns the RMSE on free pixels, with each map's values rotated by `value_shift` points."""
    predict_maps = wrap_network(trainer.model, trainer.device)

    def predict_from_shifted_values(batch: EvaluationBatch) -> Tensor:
        return predict_maps(batch._replace(values=batch.values.roll(value_shift, 1)))

    cities = reader.scoring_cities[:MAX_VALIDATION_COUNT]
    batches = generate_city_batches(reader, cities, trainer.config.points, VALIDATION_SAMPLES_PER_CITY)
    trainer.model.eval()
    scores = score_maps(predict_from_shifted_values, batches)
    trainer.model.train()
    return round(scores.free_rmse, 4)

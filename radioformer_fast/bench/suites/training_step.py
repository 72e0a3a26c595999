"""One training step: batch sampling, the forward and backward passes, and both optimizers."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from radioformer_fast.bench.harness import PACKAGE_RUNNER, BenchmarkConfig, Call, CallBuilder, Case, CaseSpec
from radioformer_fast.training.config import TrainConfig
from radioformer_fast.training.data.simulated_dataset import SimulatedDataset, simulate_dataset
from radioformer_fast.training.data.workloads import simulate_city
from radioformer_fast.training.trainer import Trainer

POINT_COUNT = 9
LEARNING_RATE = 1e-4
DATASET_CITY_COUNT = 2


def generate_case_specs(config: BenchmarkConfig) -> Iterator[CaseSpec]:
    if config.quick:
        train_config = TrainConfig(cities=1, maps=2, points=POINT_COUNT)
    else:
        train_config = TrainConfig(cities=6 if config.device.type == "cpu" else 64, maps=4, points=POINT_COUNT)
    name = f"step of {train_config.cities * train_config.maps} maps, K {POINT_COUNT}"
    yield CaseSpec(name, partial(_build_case, train_config, config))


def _build_case(train_config: TrainConfig, config: BenchmarkConfig) -> Case:
    buildings = torch.stack([simulate_city(seed)[0] for seed in range(DATASET_CITY_COUNT)])
    host_dataset = simulate_dataset(buildings, DATASET_CITY_COUNT, seed=0)
    dataset = SimulatedDataset(*(tensor.to(config.device) for tensor in host_dataset))

    def build_step(backend: str, *, should_compile: bool, use_cuda_graphs: bool = True) -> Call:
        trainer = Trainer(train_config, config.device, backend, use_cuda_graphs=use_cuda_graphs)
        if should_compile:
            trainer.compile()
        seeds = itertools.count()
        return lambda: trainer.train_step(dataset, POINT_COUNT, next(seeds), LEARNING_RATE)

    torch.compiler.reset()
    builders: dict[str, CallBuilder] = {
        PACKAGE_RUNNER: partial(build_step, config.backend, should_compile=not config.quick),
        "eager": partial(build_step, "reference", should_compile=False, use_cuda_graphs=False),
    }
    if not config.quick:
        builders["torch.compile"] = partial(build_step, "reference", should_compile=True)
    return Case(builders, lambda: build_step("reference", should_compile=False)())

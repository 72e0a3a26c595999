"""The `guided` model through `Estimator`. No other runtime implements it, so the baseline is `paper` in eager fp32."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from radioformer_fast.bench.competitors import build_eager_runner
from radioformer_fast.bench.harness import PACKAGE_RUNNER, BenchmarkConfig, Call, Case, CaseSpec
from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.inference.simulation import simulate
from radioformer_fast.kernels import gather_points, sample_points
from radioformer_fast.models.radioformer import MAP_SIZE
from radioformer_fast.models.serialization import load_model
from radioformer_fast.training.data.workloads import Workload, make_workload, simulate_city

from .end_to_end import CallMode, CallShape, build_estimator_call

QUICK_SHAPES = (CallShape(CallMode.NEW_CITY, 1, 9),)
SHAPES = (
    *QUICK_SHAPES,
    CallShape(CallMode.PREPARED_CITY, 1, 9),
    CallShape(CallMode.NEW_CITY, 1, 100),
    CallShape(CallMode.NEW_CITY, 1, 1000),
    CallShape(CallMode.NEW_CITY, 16, 9),
    CallShape(CallMode.NEW_CITY, 16, None),
)
GPU_SHAPES = (*SHAPES, CallShape(CallMode.NEW_CITY, 256, 9))
LARGE_MAP_SIZES = (512, 1800)  # pixels per side
LARGE_MAP_POINT_COUNT = 9
TILE_CITY_COUNT = 7  # distinct cities in a large map


def generate_case_specs(config: BenchmarkConfig) -> Iterator[CaseSpec]:
    shapes = GPU_SHAPES if config.device.type == "cuda" else SHAPES
    for shape in QUICK_SHAPES if config.quick else shapes:
        yield CaseSpec(shape.case_name, partial(_build_case, shape, config))
    for size in () if config.quick else LARGE_MAP_SIZES:
        builders = {PACKAGE_RUNNER: partial(_build_large_map_call, size, config)}
        yield CaseSpec(f"{size}×{size}, K {LARGE_MAP_POINT_COUNT}", partial(Case, builders))


def _build_case(shape: CallShape, config: BenchmarkConfig) -> Case:
    workload = make_workload(shape.map_count, shape.point_count)
    return Case(
        {
            PACKAGE_RUNNER: partial(build_estimator_call, "guided", workload, shape, config),
            "paper, eager fp32": partial(_build_baseline_call, workload, config.device),
        }
    )


def _build_baseline_call(workload: Workload, device: torch.device) -> Call:
    model = load_model("paper", device=device, backend="reference").requires_grad_(False)
    inputs = tuple(tensor.to(device) for tensor in workload.to_padded_inputs())
    return partial(build_eager_runner(torch.float32, model, inputs), [inputs])


def _build_large_map_call(size: int, config: BenchmarkConfig) -> Call:
    """The map covers 256 m per side with `size` pixels."""
    buildings = _tile_cities(size)
    pixel_size = MAP_SIZE / size
    transmitters = sample_points(buildings[None], 1, "constrained")[0]
    gray = simulate(buildings, transmitters, pixel_size=pixel_size)
    points = sample_points(buildings[None], LARGE_MAP_POINT_COUNT, seed=1)
    estimator = Estimator("guided", device=config.device, backend=config.backend, pixel_size=pixel_size)
    return partial(estimator, buildings, points[0], gather_points(gray, points)[0])


def _tile_cities(size: int) -> Tensor:
    """Returns a (size, size) building mask that repeats the synthetic cities."""
    tiles_per_side = math.ceil(size / MAP_SIZE)
    rows = []
    for row_index in range(tiles_per_side):
        seeds = [(row_index * tiles_per_side + index) % TILE_CITY_COUNT for index in range(tiles_per_side)]
        rows.append(torch.cat([simulate_city(seed)[0] for seed in seeds], 1))
    return torch.cat(rows)[:size, :size]

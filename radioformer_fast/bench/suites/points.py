"""Point sampling and gathering against plain PyTorch, and the simulator against its NumPy reference."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from radioformer_fast.bench.harness import PACKAGE_RUNNER, BenchmarkConfig, CallBuilder, Case, CaseSpec
from radioformer_fast.inference.simulation import simulate
from radioformer_fast.kernels import gather_points, sample_points
from radioformer_fast.kernels.ops.points import SAMPLING_MODES
from radioformer_fast.training.data.workloads import CITY_COUNT, simulate_city

# The minimum memory traffic per point.
SAMPLE_BYTE_COUNT = 17  # reads a mask pixel, and writes two int64 coordinates
GATHER_BYTE_COUNT = 24  # reads two int64 coordinates and an fp32 value, and writes the value


def generate_case_specs(config: BenchmarkConfig) -> Iterator[CaseSpec]:
    device = config.device
    for map_count, point_count in [(1, 9)] if config.quick else itertools.product((1, 256), (9, 1024)):
        suffix = f"batch {map_count}, K {point_count}"
        arguments = (map_count, point_count, device)
        for mode in SAMPLING_MODES:
            yield CaseSpec(f"sample {mode}, {suffix}", partial(_build_sample_case, mode, *arguments))
        yield CaseSpec(f"gather, {suffix}", partial(_build_gather_case, *arguments))
        yield CaseSpec(f"sample and gather, {suffix}", partial(_build_sample_and_gather_case, *arguments))
    if device.type == "cpu":
        for transmitter_count in (1,) if config.quick else (1, 16):
            has_reference = transmitter_count == 1 and not config.quick
            build_case = partial(_build_simulate_case, transmitter_count, has_reference)
            yield CaseSpec(f"simulate, batch {transmitter_count}", build_case)


def sample_points_with_topk(buildings: Tensor, point_count: int, mode: str) -> Tensor:
    """Returns the free pixels with the highest random scores. It does not handle grid cells with no free pixel."""
    size = buildings.shape[1]
    offset = 0
    if mode == "constrained":
        offset = size // 4
        size //= 2
        buildings = buildings[:, offset : offset + size, offset : offset + size]
    scores = torch.rand(buildings.shape, device=buildings.device).masked_fill_(buildings, -1)
    if mode == "uniform":
        grid_size = math.isqrt(point_count)
        _, cell_indices = F.adaptive_max_pool2d(scores, (grid_size, grid_size), return_indices=True)
        pixel_indices = cell_indices.flatten(1)
    else:
        pixel_indices = scores.flatten(1).topk(point_count, sorted=False).indices
    return torch.stack([pixel_indices // size, pixel_indices % size], -1) + offset


def gather_points_by_indexing(maps: Tensor, points: Tensor) -> Tensor:
    map_indices = torch.arange(len(maps), device=maps.device)[:, None]
    return maps[map_indices, points[..., 0], points[..., 1]]


def _build_sample_case(mode: str, map_count: int, point_count: int, device: torch.device) -> Case:
    buildings, _ = _stack_cities(map_count, device)
    builders = {
        PACKAGE_RUNNER: _bind_builder(sample_points, buildings, point_count, mode, check=device.type == "cpu"),
        "PyTorch": _bind_builder(sample_points_with_topk, buildings, point_count, mode),
    }
    return Case(builders, byte_count=SAMPLE_BYTE_COUNT * map_count * point_count)


def _build_gather_case(map_count: int, point_count: int, device: torch.device) -> Case:
    buildings, maps = _stack_cities(map_count, device)
    points = sample_points(buildings, point_count)
    builders = {
        PACKAGE_RUNNER: _bind_builder(gather_points, maps, points, check=device.type == "cpu"),
        "PyTorch": _bind_builder(gather_points_by_indexing, maps, points),
    }
    return Case(builders, builders["PyTorch"](), byte_count=GATHER_BYTE_COUNT * map_count * point_count)


def _build_sample_and_gather_case(map_count: int, point_count: int, device: torch.device) -> Case:
    buildings, maps = _stack_cities(map_count, device)
    check = device.type == "cpu"

    def run_package() -> Tensor:
        return gather_points(maps, sample_points(buildings, point_count, check=check), check=check)

    def run_pytorch() -> Tensor:
        return gather_points_by_indexing(maps, sample_points_with_topk(buildings, point_count, "random"))

    builders = {PACKAGE_RUNNER: _bind_builder(run_package), "PyTorch": _bind_builder(run_pytorch)}
    return Case(builders, byte_count=(SAMPLE_BYTE_COUNT + GATHER_BYTE_COUNT) * map_count * point_count)


def _build_simulate_case(transmitter_count: int, has_reference: bool) -> Case:
    buildings, _ = simulate_city(0)
    transmitters = sample_points(buildings[None], transmitter_count, "constrained")[0]
    builders = {PACKAGE_RUNNER: _bind_builder(simulate, buildings, transmitters)}
    if has_reference:
        builders["NumPy reference"] = _bind_builder(simulate, buildings, transmitters, backend="reference")
    return Case(builders)


def _stack_cities(map_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns `map_count` building masks and gray maps."""
    buildings, maps = zip(*(simulate_city(index % CITY_COUNT) for index in range(map_count)), strict=True)
    return torch.stack(buildings).to(device), torch.stack(maps).to(device)


def _bind_builder(function: Callable[..., object], *arguments: object, **options: object) -> CallBuilder:
    """Returns the builder of a call that needs no setup."""
    return lambda: partial(function, *arguments, **options)

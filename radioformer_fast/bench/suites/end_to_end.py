"""Buildings and readings to maps: `Estimator` against the same weights in each competitor.

On a CPU, `Estimator` takes arrays and validates them. On a GPU it takes device tensors, with check=False.
Competitors always get tensors, and for a prepared city they run only the part of the network that depends on readings.
"""

from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from radioformer_fast.bench.competitors import Competitor, Inputs, build_eager_runner, select_competitors
from radioformer_fast.bench.harness import PACKAGE_RUNNER, BenchmarkConfig, Call, CallBuilder, Case, CaseSpec
from radioformer_fast.inference.estimator import Estimator
from radioformer_fast.kernels.varlen import pack_sequences
from radioformer_fast.models.radioformer import BuildingFeatures, RadioFormer
from radioformer_fast.models.serialization import load_model
from radioformer_fast.models.wall_classifiers import find_boundary_pixels
from radioformer_fast.training.data.workloads import Workload, make_workload
from radioformer_fast.utils.array_types import ArrayOrTensor
from radioformer_fast.utils.profiling import count_flops


class CallMode(StrEnum):
    NEW_CITY = "new city"
    PREPARED_CITY = "prepared city"
    EXACT_WALLS = "new city with exact walls"  # as in dBm: no runner uses the wall classifier


class CallShape(NamedTuple):
    mode: CallMode
    map_count: int
    point_count: int | None  # None is ragged

    @property
    def case_name(self) -> str:
        return f"{self.mode}, batch {self.map_count}, K {self.point_count or 'ragged'}"


QUICK_SHAPES = (CallShape(CallMode.NEW_CITY, 1, 9), CallShape(CallMode.PREPARED_CITY, 1, 9))
SHAPES = (
    *QUICK_SHAPES,
    CallShape(CallMode.EXACT_WALLS, 1, 9),
    CallShape(CallMode.NEW_CITY, 1, 5),
    CallShape(CallMode.NEW_CITY, 1, 100),
    CallShape(CallMode.NEW_CITY, 1, 1000),
    CallShape(CallMode.NEW_CITY, 16, 9),
    CallShape(CallMode.NEW_CITY, 16, None),
    CallShape(CallMode.NEW_CITY, 256, 9),
)
CPU_CHUNK_SIZE = 16


class ExactWallClassifier(nn.Module):
    """Returns the building mask's complement as the probability that a pixel is free."""

    def forward(self, buildings: Tensor) -> Tensor:
        return 1 - buildings


class PreparedCityModel(nn.Module):
    """`model` with one city's building features as constant buffers."""

    def __init__(self, model: RadioFormer, buildings: Tensor) -> None:
        super().__init__()
        self.model = model
        for name, tensor in model.encode_buildings(buildings)._asdict().items():
            self.register_buffer(name, tensor.contiguous())

    def forward(self, points: Tensor, values: Tensor) -> Tensor:
        features = BuildingFeatures(*(getattr(self, name) for name in BuildingFeatures._fields))
        readings, layout = pack_sequences(torch.cat([points, values[..., None]], -1), None)
        return self.model.decode(features, readings, layout)


def generate_case_specs(config: BenchmarkConfig) -> Iterator[CaseSpec]:
    for shape in QUICK_SHAPES if config.quick else SHAPES:
        yield CaseSpec(shape.case_name, partial(_build_case, shape, config))


def build_estimator_call(model: str, workload: Workload, shape: CallShape, config: BenchmarkConfig) -> Call:
    """Returns a call of `Estimator` on `workload`, which has the sizes of `shape`."""
    is_cpu = config.device.type == "cpu"
    wall_offset = shape.mode != CallMode.EXACT_WALLS
    estimator = Estimator(model, device=config.device, backend=config.backend, check=is_cpu, wall_offset=wall_offset)

    def convert_input(tensor: Tensor) -> ArrayOrTensor:
        return tensor.numpy() if is_cpu else tensor.to(config.device)

    buildings = convert_input(workload.buildings.squeeze(0))
    estimate_maps = (
        estimator.prepare(buildings) if shape.mode == CallMode.PREPARED_CITY else partial(estimator, buildings)
    )
    if shape.point_count is None:
        point_list = [convert_input(points) for points in workload.points]
        value_list = [convert_input(values) for values in workload.values]
        return lambda: estimate_maps(point_list, value_list).values
    points = convert_input(torch.stack(workload.points).squeeze(0))
    values = convert_input(torch.stack(workload.values).squeeze(0))
    return lambda: estimate_maps(points, values).values


def _build_case(shape: CallShape, config: BenchmarkConfig) -> Case:
    workload = make_workload(shape.map_count, shape.point_count)
    model = load_model("paper", device=config.device, backend="reference").requires_grad_(False)
    if shape.mode == CallMode.EXACT_WALLS:
        model.set_submodule("wall_classifier", ExactWallClassifier().eval())
    module: nn.Module = model
    inputs = tuple(tensor.to(config.device) for tensor in workload.to_padded_inputs())
    if shape.mode == CallMode.PREPARED_CITY:
        module = PreparedCityModel(model, inputs[0]).eval()
        inputs = inputs[1:]

    builders: dict[str, CallBuilder] = {PACKAGE_RUNNER: partial(build_estimator_call, "paper", workload, shape, config)}
    for name, competitor in select_competitors(config).items():
        for suffix, chunk_size in _select_chunk_sizes(competitor, shape.map_count, config.device).items():
            chunks = _split_inputs(inputs, chunk_size)
            builders[name + suffix] = partial(_build_competitor_call, competitor, module, chunks)
    return Case(
        builders,
        partial(build_eager_runner(torch.float32, module, inputs), _split_inputs(inputs, 1)),
        is_error_per_map=True,
        flop_count=_count_map_flops(model, module, workload, shape.mode, config.device) * shape.map_count,
    )


def _select_chunk_sizes(competitor: Competitor, map_count: int, device: torch.device) -> dict[str, int]:
    """Returns the numbers of maps per chunk to measure, by runner name suffix."""
    if device.type == "cuda":
        return {"": map_count}
    if map_count == 1:
        return {} if competitor.runs_chunks_in_parallel else {"": 1}
    # On a CPU, single maps stay in cache, while a chunk reuses the weights. Either may be faster.
    chunk_sizes = {", by 1": 1}
    if map_count == CPU_CHUNK_SIZE and not competitor.runs_chunks_in_parallel:
        chunk_sizes[f", by {CPU_CHUNK_SIZE}"] = CPU_CHUNK_SIZE
    return chunk_sizes


def _split_inputs(inputs: Inputs, chunk_size: int) -> list[Inputs]:
    return list(zip(*(tensor.split(chunk_size) for tensor in inputs), strict=True))


def _build_competitor_call(competitor: Competitor, module: nn.Module, chunks: list[Inputs]) -> Call:
    return partial(competitor.build_runner(module, chunks[0]), chunks)


def _count_map_flops(
    model: RadioFormer, module: nn.Module, workload: Workload, mode: CallMode, device: torch.device
) -> int:
    """Returns the FLOPs that `module` needs for the first map. The wall classifier needs only boundary pixels."""
    buildings = workload.buildings[:1].to(device)
    points = workload.points[0][None].to(device)
    values = workload.values[0][None].to(device)
    if mode == CallMode.PREPARED_CITY:
        return count_flops(lambda: module(points, values))
    flop_count = count_flops(lambda: module(buildings, points, values))
    if mode == CallMode.NEW_CITY:
        boundary_mask = find_boundary_pixels(buildings)[1]
        skipped_fraction = 1 - float(boundary_mask.float().mean())
        flop_count -= round(count_flops(lambda: model.wall_classifier(buildings)) * skipped_fraction)
    return flop_count

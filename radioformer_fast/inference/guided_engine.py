"""The engine for the guided model: it splits a batch into chunks, and runs `GuidedPipeline` on each."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from radioformer_fast.data.units import DecibelConverter
from radioformer_fast.data.validation import MAX_SIDE_AND_AREA, Readings
from radioformer_fast.kernels import extension
from radioformer_fast.kernels.ops.covariance import MAX_SYSTEM_SIZE
from radioformer_fast.kernels.ops.selection import BLOCK_SIZE
from radioformer_fast.physics.active_sampling import BatchPosterior
from radioformer_fast.physics.constants import PriorConfig, get_constants
from radioformer_fast.physics.hyperpriors import DEFAULT_HYPERPRIORS, build_survey_hyperpriors
from radioformer_fast.physics.path_loss import build_path_loss_params

from .engine import BatchEstimate, EngineConfig
from .guided_pipeline import ChunkInputs, GuidedEstimate, GuidedPipeline, PreparedBuildings
from .guided_runner import GuidedRunner
from .radio_map import RadioMap
from .runners import round_up_to_power_of_two

MAX_GPU_CHUNK_PIXELS = 1 << 21  # 32 maps of 256×256
MAX_GPU_CHUNK_MAPS = 64
MAX_CHUNK_COVARIANCES = 1 << 21  # entries of the kriging matrices
MAX_GRAPH_MAP_PIXELS = 512 * 512  # on larger maps, the launch overhead is negligible
PADDED_READING_COUNTS = (8, 16, BLOCK_SIZE, MAX_SYSTEM_SIZE)  # the sizes that graphs are captured for


class SingleEstimate(NamedTuple):
    """One map in host memory, with every pixel treated as free."""

    signal_db: NDArray[np.float32]  # (H, W)
    std: NDArray[np.float32]  # (H, W), in dB
    posterior: BatchPosterior


class GuidedEngine:
    """Implements `Engine`. Surveys also call `estimate_map`, which applies no validation and no building mask."""

    max_side_and_area = MAX_SIDE_AND_AREA
    always_checks_host_inputs = True  # that takes a negligible fraction of a call, and needs no GPU synchronization

    def __init__(self, runner: GuidedRunner, config: EngineConfig) -> None:
        self.model = runner.guided_model
        self.runner = runner
        self.converter = DecibelConverter(config.unit, config.tx_power, config.floor)
        self.wall_offset = config.wall_offset
        path_loss_params = build_path_loss_params(config.pixel_size, config.building_height)
        hyperpriors = build_survey_hyperpriors() if config.field else DEFAULT_HYPERPRIORS
        extension_backend = "reference" if config.backend == "reference" else "auto"
        self.settings = PriorConfig(
            path_loss_params, hyperpriors, self.converter.floor_db, self.converter.power_db, extension_backend
        )
        # On a CPU, chunks of one map keep the tensors in cache, and one map's simulations already use all cores.
        self.max_chunk_pixels = MAX_GPU_CHUNK_PIXELS if runner.is_cuda else 0
        self.uses_graphs = runner.is_cuda and runner.backend == "triton"

    def prepare_buildings(self, building_mask: Tensor) -> PreparedBuildings:
        """building_mask: (C, H, W) uint8 of 0 and 1."""
        pipeline = self._get_pipeline(*building_mask.shape[1:])
        mask_chunks = building_mask.split(self._get_max_map_count(building_mask))
        with self._disable_autocast():
            prepared_chunks = (pipeline.prepare_buildings(self.runner.upload_tensor(chunk)) for chunk in mask_chunks)
            return _concatenate_chunks(prepared_chunks, len(building_mask))

    def estimate_maps(
        self, building_mask: Tensor, prepared: PreparedBuildings | None, readings: Readings, transmitters: Tensor | None
    ) -> BatchEstimate:
        """See `Engine.estimate_maps`."""
        if self.runner.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError('model="guided" replays its own CUDA graphs, and cannot run during a stream capture')
        pipeline = self._get_pipeline(*building_mask.shape[1:])
        lengths = readings.lengths
        map_slices = list(_split_batch(lengths, self._get_max_map_count(building_mask)))
        shares_buildings = len(building_mask) == 1
        if prepared is None and shares_buildings and len(map_slices) > 1:
            prepared = self.prepare_buildings(building_mask)
        buildings = prepared or building_mask
        offsets = [0, *itertools.accumulate(lengths)]
        can_replay = self._can_replay(pipeline, building_mask)

        def estimate_chunk(map_slice: slice) -> GuidedEstimate:
            chunk_lengths = lengths[map_slice]
            max_length = max(chunk_lengths)
            uses_graph = can_replay and max_length <= PADDED_READING_COUNTS[-1]
            inputs = ChunkInputs(
                buildings if shares_buildings else _slice_maps(buildings, map_slice),
                readings.table[offsets[map_slice.start] : offsets[map_slice.stop]],
                _build_row_ranges(chunk_lengths, should_pad=uses_graph),
                None if transmitters is None else transmitters[map_slice],
            )
            if uses_graph:
                padded_estimate = self._replay_chunk(pipeline, inputs, max_length)
                return _slice_maps(padded_estimate, slice(len(chunk_lengths)))
            inputs = tree_map_only(Tensor, self.runner.upload_tensor, inputs)
            return pipeline.estimate_chunk(inputs, max_length, is_sorted=readings.table.is_cpu)

        with self._disable_autocast():
            values, std, sample = _concatenate_chunks(map(estimate_chunk, map_slices), len(lengths))
        return BatchEstimate(values, std, BatchPosterior(sample, transmitters, pipeline.constants.line_of_sight))

    def estimate_unchecked(self, buildings: object, points: object, values: object) -> RadioMap[Tensor] | None:
        """This engine has no fast path, since validating shapes takes a negligible fraction of a call."""
        return None

    def estimate_map(
        self,
        prepared: PreparedBuildings,
        coordinates: NDArray[np.float64],
        signal_db: NDArray[np.float64],
        transmitter: NDArray[np.float64] | None = None,
    ) -> SingleEstimate:
        """Estimates one map in dB.

        prepared: the result of `prepare_buildings` for one building map.
        coordinates: (K, 2) row and col, in pixels.
        signal_db: (K,), as `converter.convert` returns it.
        transmitter: (2,) row and col, if known.
        """

        def upload_as_batch(array: NDArray[np.generic]) -> Tensor:
            return self.runner.upload_tensor(torch.from_numpy(array[None].copy()))

        pipeline = self._get_pipeline(*prepared.geometry.occupancy.shape[1:])
        readings = upload_as_batch(np.column_stack([coordinates, signal_db]).astype(np.float64))
        counts = upload_as_batch(np.array(len(signal_db), np.int64))
        transmitters = None if transmitter is None else upload_as_batch(transmitter.astype(np.float64))
        with self._disable_autocast():
            values, std, sample = pipeline.estimate_signal(prepared, readings, counts, transmitters)
        posterior = BatchPosterior(sample, transmitters, pipeline.constants.line_of_sight)
        posterior = tree_map_only(Tensor, Tensor.cpu, posterior)
        return SingleEstimate(values[0].cpu().numpy(), std[0].cpu().numpy(), posterior)

    def _disable_autocast(self) -> torch.autocast:
        return torch.autocast(self.runner.device.type, enabled=False)

    def _get_pipeline(self, height: int, width: int) -> GuidedPipeline:
        constants = get_constants(self.settings, height, width, self.runner.device)
        return GuidedPipeline(self.model, self.runner, constants, self.wall_offset, self.converter.unit)

    def _get_max_map_count(self, building_mask: Tensor) -> int:
        """Returns the maps per chunk. It is a power of two, so that a padded chunk stays within the limits."""
        map_count = min(max(self.max_chunk_pixels // building_mask[0].numel(), 1), MAX_GPU_CHUNK_MAPS)
        return 1 << (map_count.bit_length() - 1)

    def _can_replay(self, pipeline: GuidedPipeline, building_mask: Tensor) -> bool:
        """Whether to use CUDA graphs for maps of this size. Only the extension's kernels can be captured."""
        return (
            self.uses_graphs
            and building_mask[0].numel() <= MAX_GRAPH_MAP_PIXELS
            and extension.should_use_extension(self.settings.backend, pipeline.constants.bounds)
        )

    def _replay_chunk(self, pipeline: GuidedPipeline, inputs: ChunkInputs, max_length: int) -> GuidedEstimate:
        """Runs a chunk as a CUDA graph. The result includes the maps that pad `inputs.ranges`."""
        map_capacity = len(inputs.ranges)
        padded_count = next(count for count in PADDED_READING_COUNTS if count >= max_length)
        building_capacities = [1 if len(leaf) == 1 else map_capacity for leaf in tree_leaves(inputs.buildings)]
        table_capacity = map_capacity * padded_count
        transmitter_capacity = None if inputs.transmitters is None else map_capacity
        capacities = (*building_capacities, table_capacity, map_capacity, transmitter_capacity)
        is_sorted = inputs.table.is_cpu
        key = (pipeline.constants, pipeline.wall_offset, pipeline.unit, is_sorted)
        function = functools.partial(pipeline.estimate_chunk, padded_count=padded_count, is_sorted=is_sorted)
        return self.runner.replay_graph(key, function, inputs, capacities)


def _split_batch(lengths: list[int], max_map_count: int) -> Iterator[slice]:
    """Yields each chunk's slice of the maps, within `max_map_count` and MAX_CHUNK_COVARIANCES."""
    first_map = 0
    max_length = 0
    for map_index, length in enumerate(lengths):
        max_length = max(max_length, length)
        map_count = map_index - first_map
        covariance_count = (map_count + 1) * max_length**2
        if map_count == max_map_count or (map_count > 0 and covariance_count > MAX_CHUNK_COVARIANCES):
            yield slice(first_map, map_index)
            first_map = map_index
            max_length = length
    yield slice(first_map, len(lengths))


def _build_row_ranges(lengths: list[int], *, should_pad: bool) -> Tensor:
    """Returns `ChunkInputs.ranges`. With `should_pad`, the last map repeats until the map count is a power of two."""
    ranges = list(zip(itertools.accumulate(lengths[:-1], initial=0), lengths, strict=True))
    if should_pad:
        ranges += ranges[-1:] * (round_up_to_power_of_two(len(ranges)) - len(ranges))
    return torch.from_numpy(np.array(ranges, np.int64))


def _slice_maps[Tree](tree: Tree, map_slice: slice) -> Tree:
    return tree_map_only(Tensor, lambda tensor: tensor[map_slice], tree)


def _concatenate_chunks[Tree](chunks: Iterable[Tree], map_count: int) -> Tree:
    """Concatenates pytrees of tensors along the first dimension, with only one chunk in memory beside the result."""
    result = None
    first_map = 0
    for chunk in chunks:
        leaves = tree_leaves(chunk)
        if len(leaves[0]) == map_count:
            return chunk
        if result is None:
            result = tree_map_only(Tensor, lambda tensor: tensor.new_empty(map_count, *tensor.shape[1:]), chunk)
        for output, leaf in zip(tree_leaves(result), leaves, strict=True):
            output[first_map : first_map + len(leaf)] = leaf
        first_map += len(leaves[0])
    assert result is not None
    return result

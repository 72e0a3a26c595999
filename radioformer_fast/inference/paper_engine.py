"""The engine for networks that map buildings and readings directly to gray: RadioFormer and the baselines."""

import functools
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from radioformer_fast.data.units import GrayConverter
from radioformer_fast.data.validation import MAX_POINT_COUNT, Readings
from radioformer_fast.models.radioformer import MAP_SIZE, BuildingFeatures, pad_to_map_size

from .engine import BatchEstimate, EngineConfig
from .radio_map import MapInputs, RadioMap
from .reading_table import COLUMN_COUNT
from .runners import BoundCall, CudaGraphRunner, EagerRunner
from .simulation import predict_gain_raster_walls

MAX_BOUND_CALLS = 1024
TRAINING_PIXEL_SIZE = 1  # meters, as in RadioMapSeer
TRAINING_BUILDING_HEIGHT = 25  # meters


class PaperEngine:
    """Implements `Engine`, one chunk of the batch at a time."""

    max_side_and_area = (MAP_SIZE, MAP_SIZE * MAP_SIZE)
    always_checks_host_inputs = False

    def __init__(self, runner: EagerRunner, config: EngineConfig) -> None:
        if config.pixel_size != TRAINING_PIXEL_SIZE:
            raise ValueError(
                f"this model needs pixel_size={TRAINING_PIXEL_SIZE}, not {config.pixel_size}: "
                'use model="guided", or resample the map'
            )
        if config.building_height != TRAINING_BUILDING_HEIGHT or config.floor is not None or config.field:
            raise ValueError('building_height, floor and field apply to model="guided" only')
        self.runner = runner
        self.converter = GrayConverter(config.unit, config.tx_power)
        self.wall_offset = config.wall_offset
        self.bound_calls: dict[Hashable, BoundCall] = {}  # by the inputs' shapes and devices

    def prepare_buildings(self, building_mask: Tensor) -> BuildingFeatures:
        """building_mask: (C, H, W) uint8 of 0 and 1. The features of each building map take at most 1.7 MB."""
        chunks = []
        for mask_chunk in building_mask.split(self.runner.max_map_count):
            features = self.runner.encode_buildings(pad_to_map_size(mask_chunk))
            chunks.append(BuildingFeatures(*(tensor.clone() for tensor in features)))  # the runner reuses its memory
        return chunks[0] if len(chunks) == 1 else BuildingFeatures(*map(torch.cat, zip(*chunks, strict=True)))

    def estimate_maps(
        self, building_mask: Tensor, prepared: BuildingFeatures | None, readings: Readings, transmitters: Tensor | None
    ) -> BatchEstimate:
        """See `Engine.estimate_maps`. These networks predict no `std`, and accept no `transmitters`."""
        if transmitters is not None:
            raise ValueError('a known transmitter applies to model="guided" only')
        gray = self._estimate_gray(building_mask, prepared, readings)
        if self.runner.classifies_walls:
            return BatchEstimate(gray)
        wall_mask = self.runner.upload_tensor(self._compute_wall_mask(building_mask))
        fill_value = 0 if self.converter.unit == "gray" else torch.nan
        return BatchEstimate(self.converter.from_gray(gray).masked_fill_(wall_mask, fill_value))

    def estimate_unchecked(self, buildings: object, points: object, values: object) -> RadioMap[Tensor] | None:
        """Replays a CUDA graph directly, if all arguments are tensors on the device. Otherwise returns None."""
        runner = self.runner
        if not (type(buildings) is Tensor and type(points) is Tensor and type(values) is Tensor):
            return None
        if not isinstance(runner, CudaGraphRunner):
            return None
        if points.requires_grad or values.requires_grad or runner.is_capturing():
            return None
        key = (buildings.shape, points.shape, values.shape, buildings.device, points.device, values.device)
        bound_call = self.bound_calls.get(key)
        if bound_call is None:
            if not self._can_bind(buildings, points, values):
                return None
            if len(self.bound_calls) >= MAX_BOUND_CALLS:
                self.bound_calls.clear()
            bound_call = runner.bind_shapes(buildings.shape, values.shape)
            self.bound_calls[key] = bound_call
        gray = bound_call(buildings, points, values)
        return RadioMap(gray, "gray", _inputs=functools.partial(_convert_inputs, buildings, points, values))

    def _can_bind(self, buildings: Tensor, points: Tensor, values: Tensor) -> bool:
        """Whether the shapes are valid and fit one chunk, and the network's output needs no conversion."""
        runner = self.runner
        batch_shape = values.shape[:-1]
        return (
            runner.classifies_walls
            and buildings.device == points.device == values.device == runner.device
            and values.ndim in (1, 2)
            and points.shape == (*values.shape, 2)
            and buildings.shape in ((MAP_SIZE, MAP_SIZE), (*batch_shape, MAP_SIZE, MAP_SIZE))
            and 0 < values.numel() <= runner.max_row_count
            and values.shape[-1] <= MAX_POINT_COUNT
            and batch_shape.numel() <= runner.max_map_count
        )

    def _compute_wall_mask(self, building_mask: Tensor) -> Tensor:
        """Returns (C, H, W) bool: the pixels that have no signal level in the result."""
        if not self.wall_offset:
            return building_mask.bool()
        return torch.stack([predict_gain_raster_walls(mask) for mask in building_mask.cpu().bool()])

    def _estimate_gray(self, building_mask: Tensor, prepared: BuildingFeatures | None, readings: Readings) -> Tensor:
        """Returns the network's output, (B, H, W) gray."""
        runner = self.runner
        city_count, height, width = building_mask.shape
        lengths = readings.lengths
        if len(lengths) <= runner.max_map_count and sum(lengths) <= runner.max_row_count:
            gray = runner.estimate_gray(prepared or pad_to_map_size(building_mask), readings.table, lengths)
            return gray if height == width == MAP_SIZE else gray[:, :height, :width].contiguous()

        gray = torch.empty(len(lengths), height, width, dtype=torch.float32, device=runner.device)
        if prepared is None and city_count == 1:
            prepared = runner.encode_buildings(pad_to_map_size(building_mask))
        for map_slice, row_slice in _split_batch(lengths, runner.max_map_count, runner.max_row_count):
            if prepared is None:
                buildings: Tensor | BuildingFeatures = pad_to_map_size(building_mask[map_slice])
            else:
                buildings = prepared if city_count == 1 else _slice_features(prepared, city_count, map_slice)
            chunk_gray = runner.estimate_gray(buildings, readings.table[row_slice], lengths[map_slice])
            gray[map_slice] = chunk_gray[:, :height, :width]
        return gray


def _convert_inputs(buildings: Tensor, points: Tensor, values: Tensor) -> MapInputs:
    """Converts the arguments of `estimate_unchecked` to their validated form."""
    building_mask = (buildings != 0).view(torch.uint8).reshape(-1, MAP_SIZE, MAP_SIZE)
    table = torch.cat([points.float(), values.float()[..., None]], -1).reshape(-1, COLUMN_COUNT)
    return MapInputs(building_mask, table, [values.shape[-1]] * values.shape[:-1].numel())


def _slice_features(features: BuildingFeatures, city_count: int, city_slice: slice) -> BuildingFeatures:
    return BuildingFeatures(*(tensor.unflatten(0, (city_count, -1))[city_slice].flatten(0, 1) for tensor in features))


def _split_batch(lengths: list[int], max_map_count: int, max_row_count: int) -> Iterator[tuple[slice, slice]]:
    """Yields each chunk's slice of the maps and of the readings table, within both limits."""
    first_map = 0
    first_row = 0
    row_index = 0
    for map_index, length in enumerate(lengths):
        if map_index - first_map == max_map_count or row_index + length - first_row > max_row_count:
            yield slice(first_map, map_index), slice(first_row, row_index)
            first_map = map_index
            first_row = row_index
        row_index += length
    yield slice(first_map, None), slice(first_row, None)

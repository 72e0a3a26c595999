"""Running the network on one chunk of a batch: eagerly, or through CUDA graphs over a few padded sizes."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from radioformer_fast.kernels.varlen import VarlenLayout, pad_sequences
from radioformer_fast.models.radioformer import MAP_SIZE, BuildingFeatures, RadioFormer
from radioformer_fast.utils.cuda_graphs import CAPTURE_LOCK, CudaGraphCache, GraphCallable

from .fp32_convolutions import Fp32Convolutions
from .reading_table import COLUMN_COUNT, COORDINATE_COLUMNS, VALUE_COLUMN

type BuildingInput = Tensor | BuildingFeatures  # (C, MAP_SIZE, MAP_SIZE) uint8 masks, or their encoded features
type BoundCall = Callable[[Tensor, Tensor, Tensor], Tensor]  # buildings, points and values -> gray

# The chunk size bounds the memory of a large batch. On a CPU, it also keeps the tensors in cache.
MAX_CPU_CHUNK_MAPS = 4
MAX_CPU_CHUNK_ROWS = 4096
MAX_GPU_CHUNK_MAPS = 256
MAX_GPU_CHUNK_ROWS = 1 << 16
MIN_ROW_CAPACITY = 16  # of a graph's readings buffer, and of each sequence in it
FP16_BACKENDS = ("flash", "xformers")


class EagerRunner:
    """Calls the network's encoder and decoder directly.

    classifies_walls: whether the network masks the buildings. If False, it treats every pixel as free.
    """

    def __init__(self, model: RadioFormer, device: torch.device, backend: str, *, classifies_walls: bool) -> None:
        self.model = model
        self.device = device
        self.backend = backend
        self.classifies_walls = classifies_walls
        is_cpu = device.type == "cpu"
        self.max_map_count = MAX_CPU_CHUNK_MAPS if is_cpu else MAX_GPU_CHUNK_MAPS
        self.max_row_count = MAX_CPU_CHUNK_ROWS if is_cpu else MAX_GPU_CHUNK_ROWS

    def use_backend_precision(self) -> contextlib.AbstractContextManager[object]:
        """Overrides the caller's autocast state: fp16 for the backends that require it, and otherwise disabled."""
        if self.backend == "cpu":
            return contextlib.nullcontext()
        if self.backend == "reference" and self.device.type == "cuda":
            return _use_full_precision(self.device)
        # A cached cast would be freed while a CUDA graph still reads it.
        is_fp16 = self.backend in FP16_BACKENDS
        return torch.autocast(self.device.type, torch.float16, enabled=is_fp16, cache_enabled=False)

    def encode_buildings(self, building_mask: Tensor) -> BuildingFeatures:
        """building_mask: (C, MAP_SIZE, MAP_SIZE) uint8. The next call may overwrite the result."""
        building_mask = self.upload_tensor(building_mask)
        with self.use_backend_precision():
            free_probability = None if self.classifies_walls else torch.ones_like(building_mask, dtype=torch.float32)
            return self.model.encode_buildings(building_mask, free_probability)

    def estimate_gray(self, buildings: BuildingInput, readings: Tensor, lengths: list[int]) -> Tensor:
        """Returns gray (B, MAP_SIZE, MAP_SIZE).

        buildings: one building map that all B maps share, or one for each map.
        readings: (sum(lengths), 3) fp32, on any device.
        lengths: each map's reading count.
        """
        offsets = None if min(lengths) == max(lengths) else self.build_offsets(lengths)
        layout = VarlenLayout(len(lengths), max(lengths), offsets)
        return self.decode_maps(buildings, self.upload_tensor(readings), layout)

    def decode_maps(self, buildings: BuildingInput, readings: Tensor, layout: VarlenLayout) -> Tensor:
        """`estimate_gray` for readings that are on the device, with their layout."""
        features = buildings if isinstance(buildings, BuildingFeatures) else self.encode_buildings(buildings)
        with self.use_backend_precision():
            return self.model.decode(features, readings, layout)

    def build_offsets(self, lengths: list[int]) -> Tensor:
        """Returns the cumulative sequence lengths on the device, (len(lengths) + 1,) int32."""
        return self.upload_tensor(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu"))

    def upload_tensor(self, tensor: Tensor) -> Tensor:
        """Returns `tensor` on the runner's device."""
        if tensor.device == self.device:
            return tensor
        if tensor.is_cpu and self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)  # a copy from pageable memory may block
        return tensor.to(self.device)


class GenericModelRunner(EagerRunner):
    """Runs any other network with RadioFormer's `forward` signature. It has no separate encoder to call."""

    def encode_buildings(self, building_mask: Tensor) -> BuildingFeatures:
        """Stores the mask itself in every field."""
        return BuildingFeatures(*[self.upload_tensor(building_mask)] * len(BuildingFeatures._fields))

    def decode_maps(self, buildings: BuildingInput, readings: Tensor, layout: VarlenLayout) -> Tensor:
        building_mask = buildings.free_probability if isinstance(buildings, BuildingFeatures) else buildings
        building_mask = self.upload_tensor(building_mask).float().expand(layout.sequence_count, -1, -1)
        padded, valid_mask = pad_sequences(readings, layout)
        inputs = [building_mask, padded[..., COORDINATE_COLUMNS], padded[..., VALUE_COLUMN]]
        if valid_mask is not None:
            inputs.append(valid_mask.sum(1))
        with self.use_backend_precision():
            return self.model(*inputs).float().clamp(0, 1)


class _Capacities(NamedTuple):
    """The padded sizes that a graph is captured for."""

    city_count: int
    map_count: int
    row_count: int
    max_seqlen: int


class CudaGraphRunner(EagerRunner):
    """Copies the inputs into fixed buffers and replays a graph. The actual lengths are data, not part of the graph."""

    def __init__(self, model: RadioFormer, device: torch.device, backend: str, *, classifies_walls: bool) -> None:
        super().__init__(model, device, backend, classifies_walls=classifies_walls)
        self.graphs = CudaGraphCache(device)
        self.lock = threading.Lock()
        self.buffers: dict[tuple[str, int], Tensor] = {}  # by name and capacity
        self.buffered_lengths: dict[int, list[int]] = {}  # the contents of the offsets buffers, by map capacity
        self.buffered_features: dict[int, BuildingFeatures] = {}  # those of the feature buffers, by city capacity
        self.is_cuda = device.type == "cuda"
        self.last_stream: torch.cuda.Stream | None = None
        self.last_stream_handle: int | None = None

    def estimate_gray(self, buildings: BuildingInput, readings: Tensor, lengths: list[int]) -> Tensor:
        if self.is_capturing():
            return super().estimate_gray(buildings, readings, lengths)
        city_count = len(buildings.free_probability if isinstance(buildings, BuildingFeatures) else buildings)
        capacities = _compute_capacities(city_count, lengths)
        with self.lock:
            self._wait_for_last_call()
            if isinstance(buildings, BuildingFeatures):
                buildings = self._fill_feature_buffers(buildings, city_count, capacities.city_count)
            else:
                buildings = self._fill_buffer("buildings", buildings, capacities.city_count)
            table = self._fill_buffer("readings", readings, capacities.row_count)
            offsets = self._update_offsets(lengths, capacities.map_count)
            layout = VarlenLayout(capacities.map_count, capacities.max_seqlen, offsets)
            is_encoded = isinstance(buildings, BuildingFeatures)
            key = (is_encoded, capacities)
            gray = self.graphs.run_without_copy(key, lambda: self.decode_maps(buildings, table, layout))
            return gray[: len(lengths)].clone()

    def bind_shapes(self, buildings_shape: torch.Size, values_shape: torch.Size) -> BoundCall:
        """Returns `estimate_gray` specialized for these shapes, with all work but the kernel launches done in advance.

        The returned function takes unvalidated tensors on the device, of any dtype and strides, and converts them
        as it copies them to the buffers. It must not be called during a stream capture.

        buildings_shape: (MAP_SIZE, MAP_SIZE) or (B, MAP_SIZE, MAP_SIZE).
        values_shape: (K,), or (B, K) for a batch.
        """
        map_count = values_shape[:-1].numel()
        city_count = buildings_shape[:-2].numel()
        lengths = [values_shape[-1]] * map_count
        capacities = _compute_capacities(city_count, lengths)
        map_capacity = capacities.map_count
        with self.lock, torch.inference_mode(False):
            self._wait_for_last_call()
            building_mask = self._get_buffer("buildings", (capacities.city_count, MAP_SIZE, MAP_SIZE), torch.uint8)
            table = self._get_buffer("readings", (capacities.row_count, COLUMN_COUNT), torch.float32)
            layout = VarlenLayout(map_capacity, capacities.max_seqlen, self._update_offsets(lengths, map_capacity))
            mask_buffer = building_mask[:city_count].view(torch.bool).view(buildings_shape)
            readings_buffer = table[: values_shape.numel()].view(*values_shape, COLUMN_COUNT)
            points_buffer = readings_buffer[..., COORDINATE_COLUMNS]
            values_buffer = readings_buffer[..., VALUE_COLUMN]
        is_encoded = False
        key = (is_encoded, capacities)
        decode_buffers: GraphCallable[Tensor] = functools.partial(self.decode_maps, building_mask, table, layout)
        result_index = slice(map_count) if len(values_shape) == 2 else 0

        def run_bound_call(buildings: Tensor, points: Tensor, values: Tensor) -> Tensor:
            with self.lock:
                self._wait_for_last_call()
                torch.ne(buildings, False, out=mask_buffer)  # unlike 0, False causes no type promotion
                points_buffer.copy_(points)
                values_buffer.copy_(values)
                self._update_offsets(lengths, map_capacity)
                return self.graphs.run_without_copy(key, decode_buffers)[result_index].clone()

        return run_bound_call

    def is_capturing(self) -> bool:
        """Whether the caller is capturing a graph. It must not use the shared buffers: its replays hold no lock."""
        return self.is_cuda and torch.cuda.is_current_stream_capturing()

    def _wait_for_last_call(self) -> None:
        """Orders this call after the previous one, if that was on another stream."""
        if not self.is_cuda or torch._C._cuda_getCurrentRawStream(self.device.index) == self.last_stream_handle:
            return
        stream = torch.cuda.current_stream(self.device)
        if self.last_stream is not None:
            with CAPTURE_LOCK:  # the previous call may have been part of a warm-up on the capture stream
                stream.wait_stream(self.last_stream)
        self.last_stream = stream
        self.last_stream_handle = stream.cuda_stream

    def _update_offsets(self, lengths: list[int], map_capacity: int) -> Tensor:
        """Returns the offsets buffer for `lengths`, padded with empty sequences to `map_capacity`."""
        if self.buffered_lengths.get(map_capacity) != lengths:
            padded_lengths = lengths + [0] * (map_capacity - len(lengths))
            self._fill_buffer("offsets", self.build_offsets(padded_lengths), map_capacity + 1)
            self.buffered_lengths[map_capacity] = lengths
        return self.buffers["offsets", map_capacity + 1]

    def _fill_feature_buffers(
        self, features: BuildingFeatures, city_count: int, city_capacity: int
    ) -> BuildingFeatures:
        """Returns buffers that hold `features`. Copies nothing if they already do."""
        is_stale = self.buffered_features.pop(city_capacity, None) is not features
        buffers = [
            self._fill_buffer(name, tensor, len(tensor) // city_count * city_capacity, should_copy=is_stale)
            for name, tensor in zip(BuildingFeatures._fields, features, strict=True)
        ]
        self.buffered_features[city_capacity] = features
        return BuildingFeatures(*buffers)

    def _fill_buffer(self, name: str, tensor: Tensor, capacity: int, *, should_copy: bool = True) -> Tensor:
        """Returns the buffer of this name and capacity, starting with `tensor`. The remaining rows are unspecified."""
        buffer = self._get_buffer(name, (capacity, *tensor.shape[1:]), tensor.dtype)
        if should_copy:
            destination = buffer if tensor.shape[0] == capacity else buffer[: tensor.shape[0]]
            if tensor.is_cpu and self.is_cuda:
                destination.copy_(tensor.pin_memory(), non_blocking=True)  # a copy from pageable memory may block
            else:
                destination.copy_(tensor)
        return buffer

    def _get_buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (name, shape[0]) not in self.buffers:
            with torch.inference_mode(False):
                self.buffers[name, shape[0]] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self.buffers[name, shape[0]]


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _compute_capacities(city_count: int, lengths: list[int]) -> _Capacities:
    map_capacity = round_up_to_power_of_two(len(lengths))
    city_capacity = 1 if city_count == 1 else map_capacity
    row_capacity = round_up_to_power_of_two(max(MIN_ROW_CAPACITY, sum(lengths)))
    max_seqlen = round_up_to_power_of_two(max(MIN_ROW_CAPACITY, max(lengths)))
    return _Capacities(city_capacity, map_capacity, row_capacity, max_seqlen)


@contextlib.contextmanager
def _use_full_precision(device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, enabled=False), Fp32Convolutions():
        yield

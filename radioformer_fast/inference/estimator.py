"""`estimate`, `Estimator` and `Site`: the public entry points from buildings and readings to radio maps."""

import functools
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Unpack, cast, overload

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from radioformer_fast.data.validation import (
    Buildings,
    is_on_device,
    validate_buildings,
    validate_readings,
    validate_transmitters,
)
from radioformer_fast.kernels import backends
from radioformer_fast.models.serialization import resolve_weights_path
from radioformer_fast.utils.array_types import ArrayInput, ArrayOrTensor
from radioformer_fast.utils.device import resolve_device

from .engine import Engine, EngineConfig
from .estimator_check import select_backend
from .guided_engine import GuidedEngine
from .guided_runner import GuidedRunner
from .model_loading import LoadedModel, RunnerConfig, WeightsSnapshot, load_snapshot, load_weights_file, take_snapshot
from .options import (
    BackendName,
    EstimatorOptions,
    ModelInput,
    UnitName,
    build_type_error,
    validate_device,
    validate_flag,
    validate_number,
)
from .paper_engine import PaperEngine
from .radio_map import MapInputs, RadioMap

MAX_CACHED_RUNNERS = 4


class _EstimatorState(NamedTuple):
    """All that an `Estimator` is built from. Packed weights, locks and CUDA graphs are rebuilt after unpickling."""

    source: str | os.PathLike[str] | WeightsSnapshot
    device: torch.device
    config: EngineConfig
    check: bool


class Estimator:
    """Loads and packs a model's weights once, for many calls. Calls may come from several threads.

    An estimator can be pickled and deep-copied. The copy does not depend on the original's weights file.

    model: "guided", "paper", the path of a weights file, or an `nn.Module`. A module is copied, so it is not
        modified, and later changes to its weights take effect only in a new `Estimator`.
    device: where to compute. The default is a GPU, if there is one and the backend supports it.
    backend: "auto" selects the fastest available backend. Any other backend either runs or raises RuntimeError.
    unit: of readings and results: "gray" (0..1, and 0 in buildings) or "dBm" (NaN in buildings).
    tx_power: the transmit power in dBm, if known. "paper" requires it for readings in dBm.
    pixel_size: in meters. "paper" supports only 1.
    wall_offset: whether to draw walls half a pixel up and right, as RadioMapSeer's gain maps do. The default is True
        in gray and False in dBm.
    check: if False, only shapes are validated, and a call with tensors on the GPU does not synchronize with it.
        "guided" still validates inputs in host memory.
    building_height: the roof height in meters. For "guided" only.
    floor: the level in dBm at or below which a reading means only "no signal". For "guided" only.
    field: whether the readings are field measurements, with several dB of fading. For "guided" only.
    """

    def __init__(
        self,
        model: ModelInput = "guided",
        *,
        device: str | torch.device | None = None,
        backend: BackendName = "auto",
        unit: UnitName = "gray",
        tx_power: float | None = None,
        pixel_size: float = 1.0,
        wall_offset: bool | None = None,
        check: bool = True,
        building_height: float = 25.0,
        floor: float | None = None,
        field: bool = False,
    ) -> None:
        if not isinstance(model, (str, os.PathLike, nn.Module)):
            raise build_type_error("model", '"guided", "paper", a weights file or a torch.nn.Module', model)
        if wall_offset is None:
            wall_offset = unit == "gray"
        config = EngineConfig(backend, unit, tx_power, pixel_size, wall_offset, building_height, floor, field)
        _validate_config_types(config)
        validate_flag("check", check)
        validate_device(device)
        source = take_snapshot(model) if isinstance(model, nn.Module) else model
        self._initialize(_EstimatorState(source, resolve_device(device, backend), config, check))

    def _initialize(self, state: _EstimatorState) -> None:
        source, device, config, check = state
        weights = source if isinstance(source, WeightsSnapshot) else resolve_weights_path(source)
        load_for_backend = _make_loader(weights, device, classifies_walls=config.wall_offset and config.unit == "gray")
        self.backend: str = select_backend(config.backend, weights, device, load_for_backend)
        loaded = load_for_backend(self.backend)
        self.device = device
        self.check = check
        self.wall_offset = config.wall_offset
        self.runner = loaded.runner
        self.engine = _create_engine(loaded, config)
        self.converter = self.engine.converter
        self._state = _EstimatorState(loaded.source, device, config, check)

    def __getstate__(self) -> _EstimatorState:
        return self._state

    def __setstate__(self, state: _EstimatorState) -> None:
        self._initialize(state)

    @overload
    def __call__(
        self, buildings: Tensor, points: ArrayInput, values: ArrayInput, *, transmitter: ArrayInput | None = None
    ) -> RadioMap[Tensor]: ...
    @overload
    def __call__(
        self, buildings: ArrayInput, points: ArrayInput, values: ArrayInput, *, transmitter: ArrayInput | None = None
    ) -> RadioMap[ArrayOrTensor]: ...
    def __call__(
        self, buildings: ArrayInput, points: ArrayInput, values: ArrayInput, *, transmitter: ArrayInput | None = None
    ) -> RadioMap[ArrayOrTensor]:
        """Estimates a radio map, or a batch of maps. `estimate` documents the arguments."""
        if not self.check and transmitter is None:
            result = self.engine.estimate_unchecked(buildings, points, values)
            if result is not None:
                return result
        return self._estimate_maps(self._validate_buildings(buildings), None, points, values, transmitter)

    def prepare(self, buildings: ArrayInput) -> "Site":
        """Precomputes all that depends on `buildings` alone, which is (H, W) or (B, H, W) with non-zero = building."""
        return _prepare_site(self, self._validate_buildings(buildings))

    def _should_check(self, argument: object) -> bool:
        """Whether to validate the contents of `argument`, in addition to its shape."""
        return self.check or (self.engine.always_checks_host_inputs and not is_on_device(argument))

    def _validate_buildings(self, buildings: ArrayInput) -> Buildings:
        return validate_buildings(buildings, *self.engine.max_side_and_area, check=self._should_check(buildings))

    def _estimate_maps(
        self,
        buildings: Buildings,
        prepared: object,
        points: ArrayInput,
        values: ArrayInput,
        transmitter: ArrayInput | None,
    ) -> RadioMap[ArrayOrTensor]:
        readings = validate_readings(points, values, buildings, self.converter, check=self._should_check(points))
        transmitters = None
        if transmitter is not None:
            transmitters = validate_transmitters(transmitter, len(readings.lengths), check=self.check)
        maps, std, posterior = self.engine.estimate_maps(buildings.building_mask, prepared, readings, transmitters)

        output_device = buildings.output_device or readings.output_device
        if posterior is not None and (output_device is None or output_device.type == "cpu"):
            posterior = tree_map_only(Tensor, Tensor.cpu, posterior)  # a result on the host holds no GPU memory
        return RadioMap(
            _convert_output(maps, output_device, readings.is_batched),
            self.converter.unit,
            None if std is None else _convert_output(std, output_device, readings.is_batched),
            posterior,
            MapInputs(buildings.building_mask, readings.table, readings.lengths),
        )


@dataclass(frozen=True, eq=False)
class Site:
    """Buildings that `Estimator.prepare` has encoded. It can be pickled and deep-copied."""

    estimator: Estimator
    buildings: Buildings
    prepared: object  # the result of `Engine.prepare_buildings`

    @overload
    def __call__(
        self, points: Tensor, values: ArrayInput, *, transmitter: ArrayInput | None = None
    ) -> RadioMap[Tensor]: ...
    @overload
    def __call__(
        self, points: ArrayInput, values: ArrayInput, *, transmitter: ArrayInput | None = None
    ) -> RadioMap[ArrayOrTensor]: ...
    def __call__(
        self, points: ArrayInput, values: ArrayInput, *, transmitter: ArrayInput | None = None
    ) -> RadioMap[ArrayOrTensor]:
        """Estimates a radio map, or a batch of maps, for these buildings. `estimate` documents the arguments."""
        return self.estimator._estimate_maps(self.buildings, self.prepared, points, values, transmitter)

    def __reduce__(self) -> tuple[Callable[[Estimator, Buildings], "Site"], tuple[Estimator, Buildings]]:
        # `prepared` is recomputed: its format depends on the backend, which may differ on another machine.
        return _prepare_site, (self.estimator, self.buildings)


@overload
def estimate(
    buildings: Tensor,
    points: ArrayInput,
    values: ArrayInput,
    *,
    transmitter: ArrayInput | None = None,
    **options: Unpack[EstimatorOptions],
) -> RadioMap[Tensor]: ...
@overload
def estimate(
    buildings: ArrayInput,
    points: ArrayInput,
    values: ArrayInput,
    *,
    transmitter: ArrayInput | None = None,
    **options: Unpack[EstimatorOptions],
) -> RadioMap[ArrayOrTensor]: ...
def estimate(
    buildings: ArrayInput,
    points: ArrayInput,
    values: ArrayInput,
    *,
    transmitter: ArrayInput | None = None,
    **options: Unpack[EstimatorOptions],
) -> RadioMap[ArrayOrTensor]:
    """Estimates the radio map that fits a few readings, or a batch of B maps.

    buildings: (H, W), non-zero = building. For a batch, (B, H, W), or one (H, W) that all maps share.
    points: (K, 2) row and col, in pixels. For a batch, a sequence of B such arrays, whose K may differ.
    values: (K,) readings in the option `unit`, which is gray by default. For a batch, a sequence of B such arrays.
    transmitter: (row, col) if known, on or off the map. For a batch, also (B, 2).
    options: the arguments of `Estimator`. The packed weights of a name or a file are cached between calls.
    """
    if isinstance(buildings, Tensor) and buildings.is_cuda and options.get("backend") != "cpu":
        options.setdefault("device", buildings.device)
    return Estimator(**options)(buildings, points, values, transmitter=transmitter)


def _validate_config_types(config: EngineConfig) -> None:
    """The engine validates the values, and `resolve_backend` the backend."""
    validate_number("tx_power", config.tx_power, is_optional=True)
    validate_number("pixel_size", config.pixel_size)
    validate_number("building_height", config.building_height)
    validate_number("floor", config.floor, is_optional=True)
    validate_flag("wall_offset", config.wall_offset)
    validate_flag("field", config.field)


def _create_engine(loaded: LoadedModel, config: EngineConfig) -> Engine[Any]:
    if loaded.spec.uses_prior:
        return GuidedEngine(cast(GuidedRunner, loaded.runner), config)
    return PaperEngine(loaded.runner, config)


def _prepare_site(estimator: Estimator, buildings: Buildings) -> Site:
    return Site(estimator, buildings, estimator.engine.prepare_buildings(buildings.building_mask))


def _convert_output(maps: Tensor, output_device: torch.device | None, is_batched: bool) -> ArrayOrTensor:
    """maps: (B, H, W). Returns a tensor on `output_device`, or an array if that is None."""
    output = maps.numpy(force=True) if output_device is None else maps.to(output_device)
    return output if is_batched else output[0]


def _make_loader(
    weights: Path | WeightsSnapshot, device: torch.device, *, classifies_walls: bool
) -> Callable[[str], LoadedModel]:
    """Returns a function from a backend's name to the model on that backend, which it builds only once.

    Estimators share the runner of a file for as long as the file is unchanged. A snapshot's runner is not shared.
    """

    def load_for_backend(backend: str) -> LoadedModel:
        config = RunnerConfig(device, backend, classifies_walls)
        if isinstance(weights, WeightsSnapshot):
            return load_snapshot(weights, config)
        status = weights.stat()
        version = (status.st_ino, status.st_size, status.st_mtime_ns, backends.get_isa_name(backend))
        return _load_cached_model(weights, config, version)

    return functools.cache(load_for_backend) if isinstance(weights, WeightsSnapshot) else load_for_backend


@functools.lru_cache(maxsize=MAX_CACHED_RUNNERS)
def _load_cached_model(path: Path, config: RunnerConfig, _version: Hashable) -> LoadedModel:
    """`_version` is only a part of the cache key."""
    return load_weights_file(path, config)

"""The interface between `Estimator` and the code that runs one model family."""

from typing import NamedTuple, Protocol

from torch import Tensor

from radioformer_fast.data.units import GrayConverter
from radioformer_fast.data.validation import Readings
from radioformer_fast.physics.active_sampling import BatchPosterior

from .options import BackendName, UnitName
from .radio_map import RadioMap


class EngineConfig(NamedTuple):
    """The options of `Estimator` that an engine interprets. An engine rejects those that it does not support."""

    backend: BackendName  # as requested, so possibly "auto"
    unit: UnitName
    tx_power: float | None  # dBm
    pixel_size: float  # meters
    wall_offset: bool
    building_height: float  # meters
    floor: float | None  # dBm
    field: bool


class BatchEstimate(NamedTuple):
    """An engine's result for B maps, on the engine's device and in the configured unit."""

    values: Tensor  # (B, H, W) fp32
    std: Tensor | None = None  # (B, H, W) fp32, if the model estimates its uncertainty
    posterior: BatchPosterior | None = None


class Engine[Prepared](Protocol):
    """Computes radio maps from validated inputs. `Prepared` holds what depends on the buildings alone."""

    max_side_and_area: tuple[int, int]  # of a map, in pixels
    always_checks_host_inputs: bool  # whether inputs in host memory are validated even with `check=False`

    @property
    def converter(self) -> GrayConverter:
        """Converts the caller's readings to the scale that the model takes."""

    def prepare_buildings(self, building_mask: Tensor) -> Prepared:
        """building_mask: (C, H, W) uint8 of 0 and 1."""

    def estimate_maps(
        self, building_mask: Tensor, prepared: Prepared | None, readings: Readings, transmitters: Tensor | None
    ) -> BatchEstimate:
        """Estimates B maps.

        building_mask: (B, H, W) uint8 of 0 and 1, or (1, H, W) if the maps share their buildings.
        prepared: the result of `prepare_buildings(building_mask)`, if available.
        transmitters: (B, 2) fp64 row and col, if known.
        """

    def estimate_unchecked(self, buildings: object, points: object, values: object) -> RadioMap[Tensor] | None:
        """A fast path for the caller's unvalidated arguments. Returns None if they need `estimate_maps`."""

"""The guided model on one chunk of maps, from tensors on a device to tensors on that device.

With the extension's kernels, this module makes no transfer between host and device, so a CUDA graph can capture it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from radioformer_fast.data.units import GRAY_SPAN
from radioformer_fast.kernels.ops.selection import snap_to_pixels
from radioformer_fast.models.guided import (
    GuidedRadioFormer,
    compute_global_features,
    compute_prior_features,
    pool_features,
)
from radioformer_fast.models.radioformer import BuildingFeatures
from radioformer_fast.physics.active_sampling import PosteriorSample, sample_posterior
from radioformer_fast.physics.constants import PriorConstants
from radioformer_fast.physics.geometry import MapGeometry, build_map_geometry
from radioformer_fast.physics.observations import collect_observations
from radioformer_fast.physics.prior import compute_prior
from radioformer_fast.utils.batch_ops import (
    build_padded_range,
    build_valid_mask,
    compact_indices,
    gather_columns,
    gather_rows,
)

from .guided_runner import GuidedRunner
from .reading_table import COL_COLUMN, COORDINATE_COLUMNS, ROW_COLUMN, VALUE_COLUMN
from .sliding_window import compute_context, encode_windows

PRIOR_MEAN_CHANNEL = 0  # of `Prior.maps`
MIN_STD_EXPONENT = -10  # of the factor that shrinks `std` below gray 0


class PreparedBuildings(NamedTuple):
    """All that depends on the buildings alone. The first dimension of every tensor is the building map."""

    geometry: MapGeometry
    encoded: BuildingFeatures  # of each sliding window


class GuidedEstimate(NamedTuple):
    values: Tensor  # (B, H, W)
    std: Tensor  # (B, H, W)
    sample: PosteriorSample


class ChunkInputs(NamedTuple):
    """The inputs of B maps, which have one building map each or share one."""

    buildings: Tensor | PreparedBuildings  # a mask is (B or 1, H, W) uint8 of 0 and 1
    table: Tensor  # (rows, 3) fp64: row, col and dB
    ranges: Tensor  # (B, 2) int64: each map's first row of `table`, and its row count
    transmitters: Tensor | None  # (B, 2) fp64, if known


@dataclass(frozen=True)
class GuidedPipeline:
    """The guided model for one map size: the physics prior, the network's correction, and the unit conversion."""

    model: GuidedRadioFormer
    runner: GuidedRunner
    constants: PriorConstants
    wall_offset: bool
    unit: str

    def prepare_buildings(self, building_mask: Tensor) -> PreparedBuildings:
        """building_mask: (C, H, W) uint8 of 0 and 1."""
        if self.wall_offset:
            backend = self.constants.settings.backend
            free_probability = self.runner.wall_classifier.classify_walls(building_mask, backend)
        else:
            free_probability = 1 - building_mask.float()
        geometry = build_map_geometry(building_mask, free_probability, self.constants)
        return PreparedBuildings(geometry, encode_windows(building_mask, self.runner))

    def estimate_chunk(self, inputs: ChunkInputs, padded_count: int, *, is_sorted: bool) -> GuidedEstimate:
        """Returns the maps in `unit`, with the buildings masked.

        padded_count: the K to which each map's readings are padded.
        is_sorted: whether each map's rows already have the order that `validate_readings` gives them on the host.
        """
        prepared = inputs.buildings
        if isinstance(prepared, Tensor):
            prepared = self.prepare_buildings(prepared)
        readings, counts = _pad_readings(inputs, padded_count, is_sorted=is_sorted)
        free_probability = prepared.geometry.free_probability
        if self.unit == "gray":
            readings, counts, free_probability = self._resolve_boundary_readings(prepared.geometry, readings, counts)
        signal_db, std, sample = self.estimate_signal(prepared, readings, counts, inputs.transmitters)
        convert_maps = _convert_to_gray if self.unit == "gray" else _mask_buildings
        values, std = convert_maps(signal_db, std, free_probability)
        return GuidedEstimate(values, std, sample)

    def estimate_signal(
        self, prepared: PreparedBuildings, readings: Tensor, counts: Tensor, transmitters: Tensor | None
    ) -> GuidedEstimate:
        """Returns the maps in dB, with every pixel treated as free.

        readings: (B, K, 3) fp64 row, col and dB. Map i has counts[i] valid rows.
        transmitters: (B, 2) fp64, if known.
        """
        geometry, encoded = prepared
        observations = collect_observations(geometry, readings, counts, transmitters, self.constants)
        prior = compute_prior(geometry, observations, self.constants)
        roof_mask = geometry.roof_mask.expand(len(counts), -1, -1)
        features = compute_prior_features(prior.maps, roof_mask, compute_global_features(prior, observations))
        context = compute_context(
            self.model, self.runner, encoded, pool_features(features), prior.readings, prior.counts
        )
        correction, std = self.model.apply_head(features, context)
        signal_db = correction.add_(prior.maps[:, PRIOR_MEAN_CHANNEL])
        signal_db.add_(observations.reference_db.float()[..., None])
        std.mul_(self.constants.settings.hyperpriors.std_scale)
        return GuidedEstimate(signal_db, std, sample_posterior(geometry, observations, prior, std))

    def _resolve_boundary_readings(
        self, geometry: MapGeometry, readings: Tensor, counts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Handles the ambiguity of gray 0, which means either no signal or a pixel inside a wall.

        A reading on an uncertain boundary pixel determines whether that pixel is free. A reading of 0 next to a wall
        is dropped, unless the map has no other reading. Returns the new readings, counts and free probabilities.
        """
        backend = self.constants.settings.backend
        snapped = snap_to_pixels(geometry.roof_mask, readings[..., COORDINATE_COLUMNS], backend)
        is_detected = readings[..., VALUE_COLUMN] > 0
        free_probability = geometry.free_probability
        if self.wall_offset:
            free_probability = _update_free_probability(free_probability, snapped.nearest, is_detected)
        keep_mask = is_detected | ~snapped.nearest_is_near_wall
        keeps_none = ~keep_mask.any(1, keepdim=True)
        keep_mask = (keep_mask | keeps_none) & build_valid_mask(counts, readings.shape[1])
        indices, counts = compact_indices(keep_mask)
        return gather_rows(readings, indices), counts, free_probability


def _pad_readings(inputs: ChunkInputs, padded_count: int, *, is_sorted: bool) -> tuple[Tensor, Tensor]:
    """Returns the sorted readings, (B, padded_count, 3), and each map's valid row count, (B,)."""
    first_rows, counts = inputs.ranges.T.contiguous()
    padded_range = build_padded_range(counts, padded_count)
    readings = inputs.table[first_rows[:, None] + padded_range]
    if not is_sorted:
        readings = gather_rows(readings, _argsort_readings(readings, counts).gather(1, padded_range))
    return readings, counts


def _argsort_readings(readings: Tensor, counts: Tensor) -> Tensor:
    """Returns (B, K): the indices of the valid readings by signal, then col, then row, followed by the padding."""
    order = readings[..., ROW_COLUMN].argsort(dim=1, stable=True)
    is_padding = ~build_valid_mask(counts, readings.shape[1])
    for keys in (readings[..., COL_COLUMN], readings[..., VALUE_COLUMN].masked_fill(is_padding, math.inf)):
        order = order.gather(1, keys.gather(1, order).argsort(dim=1, stable=True))
    return order


def _update_free_probability(free_probability: Tensor, pixel_indices: Tensor, is_detected: Tensor) -> Tensor:
    """Returns (B, H, W), in which each uncertain pixel with a reading is 1 if it has signal, and otherwise 0.

    free_probability: (B or 1, H, W).
    pixel_indices, is_detected: (B, K), each reading's flat pixel index and whether it has signal.
    """
    map_count = len(pixel_indices)
    flattened = free_probability.flatten(1).expand(map_count, -1).clone(memory_format=torch.contiguous_format)
    predicted = gather_columns(flattened, pixel_indices)
    observed = torch.where((predicted > 0) & (predicted < 1), is_detected.float(), predicted)
    flattened.scatter_reduce_(1, pixel_indices, observed, "amax", include_self=False)
    return flattened.unflatten(1, free_probability.shape[1:])


def _mask_buildings(signal_db: Tensor, std: Tensor, free_probability: Tensor) -> tuple[Tensor, Tensor]:
    """Sets `signal_db` and `std` to NaN inside buildings, in place."""
    is_indoors = free_probability < 0.5
    return signal_db.masked_fill_(is_indoors, math.nan), std.masked_fill_(is_indoors, math.nan)


def _convert_to_gray(signal_db: Tensor, std: Tensor, free_probability: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and the standard deviation in gray. Overwrites `signal_db`."""
    # Far below the floor, gray is certainly 0, so its deviation vanishes.
    gray_std = (signal_db / std).clamp_(MIN_STD_EXPONENT, 0).exp_().mul_(std).div_(GRAY_SPAN)
    gray = signal_db.div_(GRAY_SPAN).clamp_(0, 1)
    # An uncertain boundary pixel is a mixture of 0 and the signal.
    variance = gray_std.square_().addcmul_(gray.square(), 1 - free_probability).mul_(free_probability)
    return gray.mul_(free_probability), variance.sqrt_()

"""The readings of a batch of maps, preprocessed for the prior."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from radioformer_fast.kernels.ops.selection import snap_to_pixels
from radioformer_fast.utils.batch_ops import compute_mean_weights

from .constants import PriorConstants
from .geometry import MapGeometry

# The columns of `Observations.readings`.
COORDINATE_COLUMNS = slice(0, 2)
SIGNAL_COLUMN = 2

# The weakest readings are down-weighted if they are adjacent to a wall, since they may have been taken behind it.
OUTLIER_WEIGHT = 0.15
OUTLIER_MARGIN_DB = 1  # above the minimum reading
MIN_SPREAD_FRACTION = 0.1  # of the map's extent, added in quadrature to the readings' spread


class Observations(NamedTuple):
    """For B maps, each padded to K readings by repeating its last. Signals are in dB relative to `reference_db`."""

    readings: Tensor  # (B, K, 4) fp64: row, col, signal, and a factor on the likelihood weight
    counts: Tensor  # (B,) int64, of the valid readings
    pixels: Tensor  # (B, K) int64: the nearest free pixel, since a GPS error may put a reading inside a building
    is_wall_adjacent: Tensor  # (B, K) bool, for those pixels
    reference_db: Tensor  # (B, 1) fp64: the maximum reading, so the other fields are invariant to a constant offset
    bounds: Tensor  # (B, 2) fp64: the noise floor, and the intercept for a known transmit power
    transmitters: Tensor | None  # (B, 2) fp64, if known
    position_priors: Tensor | None  # (B, 3) fp32, as `compute_log_evidence` takes them

    @property
    def floor_db(self) -> Tensor:
        """(B,): a signal at or below it is censored."""
        return self.bounds[:, 0]


def collect_observations(
    geometry: MapGeometry, readings: Tensor, counts: Tensor, transmitters: Tensor | None, constants: PriorConstants
) -> Observations:
    """readings: (B, K, 3) fp64 row, col and dB, padded by repeating the last. The others are as in `Observations`."""
    coordinates = readings[..., COORDINATE_COLUMNS]
    snapped = snap_to_pixels(geometry.roof_mask, coordinates, constants.settings.backend)
    reference_db = readings[..., SIGNAL_COLUMN].amax(1, keepdim=True)
    signal_db = readings[..., SIGNAL_COLUMN] - reference_db
    is_weakest = signal_db < signal_db.amin(1, keepdim=True) + OUTLIER_MARGIN_DB
    weights = torch.ones_like(signal_db).masked_fill_(is_weakest & snapped.free_is_near_wall, OUTLIER_WEIGHT)
    return Observations(
        readings=torch.stack([*coordinates.unbind(2), signal_db, weights], 2),
        counts=counts,
        pixels=snapped.nearest_free,
        is_wall_adjacent=snapped.free_is_near_wall,
        reference_db=reference_db,
        bounds=constants.bounds - reference_db,
        transmitters=transmitters,
        position_priors=_compute_position_priors(coordinates, counts, constants) if transmitters is None else None,
    )


def _compute_position_priors(coordinates: Tensor, counts: Tensor, constants: PriorConstants) -> Tensor | None:
    """Returns (B, 3): the centroid of `coordinates`, (B, K, 2), and 1 / scale². None means a flat prior."""
    relative_distance = constants.settings.hyperpriors.relative_distance_scale
    if not math.isfinite(relative_distance):
        return None
    mean_weights = compute_mean_weights(counts, coordinates.shape[1])[..., None]
    centroids = (coordinates * mean_weights).sum(1, keepdim=True)
    min_variance = (MIN_SPREAD_FRACTION * constants.extent) ** 2
    variances = ((coordinates - centroids).square() * mean_weights).sum((1, 2)) + min_variance
    return torch.cat([centroids[:, 0], 0.5 / relative_distance**2 / variances[:, None]], 1).float()

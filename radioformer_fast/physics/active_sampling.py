"""Quantities that are derived from the posterior on demand: the transmitter's position, and where to measure next."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radioformer_fast.kernels.ops.posterior import FEATURE_COUNT, LineOfSightParams, compute_mixture_moments
from radioformer_fast.utils.batch_ops import gather_columns

from .geometry import MapGeometry
from .localization import POSITION_COLUMNS, PROBABILITY_COLUMN
from .observations import Observations
from .prior import Prior

CORRELATION_DECAY = 4  # the residuals' correlation is exp(-CORRELATION_DECAY × distance in the kriging features)
MIN_RESIDUAL_VARIANCE_FRACTION = 0.25  # of a pixel's variance, which is not attributed to the transmitter's uncertainty
LOCAL_VARIANCE_FRACTION = 1.0  # a new reading's noise variance, relative to the residual variance
VARIANCE_EPSILON = 1e-6
WEISZFELD_ITERATION_COUNT = 20
WEISZFELD_EPSILON = 0.1  # pixels, added to each distance

# The layout of `PosteriorSample.columns`: row and col, standard deviation, kriging features, then the losses.
STD_COLUMN = 2
FIRST_FEATURE_COLUMN = 3
FIRST_LOSS_COLUMN = FIRST_FEATURE_COLUMN + FEATURE_COUNT
UNOBSERVED_MASK_INDEX = 1  # in `PosteriorSample.masks`


class PosteriorSample(NamedTuple):
    """The posterior of B maps with S simulated samples, at the n `MapGeometry.sample_pixels`, on the device."""

    columns: Tensor  # (B, FIRST_LOSS_COLUMN + S, n)
    masks: Tensor  # (B, 2, n) bool: whether an entry is valid, and whether it is valid and has no reading
    transmitter_samples: Tensor  # `Posterior.samples`
    floor_db: Tensor  # (B,), relative to `Observations.reference_db`


def sample_posterior(geometry: MapGeometry, observations: Observations, prior: Prior, std: Tensor) -> PosteriorSample:
    """Gathers what `BatchPosterior` needs, so that the full maps can be freed. std: (B, H, W) in dB."""
    pixels = geometry.sample_pixels.expand(len(std), -1)
    flat_std = std.flatten(1)
    columns = [gather_columns(maps, pixels) for maps in (geometry.coordinates, flat_std[:, None], prior.features)]
    unobserved_mask = flat_std.new_ones(flat_std.shape, dtype=torch.bool).scatter_(1, observations.pixels, False)
    valid_mask = geometry.sample_mask.expand_as(pixels)
    return PosteriorSample(
        columns=torch.cat([*columns, prior.posterior.gather_losses(pixels)], 1),
        masks=torch.stack([valid_mask, valid_mask & unobserved_mask.gather(1, pixels)], 1),
        transmitter_samples=prior.posterior.samples,
        floor_db=observations.floor_db,
    )


class BatchPosterior(NamedTuple):
    """The posterior of a batch of B maps. The methods read `sample` on the host, so they synchronize with the GPU."""

    sample: PosteriorSample
    known_transmitters: Tensor | None  # (B, 2)
    line_of_sight: LineOfSightParams

    def compute_transmitters(self) -> NDArray[np.float64]:
        """Returns (B, 2) row, col: the known positions, or the samples' geometric medians (Weiszfeld)."""
        if self.known_transmitters is not None:
            return self.known_transmitters.numpy(force=True).copy()
        samples = self.sample.transmitter_samples.numpy(force=True).astype(np.float64)
        positions = samples[..., POSITION_COLUMNS]
        probabilities = samples[..., PROBABILITY_COLUMN, None]
        medians = (probabilities * positions).sum(1)
        for _ in range(WEISZFELD_ITERATION_COUNT):
            distances = np.sqrt(np.square(positions - medians[:, None]).sum(2, keepdims=True))
            weights = probabilities / (distances + WEISZFELD_EPSILON)
            medians = (weights * positions).sum(1) / weights.sum(1)
        return medians

    def count_candidates(self, map_index: int = 0) -> int:
        """Returns the maximum `count` of `suggest_pixels`."""
        return int(self.sample.masks[map_index, UNOBSERVED_MASK_INDEX].sum())

    def suggest_pixels(self, count: int, map_index: int = 0) -> NDArray[np.int64]:
        """Returns (count, 2) row, col: the readings that most reduce the total variance of a Gaussian model."""
        max_count = self.count_candidates(map_index)
        if not 0 <= count <= max_count:
            raise ValueError(f"between 0 and {max_count} readings can be suggested on this map, not {count}")
        columns, masks, samples, floor_db = (field[map_index].cpu() for field in self.sample)
        valid_mask, unobserved_mask = masks
        coordinates, std, features, losses = columns[:, valid_mask].tensor_split(
            [STD_COLUMN, FIRST_FEATURE_COLUMN, FIRST_LOSS_COLUMN]
        )
        deviations = _compute_weighted_deviations(coordinates, losses, samples, float(floor_db), self.line_of_sight)
        covariance, residual_std = _build_covariance(deviations, std[0], features)
        noise_variance = LOCAL_VARIANCE_FRACTION * residual_std**2
        indices = _select_greedily(covariance, noise_variance, unobserved_mask[valid_mask], count)
        return coordinates.T.long().numpy()[indices]


def _compute_weighted_deviations(
    coordinates: Tensor, losses: Tensor, samples: Tensor, floor_db: float, line_of_sight: LineOfSightParams
) -> Tensor:
    """Returns (sample_count, n) fp64, whose Gram matrix is the covariance of the samples' signals at n pixels.

    coordinates: (2, n). losses: (S, n). samples: one map's `Posterior.samples`.
    """

    def compute_signals(single_samples: Tensor, single_losses: Tensor) -> Tensor:
        means, _, _ = compute_mixture_moments(coordinates[None], single_losses, single_samples, line_of_sight)
        return means

    # A batch of mixtures with one sample each, whose means are the samples' signals.
    single_samples = samples[:, None].clone()
    single_samples[..., PROBABILITY_COLUMN] = 1
    simulated, los_samples = single_samples.tensor_split([len(losses)])
    no_losses = losses.new_empty(len(los_samples), 0, losses.shape[1])
    signal_db = torch.cat([compute_signals(simulated, losses[:, None]), compute_signals(los_samples, no_losses)])
    signal_db = signal_db.clamp(min=floor_db).double()
    probabilities = samples[:, PROBABILITY_COLUMN].double()
    return ((signal_db - probabilities @ signal_db) * probabilities[:, None].sqrt())[probabilities > 0]


def _build_covariance(deviations: Tensor, std: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the signal's covariance, (n, n), and the standard deviation of its kriged part, (n,).

    deviations: from `_compute_weighted_deviations`. std: (n,), the predicted total. features: (FEATURE_COUNT, n).
    """
    variance = std.double().square()
    residual_variance = (variance - deviations.square().sum(0)).maximum(variance * MIN_RESIDUAL_VARIANCE_FRACTION)
    residual_std = residual_variance.sqrt()
    feature_rows = features.T.double()
    correlations = (-CORRELATION_DECAY * torch.cdist(feature_rows, feature_rows)).exp()
    return deviations.T @ deviations + residual_std[:, None] * residual_std * correlations, residual_std


def _select_greedily(covariance: Tensor, noise_variance: Tensor, candidate_mask: Tensor, count: int) -> list[int]:
    """Selects the candidate that most reduces the trace of `covariance`, and conditions on it, `count` times."""
    candidate_mask = candidate_mask.clone()
    indices = []
    for _ in range(count):
        reading_variance = covariance.diagonal() + noise_variance + VARIANCE_EPSILON
        variance_reduction = covariance.square().sum(0) / reading_variance
        index = int(torch.where(candidate_mask, variance_reduction, -1).argmax())
        covariance = covariance.addr(covariance[index], covariance[index], alpha=-1 / float(reading_variance[index]))
        candidate_mask[index] = False
        indices.append(index)
    return indices

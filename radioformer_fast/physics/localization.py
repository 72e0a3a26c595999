"""The posterior over the transmitter, as weighted samples, for a batch of B maps of N pixels.

1. Path loss is reciprocal, so one simulation from each of a few readings, the anchors, gives the likelihood of every
   pixel as the transmitter's position. S pixels are sampled from this proposal distribution.
2. Each sample is simulated, and is weighted by the likelihood of the readings.
3. The samples compete with line-of-sight ("los") candidates, which cast no shadows and may be off the map.

Tensors are padded to the maximum numbers of anchors and samples. The kernels skip the padding by masks on the device.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from radioformer_fast.kernels.ops.posterior import MAX_EVIDENCE_READINGS, compute_log_evidence, marginalize_regimes
from radioformer_fast.kernels.ops.propagation import compute_path_loss
from radioformer_fast.kernels.ops.selection import (
    SelectedReadings,
    SelectedSamples,
    resample_systematic,
    select_readings,
    select_samples,
    snap_to_pixels,
)
from radioformer_fast.utils.batch_ops import build_valid_mask, compute_logsumexp, gather_columns

from .constants import REFINEMENT_RADIUS, PriorConstants
from .geometry import MapGeometry
from .observations import Observations

# Exponents on a sample's weight, if the path-loss model fits exactly and if not. A single simulation can misplace
# entire shadows, so the mean of several has a lower error than the best one.
EXACT_TEMPERING_EXPONENT = 0.5
INEXACT_TEMPERING_EXPONENT = 0.3
CONVERGENCE_RADIUS = 3 / 256  # of the map's extent: with particles this close, more simulations would add nothing
REDUNDANCY_SCALE = 0.04  # of the map's extent: readings this close share one likelihood weight
ANCHOR_DB_PER_DECADE = 25  # of priority in the farthest-point sampling of the anchors
LIKELIHOOD_DB_PER_DECADE = 100  # the same for the readings that weight the samples
ANCHOR_SWEEP_COUNT = 12
SAMPLE_SWEEP_COUNT = 14
LOS_SAMPLE_COUNT = 32
CERTAINTY_THRESHOLD = 0.995  # a higher probability of the simulated samples is rounded to 1, to skip the others
MASK_LOG_MASS = -1e30  # of padding; unlike -inf, it gives no NaN in a softmax
OFF_MAP_LOG_WEIGHT = -1e9

# The columns of `SelectedSamples.flags`.
EXACT_FLAG = 0
CONVERGED_FLAG = 1

# The columns of `Posterior.samples`. The height is column 2, the intercept column 4, and the bearing columns 7 and 8.
POSITION_COLUMNS = slice(0, 2)
PROBABILITY_COLUMN = 3
SLOPE_COLUMN = 5
SHADOW_COLUMN = 6


class Posterior(NamedTuple):
    """The first S samples are simulated, and the other LOS_SAMPLE_COUNT have line of sight everywhere."""

    samples: Tensor  # (B, S + LOS_SAMPLE_COUNT, 9): position, probability and regression coefficients
    losses: Tensor  # (B, S, N) in dB, uninitialized for padding samples
    loss_indices: Tensor  # (B, S) int64: each sample's index in `losses`, which is 0 for a padding sample
    noise: Tensor  # (B, 2) fp64: a reading's variance in line of sight, and `RegressionPrior.shadow_variance`
    simulated_probability: Tensor  # (B, 1) fp64: the total of the simulated samples

    def gather_losses(self, pixels: Tensor) -> Tensor:
        """Returns the simulated samples' losses at `pixels`, (B, n), as (B, S, n)."""
        return _gather_losses(self.losses, self.loss_indices[:, :, None], pixels[:, None])


class _Candidates(NamedTuple):
    """n weighted positions of the transmitter, in R regimes."""

    positions: Tensor  # (B, 3, n)
    log_masses: Tensor  # (B, R, n) fp64
    coefficients: Tensor  # (B, R, TERM_COUNT, n)


def infer_transmitter_posterior(
    geometry: MapGeometry, observations: Observations, constants: PriorConstants
) -> Posterior:
    """Runs the three steps of the module docstring. A known transmitter replaces the first."""
    if observations.transmitters is None:
        proposal = _propose_samples(geometry, observations, constants)
    else:
        proposal = _repeat_known_transmitters(geometry, observations.transmitters, constants)
    is_exact = proposal.flags[:, EXACT_FLAG, None]
    positions = gather_columns(geometry.positions, proposal.pixels)
    losses, loss_indices = _simulate_samples(geometry, positions, proposal.log_weights, is_exact, constants)

    selected = _select_readings(observations, MAX_EVIDENCE_READINGS, LIKELIHOOD_DB_PER_DECADE, constants)
    reading_pixels = observations.pixels.gather(1, selected.indices)
    reading_losses = _gather_losses(losses, loss_indices[:, None], reading_pixels[:, :, None])
    simulated = _score_candidates(positions, reading_losses, proposal.log_weights, selected, observations, constants)
    line_of_sight = _score_los_candidates(selected, observations, constants)

    samples, noise, simulated_probability = _combine_candidates(simulated, line_of_sight, is_exact, constants)
    return Posterior(samples, losses, loss_indices, noise, simulated_probability)


# Step 1: the proposal


def _propose_samples(geometry: MapGeometry, observations: Observations, constants: PriorConstants) -> SelectedSamples:
    """Samples the posterior of the initial anchors, or of all anchors for maps where that has not converged."""
    initial_count, refined_count = constants.settings.hyperpriors.anchor_counts
    anchors = _select_readings(observations, initial_count, ANCHOR_DB_PER_DECADE, constants)
    initial_losses = _simulate_anchors(geometry, observations, anchors, 0, None, constants)
    initial = _sample_anchor_posterior(geometry, observations, anchors, [initial_losses], None, constants)
    if min(refined_count, observations.readings.shape[1]) <= initial_count:
        return initial

    # Farthest-point sampling is greedy, so the initial anchors are a prefix of these.
    is_refined = ~initial.flags[:, CONVERGED_FLAG] & (observations.counts > initial_count)
    anchors = _select_readings(observations, refined_count, ANCHOR_DB_PER_DECADE, constants)
    added_losses = _simulate_anchors(geometry, observations, anchors, initial_count, is_refined, constants)
    all_losses = [initial_losses, added_losses]
    refined = _sample_anchor_posterior(geometry, observations, anchors, all_losses, is_refined, constants)
    return SelectedSamples(
        pixels=torch.where(is_refined[:, None], refined.pixels, initial.pixels),
        log_weights=torch.where(is_refined[:, None, None], refined.log_weights, initial.log_weights),
        flags=torch.where(is_refined[:, None], refined.flags, initial.flags),
    )


def _simulate_anchors(
    geometry: MapGeometry,
    observations: Observations,
    anchors: SelectedReadings,
    start_index: int,
    active_maps: Tensor | None,
    constants: PriorConstants,
) -> Tensor:
    """Returns the losses (B, n, N) from the anchors at `start_index` and after. active_maps: (B,) bool, or all."""
    anchor_count = anchors.indices.shape[1]
    pixels = observations.pixels.gather(1, anchors.indices[:, start_index:])
    positions = F.pad(gather_columns(geometry.coordinates, pixels), (0, 0, 0, 1))  # at height 0
    active_mask = build_valid_mask(observations.counts, anchor_count)[:, start_index:]
    if active_maps is not None:
        active_mask = active_mask & active_maps[:, None]
    params = constants.anchor_params[start_index:anchor_count].expand(len(pixels), -1, -1)
    return _simulate_losses(geometry, positions, params, active_mask, constants.settings.backend, is_anchor=True)


def _sample_anchor_posterior(
    geometry: MapGeometry,
    observations: Observations,
    anchors: SelectedReadings,
    anchor_losses: list[Tensor],
    active_maps: Tensor | None,
    constants: PriorConstants,
) -> SelectedSamples:
    """Computes every pixel's posterior given the anchors, and samples it. `anchor_losses` has one or two parts."""
    backend = constants.settings.backend
    log_evidence, _ = compute_log_evidence(
        geometry.positions,
        anchor_losses,
        anchors.table,
        anchors.summaries,
        constants.proposal_regimes,
        constants.line_of_sight,
        position_priors=observations.position_priors,
        active=active_maps,
        backend=backend,
    )
    marginals = marginalize_regimes(
        log_evidence, geometry.regions, geometry.log_priors, constants.exact_regimes, active_maps, backend
    )
    return select_samples(
        marginals,
        geometry.regions,
        geometry.log_priors,
        geometry.occupancy.shape[2],
        constants.settings.hyperpriors.sample_counts,
        CONVERGENCE_RADIUS * constants.extent,
        active_maps,
        backend,
    )


def _repeat_known_transmitters(
    geometry: MapGeometry, transmitters: Tensor, constants: PriorConstants
) -> SelectedSamples:
    """Returns samples at the pixels nearest to `transmitters`, (B, 2). Those off the map get a negligible weight."""
    map_count = len(transmitters)
    regime_count = len(constants.exact_regimes)
    sample_count = constants.settings.hyperpriors.sample_counts.converged
    pixels = snap_to_pixels(geometry.roof_mask, transmitters[:, None], constants.settings.backend).nearest
    offsets = gather_columns(geometry.coordinates, pixels) - transmitters[..., None]
    log_weights = transmitters.new_full((map_count, regime_count, sample_count), -math.log(sample_count))
    log_weights.masked_fill_(offsets.abs().amax(1, keepdim=True) > 0.5, OFF_MAP_LOG_WEIGHT)
    flags = pixels.new_full((map_count, 2), any(constants.exact_regimes), dtype=torch.bool)
    return SelectedSamples(pixels.expand(-1, sample_count), log_weights, flags)


def _select_readings(
    observations: Observations, max_count: int, db_per_decade: float, constants: PriorConstants
) -> SelectedReadings:
    return select_readings(
        observations.readings,
        observations.counts,
        observations.bounds,
        max_count,
        db_per_decade,
        REDUNDANCY_SCALE * constants.extent,
        constants.settings.backend,
    )


# Step 2: simulation and likelihood


def _simulate_samples(
    geometry: MapGeometry, positions: Tensor, log_weights: Tensor, is_exact: Tensor, constants: PriorConstants
) -> tuple[Tensor, Tensor]:
    """Returns the `losses` and `loss_indices` of `Posterior`. positions: (B, 3, S). is_exact: (B, 1) bool."""
    sample_count = positions.shape[2]
    valid_mask = log_weights[:, 0] > MASK_LOG_MASS
    inexact_params, exact_params = constants.sample_params[:, :sample_count]
    params = torch.where(is_exact[..., None], exact_params, inexact_params)
    losses = _simulate_losses(geometry, positions, params, valid_mask, constants.settings.backend, is_anchor=False)
    return losses, torch.arange(sample_count, device=losses.device) * valid_mask


def _simulate_losses(
    geometry: MapGeometry, positions: Tensor, params: Tensor, active_mask: Tensor, backend: str, *, is_anchor: bool
) -> Tensor:
    """Returns the losses (B, n, N) from `positions`, (B, 3, n). params: (B, n, 14). active_mask: (B, n) bool."""
    rows, cols, heights = positions.unbind(1)
    sources = torch.stack([rows, cols, heights.sign()], 2).int()
    losses = compute_path_loss(
        geometry.occupancy,
        sources.flatten(0, 1),
        params.flatten(0, 1),
        active=active_mask.flatten(),
        extend_into_walls=not is_anchor,
        sweep_count=ANCHOR_SWEEP_COUNT if is_anchor else SAMPLE_SWEEP_COUNT,
        backend=backend,
    )
    return losses.view(*active_mask.shape, -1)


def _gather_losses(losses: Tensor, loss_indices: Tensor, pixels: Tensor) -> Tensor:
    """Returns losses[map, loss_indices, pixels], for three-dimensional `loss_indices` and `pixels` that broadcast."""
    offsets = pixels.add(loss_indices, alpha=losses.shape[2])
    return losses.flatten(1).gather(1, offsets.flatten(1)).view(offsets.shape)


def _score_candidates(
    positions: Tensor,
    losses: Tensor | None,
    log_priors: Tensor | float,
    selected: SelectedReadings,
    observations: Observations,
    constants: PriorConstants,
) -> _Candidates:
    """Scores `positions`, (B or 1, 3, n), in the simulated regimes, or without `losses` in the line-of-sight ones."""
    log_evidence, coefficients = compute_log_evidence(
        positions,
        [] if losses is None else [losses],
        selected.table,
        selected.summaries,
        constants.los_regimes if losses is None else constants.simulated_regimes,
        constants.line_of_sight,
        position_priors=observations.position_priors,
        fit_bearing=True,
        backend=constants.settings.backend,
    )
    assert coefficients is not None
    log_masses = log_evidence.double().add_(log_priors)
    return _Candidates(positions.expand(len(coefficients), -1, -1), log_masses, coefficients)


# Step 3: the line-of-sight alternative


def _score_los_candidates(
    selected: SelectedReadings, observations: Observations, constants: PriorConstants
) -> _Candidates:
    """Scores a coarse lattice of positions, in which a finer lattice replaces the neighborhood of the best one."""

    def score_positions(coordinates: Tensor, heights: Tensor, log_prior: Tensor | float) -> _Candidates:
        positions = torch.cat([coordinates, heights.expand(len(coordinates), -1, -1)], 1)
        return _score_candidates(positions, None, log_prior, selected, observations, constants)

    coordinates, heights = constants.los_positions.split(2, 1)
    if observations.transmitters is not None:  # only the height is unknown
        coordinates = observations.transmitters.float()[..., None].expand(-1, -1, LOS_SAMPLE_COUNT)
        return score_positions(coordinates, heights[..., :LOS_SAMPLE_COUNT], -math.log(LOS_SAMPLE_COUNT))

    coarse_count = coordinates.shape[2]
    fine_count = constants.refinement_offsets.shape[2]
    coarse = _score_candidates(
        constants.los_positions, None, -math.log(coarse_count), selected, observations, constants
    )
    best = gather_columns(coordinates, coarse.log_masses.amax(1).argmax(1, keepdim=True))
    is_replaced = (coordinates - best).square_().sum(1, keepdim=True) <= (REFINEMENT_RADIUS * constants.extent) ** 2
    fine_log_prior = (is_replaced.sum(2, keepdim=True, dtype=torch.float64) / (coarse_count * fine_count)).log()
    fine = score_positions(best + constants.refinement_offsets, heights[..., ::2], fine_log_prior)
    coarse.log_masses.masked_fill_(is_replaced, MASK_LOG_MASS)
    return _Candidates(*(torch.cat(pair, -1) for pair in zip(coarse, fine, strict=True)))


def _combine_candidates(
    simulated: _Candidates, line_of_sight: _Candidates, is_exact: Tensor, constants: PriorConstants
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes both sets jointly. Returns the `samples`, `noise` and `simulated_probability` of `Posterior`."""
    log_masses = compute_logsumexp(simulated.log_masses, 1)
    los_log_masses = compute_logsumexp(line_of_sight.log_masses, 1)
    log_odds = compute_logsumexp(log_masses, 1) - compute_logsumexp(los_log_masses, 1)
    simulated_probability = log_odds.sigmoid()[:, None]
    simulated_probability.masked_fill_(simulated_probability > CERTAINTY_THRESHOLD, 1)
    los_probability = 1 - simulated_probability

    tempered = torch.where(is_exact, log_masses * EXACT_TEMPERING_EXPONENT, log_masses * INEXACT_TEMPERING_EXPONENT)
    samples, regime_probabilities = _build_samples(simulated, tempered.softmax(1) * simulated_probability)
    los_log_probabilities = los_log_masses.log_softmax(1)
    los_samples, los_regime_probabilities = _build_samples(line_of_sight, los_log_probabilities.exp() * los_probability)
    los_samples = _resample_los(los_samples, los_log_probabilities, los_probability, constants.settings.backend)

    regime_probabilities = torch.cat([regime_probabilities, los_regime_probabilities], 1)
    noise = (regime_probabilities[..., None] * constants.noise_parameters).sum(1)
    return torch.cat([samples.mT, los_samples.mT], 1), noise, simulated_probability


def _build_samples(candidates: _Candidates, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the samples (B, 9, n), averaged over the regimes, and the regimes' probabilities (B, R)."""
    responsibilities = candidates.log_masses.softmax(1)
    coefficients = (responsibilities[:, :, None] * candidates.coefficients).sum(1)
    samples = torch.cat([candidates.positions, probabilities[:, None].float(), coefficients.float()], 1)
    return samples, (responsibilities * probabilities[:, None]).sum(2)


def _resample_los(samples: Tensor, log_probabilities: Tensor, total_probability: Tensor, backend: str) -> Tensor:
    """Resamples (B, 9, n) to (B, 9, LOS_SAMPLE_COUNT), with probabilities that sum to `total_probability`, (B, 1).

    The first copy of a sample gets the probability of all its copies, so that the kernels skip the others.
    """
    indices, _ = resample_systematic(log_probabilities.float(), LOS_SAMPLE_COUNT, backend=backend)
    copy_counts = (indices[:, :, None] == indices[:, None]).sum(2)
    copy_counts[:, 1:].mul_(indices[:, 1:] != indices[:, :-1])
    resampled = gather_columns(samples, indices)
    resampled[:, PROBABILITY_COLUMN] = copy_counts * (total_probability / LOS_SAMPLE_COUNT)
    return resampled

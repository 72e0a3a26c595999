"""The kernels of ops/posterior.py in PyTorch. They process one map and one chunk of points at a time, to bound memory.

`line_of_sight` is a `LineOfSightParams`. A function that returns None writes into its last arguments.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from radioformer_fast.kernels.physics_launch import list_active_maps

TERM_COUNT = 5
ISOTROPIC_TERM_COUNT = 3  # without the two bearing terms
INTERCEPT_TERM = 0
SHADOW_TERM = 2
SAMPLE_PROBABILITY_COLUMN = 3
SAMPLE_WEIGHT_COLUMNS = slice(4, None)
SUMMARY_COUNT_COLUMN = 0
NEAR_VARIANCE = 16  # dB² at a distance of one pixel, from the transmitter's unknown position within its pixel
MAX_CHUNK_ELEMENTS = 1 << 20


def _iterate_chunks(point_count: int, row_count: int) -> Iterator[slice]:
    chunk_size = max(MAX_CHUNK_ELEMENTS // row_count, 1)
    return (slice(start, start + chunk_size) for start in range(0, point_count, chunk_size))


def _compute_terms(
    row_offsets: Tensor, col_offsets: Tensor, height: Tensor, losses: Tensor, line_of_sight: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Returns the terms (TERM_COUNT, K, N) and 1 / distance² (K, N). Rows beyond `losses` have line of sight."""
    pixel_size, los_db_per_decade, reference_loss_db = line_of_sight
    squared_distance = row_offsets**2 + col_offsets**2 + height**2
    los_loss = los_db_per_decade / 2 * (squared_distance * pixel_size**2).clamp(min=1).log10()
    loss = torch.cat([losses, los_loss[len(losses) :]])
    inverse_squared_distance = 1 / squared_distance.clamp(min=1)
    inverse_distance = inverse_squared_distance.sqrt()
    terms = [
        torch.ones_like(loss),
        reference_loss_db - loss,
        (loss - los_loss).relu(),
        row_offsets * inverse_distance,
        col_offsets * inverse_distance,
    ]
    return torch.stack(terms), inverse_squared_distance


def _fit_regime(
    terms: Tensor, inverse_squared_distance: Tensor, readings: Tensor, summary: Tensor, regression_prior: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the log evidence (N,) and the weights (T, N) for `terms`, (T, K, N), by reweighted least squares."""
    _, _, signal_db, reading_weight = readings.T[..., None]
    _, floor_db, known_intercept, typical_intercept, detected_weight = summary
    means, precisions, scalars = regression_prior.tensor_split([TERM_COUNT, 2 * TERM_COUNT])
    los_variance, shadow_variance, degrees_of_freedom, iteration_count, has_known_power, log_constant, log_density = (
        scalars.tolist()
    )
    prior_mean = means[: len(terms), None].clone()
    prior_mean[INTERCEPT_TERM] = known_intercept if has_known_power else typical_intercept
    prior_precision = precisions[: len(terms), None]
    is_censored = signal_db <= floor_db
    variance = (
        los_variance + shadow_variance * (terms[SHADOW_TERM] / 20) ** 3 + NEAR_VARIANCE * inverse_squared_distance
    )

    weights = prior_mean
    log_determinant = terms.new_zeros(())
    for iteration in range(int(iteration_count)):
        residual = signal_db - (weights[:, None] * terms).sum(0)
        squared_residual = residual**2 if iteration else variance
        irls_weight = reading_weight * (degrees_of_freedom + 1) / (degrees_of_freedom * variance + squared_residual)
        weighted_terms = terms * (irls_weight * ~(is_censored & (residual >= 0)))
        hessian = torch.einsum("tkn,ukn->ntu", weighted_terms, terms) + prior_precision[:, 0].diag()
        gradient = (weighted_terms * residual).sum(1) + (prior_mean - weights) * prior_precision
        weights = weights + torch.linalg.solve(hessian, gradient.T).T
        log_determinant = hessian.logdet()

    residual = signal_db - (weights[:, None] * terms).sum(0)
    residual = torch.where(is_censored, residual.clamp(max=0), residual)
    misfit = (degrees_of_freedom + 1) * (residual**2 / (degrees_of_freedom * variance)).log1p()
    deviance = misfit + variance.log() * ~is_censored
    penalty = log_determinant + (prior_precision * (weights - prior_mean) ** 2).sum(0)
    log_evidence = log_constant + detected_weight * log_density - ((reading_weight * deviance).sum(0) + penalty) / 2
    return log_evidence, weights


def compute_log_evidence(
    positions: Tensor,
    losses: Sequence[Tensor],
    readings: Tensor,
    summaries: Tensor,
    regression_priors: Tensor,
    line_of_sight: Sequence[float],
    position_priors: Tensor | None,
    active: Tensor | None,
    evidence: Tensor,
    weights: Tensor | None,
) -> None:
    positions = positions.expand(len(readings), -1, -1)
    term_count = ISOTROPIC_TERM_COUNT if weights is None else TERM_COUNT
    for map_index in list_active_maps(len(readings), active):
        summary = summaries[map_index]
        reading_count = int(summary[SUMMARY_COUNT_COLUMN])
        map_readings = readings[map_index, :reading_count]
        reading_rows, reading_cols, _, _ = map_readings.T[..., None]
        for chunk in _iterate_chunks(positions.shape[2], reading_count):
            row, col, height = positions[map_index, :, chunk]
            loss_parts = [part[map_index, :, chunk] for part in losses] or [row.new_empty(0, len(row))]
            chunk_losses = torch.cat(loss_parts)[:reading_count]
            terms, inverse_squared_distance = _compute_terms(
                reading_rows - row, reading_cols - col, height, chunk_losses, line_of_sight
            )
            for regime_index, regression_prior in enumerate(regression_priors):
                log_evidence, fitted_weights = _fit_regime(
                    terms[:term_count], inverse_squared_distance, map_readings, summary, regression_prior
                )
                evidence[map_index, regime_index, chunk] = log_evidence
                if weights is not None:
                    weights[map_index, regime_index, :, chunk] = fitted_weights
        if position_priors is not None:
            center, inverse_squared_scale = position_priors[map_index].split(2)
            squared_distance = (positions[map_index, :2] - center[:, None]).square().sum(0)
            evidence[map_index] -= 3 * (squared_distance * inverse_squared_scale).log1p()


def marginalize_regimes(evidence: Tensor, regions: Tensor, log_priors: Tensor, exact_regimes: Sequence[bool]) -> Tensor:
    log_masses = evidence + log_priors.take_along_dim(regions.long()[:, None], 2)
    inexact_mask = ~torch.tensor(exact_regimes, device=evidence.device)[:, None]
    return torch.stack([log_masses.logsumexp(1), log_masses.masked_fill(inexact_mask, -1e30).logsumexp(1)], 1)


def compute_mixture_moments(
    coordinates: Tensor, losses: Tensor, samples: Tensor, line_of_sight: Sequence[float], output: Tensor
) -> None:
    for map_index, (point_rows, point_cols) in enumerate(coordinates.expand(len(samples), -1, -1)):
        used_mask = samples[map_index, :, SAMPLE_PROBABILITY_COLUMN] != 0
        columns = samples[map_index, used_mask].T[..., None]
        row, col, height, probability = columns[: SAMPLE_WEIGHT_COLUMNS.start]
        for chunk in _iterate_chunks(len(point_rows), len(row)):
            chunk_losses = losses[map_index, :, chunk][used_mask[: losses.shape[1]]]
            terms, _ = _compute_terms(
                point_rows[chunk] - row, point_cols[chunk] - col, height, chunk_losses, line_of_sight
            )
            signal_db = (columns[SAMPLE_WEIGHT_COLUMNS] * terms).sum(0)
            mean = (probability * signal_db).sum(0)
            std = (probability * (signal_db - mean) ** 2).sum(0).sqrt()
            mean_shadow = (probability * terms[SHADOW_TERM]).sum(0)
            output[:, map_index, chunk] = torch.stack([mean, std, mean_shadow])


def compute_kernel_sums(features: Tensor, centers: Tensor, weights: Tensor, counts: Tensor, output: Tensor) -> None:
    for map_index, center_count in enumerate(counts.tolist()):
        map_centers = centers[map_index, :center_count]
        map_weights = weights[map_index, :center_count]
        for chunk in _iterate_chunks(features.shape[2], center_count):
            points = features[map_index, :, chunk].T
            distance = torch.cdist(map_centers, points, compute_mode="donot_use_mm_for_euclid_dist")
            sums = [map_weights @ (-(power * distance).clamp(max=30)).exp() for power in (1, 4, 16, 64)]
            max_correlation = (-distance.amin(0)).exp()
            output[map_index, :, chunk] = torch.stack([*sums, max_correlation])

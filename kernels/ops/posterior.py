"""The kernels of the transmitter posterior, for a batch of B maps. Tensors are fp32 and on one device.

A transmitter's signal at a point, in dB, is linear in `TERM_COUNT` terms: 1; `reference_loss_db` minus the path loss;
the shadow, which is the path loss in excess of line of sight; and the two components of the bearing from the
transmitter.

A leading dimension C is B, or 1 for a tensor that all maps share. `active` is (B,) bool: a map where it is False is
skipped, its inputs may be uninitialized, and its outputs are uninitialized.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from radioformer_fast.kernels import extension
from radioformer_fast.kernels.physics_launch import launch_kernel, to_batched
from radioformer_fast.kernels.reference import posterior as posterior_reference
from radioformer_fast.kernels.reference.posterior import TERM_COUNT

FEATURE_COUNT = 10
SCALE_COUNT = 4
MAX_EVIDENCE_READINGS = 128


class LineOfSightParams(NamedTuple):
    pixel_size: float  # in meters
    los_db_per_decade: float
    reference_loss_db: float  # subtracted from each loss, so that the first two terms are nearly independent


def compute_log_evidence(
    positions: Tensor,
    losses: Sequence[Tensor],
    readings: Tensor,
    summaries: Tensor,
    regression_priors: Tensor,
    line_of_sight: LineOfSightParams,
    *,
    position_priors: Tensor | None = None,
    active: Tensor | None = None,
    fit_bearing: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Scores N candidate transmitter positions against K readings, by robust Bayesian regression in R regimes.

    positions: (C, 3, N) row, col and height, in pixels.
    losses: in dB from each position to each reading, (B, K, N) in one or two parts along K. Empty means line of sight.
    readings, summaries: (B, K, 4) and (B, 5), the `table` and `summaries` of `select_readings`.
    regression_priors: (R, 17), each row from `RegressionPrior.to_kernel_row`.
    position_priors: (B, 3) row, col and 1 / scale² of a Student's t distribution over the position.
    fit_bearing: whether the regression includes the two bearing terms.
    Returns the log of each regime's prior probability × evidence, (B, R, N), and with `fit_bearing` the terms' fitted
    weights, (B, R, TERM_COUNT, N).
    """
    map_count, padded_count, _ = readings.shape
    if padded_count > MAX_EVIDENCE_READINGS:
        raise ValueError(f"readings must have at most {MAX_EVIDENCE_READINGS} rows for each map, not {padded_count}")
    position_count = positions.shape[2]
    regime_count = len(regression_priors)
    evidence = positions.new_empty(map_count, regime_count, position_count)
    weights = positions.new_empty(map_count, regime_count, TERM_COUNT, position_count) if fit_bearing else None
    if not extension.should_use_extension(backend, positions):
        posterior_reference.compute_log_evidence(
            positions,
            losses,
            readings,
            summaries,
            regression_priors,
            line_of_sight,
            position_priors,
            active,
            evidence,
            weights,
        )
        return evidence, weights
    params = extension.bindings.LogEvidenceParams(
        line_of_sight=line_of_sight,
        positions=to_batched(positions),
        first_losses=to_batched(losses[0] if losses else None),
        other_losses=to_batched(losses[1] if len(losses) > 1 else None),
        readings=readings,
        summaries=summaries,
        regression_priors=regression_priors,
        position_priors=position_priors,
        active=active,
        map_count=map_count,
        element_count=position_count,
        first_loss_count=losses[0].shape[1] if losses else 0,
        padded_reading_count=padded_count,
        regime_count=regime_count,
        evidence=evidence,
        weights=weights,
    )
    launch_kernel(params, positions.device)
    return evidence, weights


def marginalize_regimes(
    evidence: Tensor,
    regions: Tensor,
    log_priors: Tensor,
    exact_regimes: Sequence[bool],
    active: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Returns (B, 2, N): the log of each position's posterior mass, summed over all regimes and over the exact ones.

    evidence: (B, R, N), as logarithms. regions: (C, N), each position's region index from 0 to 3.
    log_priors: (C, R, 4), the log prior of a position in each region. exact_regimes: one flag for each regime.
    """
    if not extension.should_use_extension(backend, evidence):
        return posterior_reference.marginalize_regimes(evidence, regions, log_priors, exact_regimes)
    map_count, regime_count, position_count = evidence.shape
    marginals = evidence.new_empty(map_count, 2, position_count)
    params = extension.bindings.MarginalizationParams(
        evidence=evidence,
        regions=to_batched(regions),
        log_priors=to_batched(log_priors),
        active=active,
        map_count=map_count,
        element_count=position_count,
        regime_count=regime_count,
        exact_regime_bits=sum(is_exact << index for index, is_exact in enumerate(exact_regimes)),
        marginals=marginals,
    )
    launch_kernel(params, evidence.device)
    return marginals


def compute_mixture_moments(
    coordinates: Tensor, losses: Tensor, samples: Tensor, line_of_sight: LineOfSightParams, backend: str = "auto"
) -> Tensor:
    """Returns (3, B, N) in dB: at each point, the mean signal of D posterior samples, its std, and the mean shadow.

    coordinates: (C, 2, N) row and col.
    losses: (B, S, N) in dB for the first S samples; the others have line of sight everywhere.
    samples: (B, D, 4 + TERM_COUNT) row, col, height, probability, and the terms' weights. A sample of probability 0 is
        skipped, and its losses may be uninitialized.
    """
    map_count, sample_count, _ = samples.shape
    point_count = coordinates.shape[2]
    output = coordinates.new_empty(3, map_count, point_count)
    if not extension.should_use_extension(backend, coordinates):
        posterior_reference.compute_mixture_moments(coordinates, losses, samples, line_of_sight, output)
        return output
    params = extension.bindings.MixtureMomentsParams(
        line_of_sight=line_of_sight,
        coordinates=to_batched(coordinates),
        losses=losses,
        samples=samples,
        map_count=map_count,
        element_count=point_count,
        simulated_count=losses.shape[1],
        sample_count=sample_count,
        output=output,
    )
    launch_kernel(params, coordinates.device)
    return output


def compute_kernel_sums(
    features: Tensor, centers: Tensor, weights: Tensor, counts: Tensor, backend: str = "auto"
) -> Tensor:
    """Returns (B, SCALE_COUNT + 1, N): the weighted sums of e, e⁴, e¹⁶ and e⁶⁴ over the centers, and the maximum e.

    e is exp(-distance) between a point's features and a center.
    features: (B, FEATURE_COUNT, N). centers: (B, K, FEATURE_COUNT). weights: (B, K).
    counts: (B,) int64, the number of valid centers of each map.
    """
    map_count, _, point_count = features.shape
    output = features.new_empty(map_count, SCALE_COUNT + 1, point_count)
    if not extension.should_use_extension(backend, features):
        posterior_reference.compute_kernel_sums(features, centers, weights, counts, output)
        return output
    params = extension.bindings.KernelSumParams(
        features=features,
        centers=centers,
        weights=weights,
        reading_counts=counts,
        map_count=map_count,
        element_count=point_count,
        padded_reading_count=centers.shape[1],
        output=output,
    )
    launch_kernel(params, features.device)
    return output

"""Kriging of the residuals from the posterior mean signal, for a batch of B maps with K readings, in fp64.

Distances are measured in a feature space: two points are correlated if they are close and have similar shadows in each
simulation. The covariance is a mixture of exponentials of that distance at SCALE_COUNT scales, plus a nugget. The
mixture weights are estimated from the readings.
"""

import math

import torch
from torch import Tensor

from radioformer_fast.kernels.ops.covariance import MAX_SYSTEM_SIZE, solve_covariance
from radioformer_fast.kernels.ops.selection import BLOCK_SIZE, select_blocks
from radioformer_fast.utils.batch_ops import build_valid_mask, compute_logsumexp, gather_rows

from .constants import PriorConstants

# A Gaussian hyperprior on the range and the log nugget. Its mean is interpolated by the noise ratio, between the values
# for an exact simulator and those for noisy readings.
EXACT_RANGE = 0.0
NOISY_RANGE = 1.3
RANGE_STD = 0.5
EXACT_NUGGET = 0.003
NOISY_NUGGET = 0.15
LOG_NUGGET_STD = 0.9
PRIOR_PSEUDO_COUNT = 4  # the weight, in readings, of the prior that the normalized residuals have unit variance

# The columns of the table that `estimate_covariance` divides into blocks.
FEATURE_COLUMNS = slice(0, -2)
RESIDUAL_COLUMN = -2
LOG_STD_COLUMN = -1


def estimate_covariance(
    features: Tensor,
    residuals: Tensor,
    expected_std: Tensor,
    counts: Tensor,
    noise_ratio: Tensor,
    constants: PriorConstants,
) -> tuple[Tensor, Tensor]:
    """Estimates the covariance of residuals / expected_std, by Bayesian averaging over `constants.kriging_mixtures`.

    features: (B, K, FEATURE_COUNT) at the readings, of which the first two are the scaled coordinates.
    residuals, expected_std: (B, K) in dB.
    counts: (B,), of the valid readings. A map with 0 is skipped.
    noise_ratio: (B, 1), from 0 if the simulator is exact to 1 for noisy readings.
    Returns the posterior mean of the scales' weights and the nugget, (B, SCALE_COUNT + 1), and the log evidence, (B,),
    up to a term that depends only on the count.
    """
    backend = constants.settings.backend
    table = torch.cat([features, torch.stack([residuals / expected_std, expected_std.log()], 2)], 2)
    blocks, block_sizes = _split_into_blocks(table, counts, backend)
    deviances, variances = _compute_deviances(blocks, block_sizes, constants.kriging_mixtures, backend)
    log_posterior = _add_hyperprior_penalty(deviances, noise_ratio, constants.kriging_candidates).mul_(-0.5)
    mixtures = ((log_posterior.softmax(1) * variances)[..., None] * constants.kriging_mixtures).sum(1)
    log_jacobians = (blocks[..., LOG_STD_COLUMN] * build_valid_mask(block_sizes, blocks.shape[2])).sum((1, 2))
    return mixtures, compute_logsumexp(log_posterior, 1) - log_jacobians


def _split_into_blocks(table: Tensor, counts: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Returns G blocks of rows of `table`, (B, G, n, columns), and their sizes, (B, G).

    With more than BLOCK_SIZE readings, the likelihood is approximated by that of a few independent blocks.
    """
    if table.shape[1] <= BLOCK_SIZE:
        return table[:, None], counts[:, None]
    indices, block_sizes = select_blocks(table[..., :2].float(), counts, backend)
    return gather_rows(table, indices.flatten(1)).unflatten(1, indices.shape[1:]), block_sizes


def _compute_deviances(blocks: Tensor, block_sizes: Tensor, mixtures: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """For each of Q `mixtures`, returns -2 × the log likelihood and the fitted overall variance, each (B, Q)."""
    right_sides = blocks[:, :, None, :, RESIDUAL_COLUMN]
    correlations = _compute_correlations(blocks[..., FEATURE_COLUMNS])
    solutions, log_determinants = solve_covariance(correlations, mixtures, right_sides, block_sizes, backend)
    degrees_of_freedom = block_sizes.sum(1, keepdim=True) + PRIOR_PSEUDO_COUNT
    quadratic_forms = (solutions * right_sides[:, :, None]).sum((1, 3, 4))
    variances = (quadratic_forms + PRIOR_PSEUDO_COUNT) / degrees_of_freedom
    return log_determinants.sum(1) + degrees_of_freedom * variances.log(), variances


def _add_hyperprior_penalty(deviances: Tensor, noise_ratio: Tensor, candidates: Tensor) -> Tensor:
    """Adds -2 × the log hyperprior of `candidates`, (2, Q), to `deviances`, (B, Q), in place."""
    ranges, log_nuggets = candidates
    range_offsets = (ranges - EXACT_RANGE).sub(noise_ratio, alpha=NOISY_RANGE - EXACT_RANGE)
    log_nugget_span = math.log(NOISY_NUGGET / EXACT_NUGGET)
    nugget_offsets = (log_nuggets - math.log(EXACT_NUGGET)).sub(noise_ratio, alpha=log_nugget_span)
    deviances.addcmul_(range_offsets, range_offsets, value=RANGE_STD**-2)
    return deviances.addcmul_(nugget_offsets, nugget_offsets, value=LOG_NUGGET_STD**-2)


def solve_kriging(
    mixtures: Tensor, features: Tensor, right_sides: Tensor, counts: Tensor, slope_std: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Solves universal kriging with two drift terms, whose slopes have a zero-mean Gaussian prior.

    mixtures: (B, SCALE_COUNT + 1), from `estimate_covariance`. `features` and `counts` are as in that function.
    right_sides: (B, 3, K), the residuals and the two drifts at the readings.
    slope_std: (B, 1), of the slopes' prior.
    Returns the readings' weights for `compute_kernel_sums`, (B, K), and the posterior mean slopes, (B, 2).
    """
    correlations = _compute_correlations(features)[:, None]
    solutions, _ = solve_covariance(correlations, mixtures[:, None], right_sides[:, None], counts[:, None], backend)
    solutions = solutions[:, 0, 0]
    products = (right_sides[:, 1:, None] * solutions[:, None]).sum(3) * slope_std[..., None].square()
    slopes = _solve_slopes(products)
    return solutions[:, 0] - (solutions[:, 1:] * slopes[..., None]).sum(1), slopes


def _solve_slopes(products: Tensor) -> Tensor:
    """Solves (A + identity) slopes = b by Cramer's rule. products: (B, 2, 3), the columns of [b, A]; A is symmetric."""
    right_side = products[..., 0]
    diagonal = products.diagonal(1, 1, 2) + 1
    off_diagonal = products[:, 0, 2:]
    determinant = diagonal[:, :1] * diagonal[:, 1:] - off_diagonal.square()
    return (diagonal.flip(1) * right_side - off_diagonal * right_side.flip(1)) / determinant


def _compute_correlations(features: Tensor) -> Tensor:
    """(..., n, FEATURE_COUNT) -> exp(-distance), (..., n, n)."""
    mode = "use_mm_for_euclid_dist" if features.shape[-2] > MAX_SYSTEM_SIZE else "donot_use_mm_for_euclid_dist"
    return torch.cdist(features, features, compute_mode=mode).neg_().exp_()

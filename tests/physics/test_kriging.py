"""Residual kriging, against dense NumPy formulas that handle one map at a time and have no padding."""

import itertools
import math

import numpy as np
import pytest
import torch
from helpers import DEVICE

from radioformer_fast.kernels.ops.covariance import MAX_SYSTEM_SIZE
from radioformer_fast.kernels.ops.posterior import FEATURE_COUNT, SCALE_COUNT, compute_kernel_sums
from radioformer_fast.kernels.ops.selection import BLOCK_SIZE, select_blocks
from radioformer_fast.physics import kriging
from radioformer_fast.physics.constants import KRIGING_NUGGETS, KRIGING_RANGES, PriorConfig, get_constants
from radioformer_fast.physics.path_loss import PathLossParams

pytestmark = pytest.mark.parametrize("backend", ["auto", "reference"])

DECAY_RATES = (1, 4, 16, 64)  # of the four exponential scales
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}


def to_tensor(values):
    return torch.from_numpy(np.asarray(values)).to(DEVICE)


def make_features(rng, map_count, point_count):
    """Returns features whose distances make every scale matter."""
    features = rng.uniform(0, 0.03, (map_count, point_count, FEATURE_COUNT))
    features[..., :2] = rng.uniform(0, 0.7, (map_count, point_count, 2))
    return features


def compute_cross_covariance(first, second, mixture):
    distances = np.linalg.norm(first[:, None] - second, axis=2)
    return sum(weight * np.exp(-rate * distances) for weight, rate in zip(mixture[:-1], DECAY_RATES, strict=True))


def compute_covariance(features, mixture):
    return compute_cross_covariance(features, features, mixture) + mixture[-1] * np.eye(len(features))


def compute_expected_estimate(blocks, noise_ratio):
    """Returns the mean mixture and the log evidence of independent blocks of (features, residuals, expected_std)."""
    mean_range = np.interp(noise_ratio, [0, 1], [kriging.EXACT_RANGE, kriging.NOISY_RANGE])
    mean_log_nugget = np.interp(noise_ratio, [0, 1], np.log([kriging.EXACT_NUGGET, kriging.NOISY_NUGGET]))
    degrees_of_freedom = kriging.PRIOR_PSEUDO_COUNT + sum(len(features) for features, _, _ in blocks)
    scaled_mixtures = []
    log_masses = []
    for scale_index, nugget in itertools.product(KRIGING_RANGES, KRIGING_NUGGETS):
        scale_weights = [np.interp(scale_index, range(SCALE_COUNT), one_hot) for one_hot in np.eye(SCALE_COUNT)]
        mixture = np.append(np.multiply(scale_weights, 1 - nugget), nugget)
        sum_of_squares = kriging.PRIOR_PSEUDO_COUNT
        log_determinant = 0
        for features, residuals, expected_std in blocks:
            covariance = compute_covariance(features, mixture) * np.outer(expected_std, expected_std)
            sum_of_squares += residuals @ np.linalg.solve(covariance, residuals)
            log_determinant += np.linalg.slogdet(covariance).logabsdet
        variance = sum_of_squares / degrees_of_freedom
        range_score = (scale_index - mean_range) / kriging.RANGE_STD
        nugget_score = (math.log(nugget) - mean_log_nugget) / kriging.LOG_NUGGET_STD
        deviance = log_determinant + degrees_of_freedom * math.log(variance) + range_score**2 + nugget_score**2
        log_masses.append(-deviance / 2)
        scaled_mixtures.append(variance * mixture)
    log_evidence = np.logaddexp.reduce(log_masses)
    return np.exp(np.array(log_masses) - log_evidence) @ np.array(scaled_mixtures), log_evidence


def get_block_indices(features, count):
    """Returns the indices of each independent block of one map's likelihood."""
    if count <= BLOCK_SIZE:
        return [np.arange(count)]
    indices, sizes = select_blocks(torch.from_numpy(features[None, :, :2]).float(), torch.tensor([count]), "reference")
    return [block[:size].numpy() for block, size in zip(indices[0], sizes[0], strict=True) if size]


@pytest.mark.parametrize("counts", [(1, 9, 30), (5, BLOCK_SIZE, BLOCK_SIZE + 20)])
def test_estimate_covariance_matches_dense_model_averaging(backend, counts):
    rng = np.random.default_rng(0)
    features = make_features(rng, len(counts), max(counts))
    expected_std = rng.uniform(0.5, 4, features.shape[:2])
    residuals = expected_std * (np.sin(9 * features[..., 0]) + rng.normal(0, 0.3, expected_std.shape))
    noise_ratios = np.array([[0], [0.4], [1]])
    constants = get_constants(PriorConfig(PathLossParams(), backend=backend), 64, 64, DEVICE)

    inputs = map(to_tensor, (features, residuals, expected_std, counts, noise_ratios))
    actual_mixtures, actual_log_evidence = kriging.estimate_covariance(*inputs, constants)

    for map_index, count in enumerate(counts):
        blocks = [
            (features[map_index, indices], residuals[map_index, indices], expected_std[map_index, indices])
            for indices in get_block_indices(features[map_index], count)
        ]
        expected_mixture, expected_log_evidence = compute_expected_estimate(blocks, noise_ratios[map_index, 0])
        np.testing.assert_allclose(actual_mixtures[map_index].cpu(), expected_mixture, **TOLERANCE)
        np.testing.assert_allclose(actual_log_evidence[map_index].cpu(), expected_log_evidence, **TOLERANCE)


@pytest.mark.parametrize("counts", [(1, 9, 30), (5, 60, MAX_SYSTEM_SIZE + 10)])
def test_solve_kriging_matches_a_dense_gaussian_process(backend, counts):
    """With a Gaussian prior on their slopes, the drifts add a linear term to the covariance."""
    rng = np.random.default_rng(1)
    features = make_features(rng, len(counts), max(counts))
    target_features = make_features(rng, len(counts), 50)
    mixtures = rng.uniform(0.05, 1, (len(counts), SCALE_COUNT + 1))
    right_sides = rng.normal(size=(len(counts), 3, max(counts)))
    slope_std = np.array([[0.3], [0], [2]])

    inputs = map(to_tensor, (mixtures, features, right_sides, counts, slope_std))
    actual_weights, actual_slopes = kriging.solve_kriging(*inputs, backend)
    kernel_sums = compute_kernel_sums(
        to_tensor(target_features).mT.float(),
        to_tensor(features).float(),
        actual_weights.float(),
        to_tensor(counts),
        backend,
    )

    for map_index, count in enumerate(counts):
        mixture = mixtures[map_index]
        valid_features = features[map_index, :count]
        residuals = right_sides[map_index, 0, :count]
        drifts = right_sides[map_index, 1:, :count]
        slope_variance = slope_std[map_index, 0] ** 2
        covariance = compute_covariance(valid_features, mixture) + slope_variance * drifts.T @ drifts
        expected_weights = np.linalg.solve(covariance, residuals)
        expected_slopes = slope_variance * drifts @ expected_weights
        np.testing.assert_allclose(actual_weights[map_index, :count].cpu(), expected_weights, **TOLERANCE)
        np.testing.assert_allclose(actual_slopes[map_index].cpu(), expected_slopes, **TOLERANCE)
        assert not actual_weights[map_index, count:].any()

        actual_prediction = mixture[:SCALE_COUNT] @ kernel_sums[map_index, :SCALE_COUNT].cpu().numpy()
        cross_covariance = compute_cross_covariance(target_features[map_index], valid_features, mixture)
        np.testing.assert_allclose(actual_prediction, cross_covariance @ expected_weights, rtol=0, atol=1e-3)

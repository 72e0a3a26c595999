"""The physics prior, for a batch of B maps of N pixels with K readings. It is an estimate that needs no network.

The trend is the mean signal of the transmitter's posterior samples. The estimate is the trend plus the kriged residuals
of the readings.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from radioformer_fast.kernels.ops.covariance import mix_scales
from radioformer_fast.kernels.ops.posterior import (
    FEATURE_COUNT,
    SCALE_COUNT,
    compute_kernel_sums,
    compute_mixture_moments,
)
from radioformer_fast.kernels.ops.selection import BLOCK_SIZE
from radioformer_fast.utils.batch_ops import (
    build_valid_mask,
    compact_indices,
    compute_mean_weights,
    gather_columns,
    gather_rows,
)

from .constants import GOLDEN_RATIO_CONJUGATE, PriorConstants
from .geometry import MapGeometry
from .kriging import estimate_covariance, solve_kriging
from .localization import PROBABILITY_COLUMN, SHADOW_COLUMN, SLOPE_COLUMN, Posterior, infer_transmitter_posterior
from .observations import COORDINATE_COLUMNS, SIGNAL_COLUMN, Observations

# The kriging features are the two coordinates, followed by the shadow in each of the first few simulations.
COORDINATE_FEATURES = slice(0, 2)
SHADOW_FEATURES = slice(2, FEATURE_COUNT)
SHADOW_FEATURE_COUNT = FEATURE_COUNT - 2
CORRELATION_LENGTH = 1.07  # of the widest scale, as a fraction of the map's extent
SHADOW_CORRELATION_DB = 83.0  # the equivalent difference in one simulation's shadow, if the simulator is exact

# The expected variance of a residual.
SAMPLE_VARIANCE_FRACTION = 0.3  # of the variance among the posterior samples
REFERENCE_SHADOW_DB = 20  # at which `RegressionPrior.shadow_variance` is specified
MAX_RELATIVE_SHADOW = 2
MIN_NOISE_VARIANCE = 0.25  # dB²

# The noise ratio is 0 at the exact regime's noise variance in dB², and 1 from this standard deviation in dB above it.
EXACT_NOISE_VARIANCE = 0.03
NOISY_STD_DB = 4

DRIFT_PRIOR_STD = 0.3  # of the slopes on the trend and on its shadow, at a noise ratio of 1
REDUCED_SHADOW_WEIGHT = 0.15  # a factor on the shadow features, in the alternative covariance model
MIN_REDUCED_NOISE_RATIO = 0.05  # from which that model is considered

# A wall-adjacent reading is an outlier if its residual is below -(offset + factor × median absolute residual).
OUTLIER_OFFSET_DB = 8
OUTLIER_MEDIAN_FACTOR = 6


class PriorMaps(NamedTuple):
    """The channels of `Prior.maps`, all in dB."""

    signal_db: Tensor  # the prior's estimate
    std: Tensor  # its approximate standard deviation
    trend: Tensor  # the mean signal of the posterior samples
    sample_std: Tensor  # their standard deviation
    shadow: Tensor  # their mean loss beyond line of sight
    fine: Tensor  # the part of signal_db - trend that is kriged at the two finest scales
    max_gain_offset: Tensor  # the simulations' mean loss minus their minimum loss
    max_loss_offset: Tensor  # their maximum loss minus their mean loss


class Prior(NamedTuple):
    """Signals are relative to `Observations.reference_db`."""

    maps: Tensor  # (B, 8, H, W), in the order of `PriorMaps`
    posterior: Posterior
    readings: Tensor  # (B, K, 3) fp32: row, col and normalized residual, shuffled so that any prefix is representative
    counts: Tensor  # (B,), of the valid `readings`
    noise_ratio: Tensor  # (B, 1) fp64, from 0 if the simulator is exact to 1 for noisy readings
    features: Tensor  # (B, FEATURE_COUNT, N): the space in which the residuals are kriged


class _Residuals(NamedTuple):
    """The readings that are kriged. Each map is padded to K by repeating its last."""

    indices: Tensor  # (B, K) int64, into the observations
    counts: Tensor  # (B,) int64
    pixels: Tensor  # (B, K) int64
    values: Tensor  # (B, K) fp64: the signal minus the trend, in dB
    mean_weights: Tensor  # (B, K) fp64: 1 / count, and 0 in the padding


class _CovarianceModel(NamedTuple):
    """The covariance of the residuals, per pixel in fp32 and per reading in fp64."""

    mixtures: Tensor  # (B, SCALE_COUNT + 1) fp64, as `estimate_covariance` returns them
    pixel_features: Tensor  # (B, FEATURE_COUNT, N)
    pixel_std: Tensor  # (B, N): the expected standard deviation, by which residuals are normalized
    reading_features: Tensor  # (B, K, FEATURE_COUNT)
    reading_std: Tensor  # (B, K)


def compute_prior(geometry: MapGeometry, observations: Observations, constants: PriorConstants) -> Prior:
    """Infers the transmitter's posterior, computes the trend, and kriges the residuals."""
    backend = constants.settings.backend
    coordinates = geometry.coordinates
    posterior = infer_transmitter_posterior(geometry, observations, constants)
    trend, sample_std, shadow = compute_mixture_moments(
        coordinates, posterior.losses, posterior.samples, constants.line_of_sight, backend
    )
    expected_std = _compute_expected_std(posterior, sample_std, shadow)
    noise_ratio = _compute_noise_ratio(posterior)
    features, max_gain_offset, max_loss_offset = _compute_features(
        coordinates, posterior, shadow, noise_ratio, constants.extent
    )

    residuals = _compute_residuals(observations, trend)
    covariance = _fit_covariance_model(features, expected_std, residuals, noise_ratio, constants)

    # Dense readings reveal how much of the trend's fine detail is real, which the regression on sparse ones cannot.
    drifts = _build_drifts(trend, shadow, residuals)
    right_sides = torch.cat([residuals.values[:, None], gather_columns(drifts, residuals.pixels).double()], 1)
    right_sides = right_sides / covariance.reading_std[:, None]
    slope_std = DRIFT_PRIOR_STD * noise_ratio
    weights, slopes = solve_kriging(
        covariance.mixtures, covariance.reading_features, right_sides, residuals.counts, slope_std, backend
    )
    centered_trend, centered_shadow = drifts.unbind(1)
    trend_slope, shadow_slope = slopes.float().split(1, 1)
    trend.addcmul_(centered_trend, trend_slope).addcmul_(centered_shadow, shadow_slope)
    kriged_by_scale, std = _predict_residuals(covariance, weights, residuals.counts, centered_trend, slope_std, backend)

    maps = PriorMaps(
        signal_db=trend + kriged_by_scale.sum(1),
        std=std,
        trend=trend,
        sample_std=sample_std,
        shadow=shadow,
        fine=kriged_by_scale[:, -2] + kriged_by_scale[:, -1],
        max_gain_offset=max_gain_offset,
        max_loss_offset=max_loss_offset,
    )
    return Prior(
        maps=torch.stack(maps, 1).unflatten(2, geometry.occupancy.shape[1:]),
        posterior=posterior,
        readings=_build_network_readings(observations, residuals, right_sides[:, 0]),
        counts=residuals.counts,
        noise_ratio=noise_ratio,
        features=covariance.pixel_features,
    )


def _compute_expected_std(posterior: Posterior, sample_std: Tensor, shadow: Tensor) -> Tensor:
    """Returns the standard deviation in dB that a residual is expected to have at each pixel, (B, N)."""
    noise_variance, shadow_variance = posterior.noise.float().split(1, 1)
    variance = (shadow / REFERENCE_SHADOW_DB).clamp_(max=MAX_RELATIVE_SHADOW).square_().mul_(shadow_variance)
    variance.addcmul_(sample_std, sample_std, value=SAMPLE_VARIANCE_FRACTION)
    return variance.add_(noise_variance + MIN_NOISE_VARIANCE).sqrt_()


def _compute_noise_ratio(posterior: Posterior) -> Tensor:
    excess_variance = posterior.noise[:, :1] - EXACT_NOISE_VARIANCE
    return excess_variance.clamp_(0, NOISY_STD_DB**2).sqrt_().div_(NOISY_STD_DB)


def _compute_features(
    coordinates: Tensor, posterior: Posterior, shadow: Tensor, noise_ratio: Tensor, extent: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `Prior.features`, and the `max_gain_offset` and `max_loss_offset` of `PriorMaps`, each (B, N).

    Every map has at least SHADOW_FEATURE_COUNT valid simulated samples.
    """
    map_count, sample_count, pixel_count = posterior.losses.shape
    losses = posterior.losses[:, :SHADOW_FEATURE_COUNT]
    samples = posterior.samples[:, :sample_count]
    shadow_coefficients = samples[..., SLOPE_COLUMN] - samples[..., SHADOW_COLUMN]
    shadow_weight = (samples[..., PROBABILITY_COLUMN] * shadow_coefficients).sum(1, keepdim=True).clamp_(min=0)

    features = losses.new_empty(map_count, FEATURE_COUNT, pixel_count)
    torch.div(coordinates.expand(map_count, -1, -1), CORRELATION_LENGTH * extent, out=features[:, COORDINATE_FEATURES])
    loss_offsets = torch.sub(losses, losses.mean(1, keepdim=True), out=features[:, SHADOW_FEATURES])
    max_gain_offset = loss_offsets.amin(1).mul_(-shadow_weight)
    max_loss_offset = loss_offsets.amax(1).mul_(shadow_weight)
    shadow_scale = shadow_weight / (SHADOW_CORRELATION_DB + 2 * SHADOW_CORRELATION_DB * noise_ratio.square())
    loss_offsets.add_(shadow[:, None]).mul_(shadow_scale.float()[..., None])  # in place, so it updates `features`
    return features, max_gain_offset, max_loss_offset


def _compute_residuals(observations: Observations, trend: Tensor) -> _Residuals:
    """Subtracts `trend`, (B, N), and drops wall-adjacent outliers, which were probably measured behind the wall."""
    signal_db = observations.readings[..., SIGNAL_COLUMN]
    padded_count = signal_db.shape[1]
    residuals = signal_db - trend.gather(1, observations.pixels)
    is_censored = signal_db <= observations.floor_db[:, None]
    residuals.masked_fill_(is_censored & (residuals > 0), 0)  # a censored reading is only an upper bound

    valid_mask = build_valid_mask(observations.counts, padded_count)
    magnitudes = residuals.abs().masked_fill_(~valid_mask, torch.inf).sort(1).values
    median = magnitudes.gather(1, (observations.counts[:, None] - 1) // 2)
    outlier_mask = observations.is_wall_adjacent & (residuals < -OUTLIER_OFFSET_DB - OUTLIER_MEDIAN_FACTOR * median)
    indices, counts = compact_indices(valid_mask & ~outlier_mask)
    return _Residuals(
        indices=indices,
        counts=counts,
        pixels=observations.pixels.gather(1, indices),
        values=residuals.gather(1, indices),
        mean_weights=compute_mean_weights(counts, padded_count),
    )


def _fit_covariance_model(
    features: Tensor, expected_std: Tensor, residuals: _Residuals, noise_ratio: Tensor, constants: PriorConstants
) -> _CovarianceModel:
    """Estimates the covariance. `features` may be rescaled in place.

    Many noisy readings can show that the residuals hardly depend on the simulated shadows. For those maps, a reduced
    model with down-weighted shadow features and a uniform standard deviation is used if it has the higher evidence.
    """
    counts = residuals.counts
    reading_features = gather_columns(features, residuals.pixels).mT.double()
    reading_std = expected_std.gather(1, residuals.pixels).double()
    if residuals.pixels.shape[1] <= BLOCK_SIZE:
        mixtures, _ = estimate_covariance(
            reading_features, residuals.values, reading_std, counts, noise_ratio, constants
        )
        return _CovarianceModel(mixtures, features, expected_std, reading_features, reading_std)

    is_eligible = (counts > BLOCK_SIZE) & (noise_ratio[:, 0] > MIN_REDUCED_NOISE_RATIO)
    uniform_std = (reading_std * residuals.mean_weights).sum(1, keepdim=True)
    reduced_features = torch.cat(
        [reading_features[..., COORDINATE_FEATURES], REDUCED_SHADOW_WEIGHT * reading_features[..., SHADOW_FEATURES]], 2
    )
    mixtures, log_evidence = estimate_covariance(  # both models as one batch
        torch.cat([reading_features, reduced_features]),
        residuals.values.repeat(2, 1),
        torch.cat([reading_std, uniform_std.expand_as(reading_std)]),
        torch.cat([counts, counts * is_eligible]),
        noise_ratio.repeat(2, 1),
        constants,
    )
    full_mixtures, reduced_mixtures = mixtures.chunk(2)
    full_log_evidence, reduced_log_evidence = log_evidence.chunk(2)
    is_reduced = (is_eligible & (reduced_log_evidence > full_log_evidence))[:, None]
    shadow_factors = features.new_ones(len(features), 1).masked_fill_(is_reduced, REDUCED_SHADOW_WEIGHT)
    features[:, SHADOW_FEATURES].mul_(shadow_factors[..., None])
    return _CovarianceModel(
        mixtures=torch.where(is_reduced, reduced_mixtures, full_mixtures),
        pixel_features=features,
        pixel_std=torch.where(is_reduced, uniform_std.float(), expected_std),
        reading_features=torch.where(is_reduced[..., None], reduced_features, reading_features),
        reading_std=torch.where(is_reduced, uniform_std, reading_std),
    )


def _build_drifts(trend: Tensor, shadow: Tensor, residuals: _Residuals) -> Tensor:
    """Returns (B, 2, N): `trend` and `shadow`, each minus its mean at the readings."""
    drifts = torch.stack([trend, shadow], 1)
    means = (gather_columns(drifts, residuals.pixels) * residuals.mean_weights[:, None]).sum(2, keepdim=True)
    return drifts.sub_(means.float())


def _predict_residuals(
    covariance: _CovarianceModel,
    weights: Tensor,
    counts: Tensor,
    centered_trend: Tensor,
    slope_std: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Returns the kriged residual of each scale, (B, SCALE_COUNT, N), and the estimate's standard deviation, (B, N).

    weights: (B, K), from `solve_kriging`. The kriging variance is approximated from each pixel's nearest reading.
    """
    mixtures = covariance.mixtures.float()
    pixel_std = covariance.pixel_std
    kernel_sums = compute_kernel_sums(
        covariance.pixel_features, covariance.reading_features.float(), weights.float(), counts, backend
    )
    kriged_by_scale = kernel_sums[:, :SCALE_COUNT].mul_(mixtures[:, :SCALE_COUNT, None]).mul_(pixel_std[:, None])

    max_correlation = kernel_sums[:, SCALE_COUNT]
    total_variance = mixtures.sum(1, keepdim=True)
    explained_variance = mix_scales(max_correlation, mixtures[:, None]).square_().div_(total_variance)
    kriging_std = (total_variance - explained_variance).sqrt_().mul_(pixel_std)
    # Far from the readings the trend is an extrapolation, with an uncertain intercept and slope.
    extrapolation_std = (1 - max_correlation.square().square_()).mul_(centered_trend.hypot(2 * pixel_std))
    return kriged_by_scale, kriging_std.hypot_(extrapolation_std.mul_(slope_std.float()))


def _build_network_readings(observations: Observations, residuals: _Residuals, normalized_residuals: Tensor) -> Tensor:
    """Returns `Prior.readings`. The valid readings come first, permuted by a low-discrepancy sequence."""
    coordinates = gather_rows(observations.readings[..., COORDINATE_COLUMNS], residuals.indices)
    readings = torch.cat([coordinates, normalized_residuals[..., None]], 2).float()
    padded_count = readings.shape[1]
    sort_keys = torch.arange(padded_count, dtype=torch.float64, device=readings.device) * GOLDEN_RATIO_CONJUGATE % 1
    order = (sort_keys - build_valid_mask(residuals.counts, padded_count).double()).argsort(1)
    return gather_rows(readings, order)

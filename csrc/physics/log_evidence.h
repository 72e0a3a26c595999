// The log evidence of each candidate transmitter position, by robust Bayesian regression on the readings.
#pragma once
#include "physics/posterior.h"

namespace radioformer {

constexpr int kMaxEvidenceReadings = 128;

// The prior of one regime, in the order of `RegressionPrior.to_kernel_row` in Python.
struct RegressionPrior {
  float mean[kTermCount];  // of each term's weight; the intercept's mean comes from `ReadingSummary`
  float precision[kTermCount];
  float variance;            // of a reading in line of sight, in dB²
  float shadow_variance;     // the variance grows by this times (shadow / 20 dB)³
  float degrees_of_freedom;  // of the Student's t likelihood
  float iteration_count;     // of reweighted least squares; with 0 the weights stay at their means
  float has_known_power;     // 1 if the intercept's mean is `known_intercept`
  float log_constant;        // the normalization of the evidence
  float log_density;         // the normalization for each uncensored reading
};

struct LogEvidenceParams {
  LineOfSightParams line_of_sight;
  Batched<const float> positions;            // (3, element_count): row, col, height
  Batched<const float> first_losses;         // (first_loss_count, element_count); null means line of sight
  Batched<const float> other_losses;         // the same for the remaining readings
  const WeightedReading* readings;           // (map_count, padded_reading_count)
  const ReadingSummary* summaries;           // (map_count)
  const RegressionPrior* regression_priors;  // (regime_count)
  const float* position_priors;              // (map_count, 3): row, col, 1 / scale²; or null
  const bool* active;                        // (map_count), or null
  int64_t map_count;
  int64_t element_count;  // the positions of each map
  int64_t first_loss_count;
  int64_t padded_reading_count;
  int64_t regime_count;
  float* evidence;  // (map_count, regime_count, element_count), as natural logarithms
  float* weights;   // (map_count, regime_count, kTermCount, element_count); if null, the bearing is left out
};

// Overwrites `right_side` with the solution, using the lower triangle of `matrix`. Returns log10 of the determinant.
template <class Ops, int kSize>
HOST_DEVICE typename Ops::Float solve_ldlt(typename Ops::Float (&matrix)[kSize][kSize],
                                           typename Ops::Float (&right_side)[kSize]) {
  using Float = typename Ops::Float;
  Float inverse[kSize];
  Float log10_determinant = {};
  UNROLL for (int i = 0; i < kSize; ++i) {
    matrix[i][i] = Ops::max(matrix[i][i], Float{} + 1e-6f);
    inverse[i] = 1.f / matrix[i][i];
    log10_determinant += fast_log10<Ops>(matrix[i][i]);
    UNROLL for (int j = i + 1; j < kSize; ++j) {
      const Float factor = matrix[j][i] * inverse[i];
      right_side[j] -= factor * right_side[i];
      UNROLL for (int k = i + 1; k <= j; ++k) matrix[j][k] -= factor * matrix[k][i];
    }
  }
  UNROLL for (int i = kSize - 1; i >= 0; --i) {
    UNROLL for (int j = i + 1; j < kSize; ++j) right_side[i] -= matrix[j][i] * right_side[j];
    right_side[i] *= inverse[i];
  }
  return log10_determinant;
}

// Laplace's approximation to the log evidence for one regime, with the first kUsedTermCount terms.
template <class Ops, int kUsedTermCount, class GetTerms>
HOST_DEVICE typename Ops::Float compute_regime_evidence(const LogEvidenceParams& params, int64_t map, int regime_index,
                                                        int64_t index, GetTerms get_terms) {
  using Float = typename Ops::Float;
  constexpr float kNearVariance = 16;  // dB² at a distance of one pixel, from the unknown position within the pixel
  const RegressionPrior& prior = params.regression_priors[regime_index];
  const ReadingSummary& summary = params.summaries[map];
  const WeightedReading* readings = params.readings + map * params.padded_reading_count;
  const int reading_count = summary.reading_count;
  const Float zero = {};
  const auto get_variance = [&](const Terms<Ops>& terms) {
    const Float scaled_shadow = terms.values[kShadowTerm] * 0.05f;
    return Ops::mul_add(scaled_shadow * scaled_shadow, scaled_shadow * prior.shadow_variance,
                        prior.variance + kNearVariance * terms.inverse_squared_distance);
  };
  float means[kUsedTermCount];
  UNROLL for (int t = 0; t < kUsedTermCount; ++t) means[t] = prior.mean[t];
  means[kInterceptTerm] = prior.has_known_power ? summary.known_intercept : summary.typical_intercept;
  Float weights[kUsedTermCount];
  UNROLL for (int t = 0; t < kUsedTermCount; ++t) weights[t] = zero + means[t];
  Float log_determinant = zero;
  for (int iteration = 0; iteration < prior.iteration_count; ++iteration) {
    Float hessian[kUsedTermCount][kUsedTermCount] = {};
    Float step[kUsedTermCount];
    UNROLL for (int t = 0; t < kUsedTermCount; ++t) {
      hessian[t][t] += prior.precision[t];
      step[t] = (means[t] - weights[t]) * prior.precision[t];
    }
    for (int i = 0; i < reading_count; ++i) {
      const Terms<Ops>& terms = get_terms(i);
      const Float residual = readings[i].signal_db - terms.template compute_signal_db<kUsedTermCount>(weights);
      const Float variance = get_variance(terms);
      Float precision =
          readings[i].weight * (prior.degrees_of_freedom + 1) /
          Ops::mul_add(variance, zero + prior.degrees_of_freedom, iteration ? residual * residual : variance);
      if (readings[i].signal_db <= summary.floor_db) precision = residual < 0.f ? precision : zero;
      UNROLL for (int t = 0; t < kUsedTermCount; ++t) {
        const Float weighted_term = precision * terms.values[t];
        step[t] = Ops::mul_add(weighted_term, residual, step[t]);
        UNROLL for (int u = 0; u <= t; ++u) hessian[t][u] = Ops::mul_add(weighted_term, terms.values[u], hessian[t][u]);
      }
    }
    log_determinant = solve_ldlt<Ops>(hessian, step);
    UNROLL for (int t = 0; t < kUsedTermCount; ++t) weights[t] += step[t];
  }
  Float deviance = log_determinant;  // divided by ln(10)
  for (int i = 0; i < reading_count; ++i) {
    const Terms<Ops>& terms = get_terms(i);
    const bool is_censored = readings[i].signal_db <= summary.floor_db;
    Float residual = readings[i].signal_db - terms.template compute_signal_db<kUsedTermCount>(weights);
    if (is_censored) residual = Ops::min(residual, zero);
    const Float variance = get_variance(terms);
    const Float misfit = (prior.degrees_of_freedom + 1) *
                         fast_log10<Ops>(1.f + residual * residual / (variance * prior.degrees_of_freedom));
    deviance =
        Ops::mul_add(is_censored ? misfit : misfit + fast_log10<Ops>(variance), zero + readings[i].weight, deviance);
  }
  Float penalty = zero;
  UNROLL for (int t = 0; t < kUsedTermCount; ++t) {
    penalty += prior.precision[t] * (weights[t] - means[t]) * (weights[t] - means[t]);
    if (kUsedTermCount == kTermCount)
      Ops::store(
          params.weights + ((map * params.regime_count + regime_index) * kTermCount + t) * params.element_count + index,
          weights[t]);
  }
  return -0.5f * (kLn10 * deviance + penalty) + (prior.log_constant + summary.detected_weight * prior.log_density);
}

template <class Ops>
HOST_DEVICE void compute_element(const LogEvidenceParams& params, int64_t map, int64_t index) {
  using Float = typename Ops::Float;
  if (!is_active(params.active, map)) return;
  const float* position = params.positions[map] + index;
  const Float row = Ops::load(position);
  const Float col = Ops::load(position + params.element_count);
  const Float height = Ops::load(position + 2 * params.element_count);
  const WeightedReading* readings = params.readings + map * params.padded_reading_count;
  const auto compute_terms = [&](int i) {
    const float* loss = !params.first_losses.data ? nullptr
                        : i < params.first_loss_count
                            ? params.first_losses[map] + i * params.element_count + index
                            : params.other_losses[map] + (i - params.first_loss_count) * params.element_count + index;
    return Terms<Ops>(params.line_of_sight, readings[i].row - row, readings[i].col - col, height, loss);
  };
#ifdef __CUDA_ARCH__
  const auto get_terms = compute_terms;  // a cache would reserve 3 KB of local memory for every resident thread
#else
  Terms<Ops> cached_terms[kMaxEvidenceReadings];
  for (int i = 0; i < params.summaries[map].reading_count; ++i) cached_terms[i] = compute_terms(i);
  const auto get_terms = [&](int i) -> const Terms<Ops>& { return cached_terms[i]; };
#endif
  Float log_prior = {};
  if (params.position_priors) {  // a bivariate Student's t distribution
    const float* prior = params.position_priors + 3 * map;
    const Float squared_distance = (row - prior[0]) * (row - prior[0]) + (col - prior[1]) * (col - prior[1]);
    log_prior = -3 * kLn10 * fast_log10<Ops>(1.f + squared_distance * prior[2]);
  }
  for (int regime = 0; regime < params.regime_count; ++regime) {
    const Float evidence =
        params.weights ? compute_regime_evidence<Ops, kTermCount>(params, map, regime, index, get_terms)
                       : compute_regime_evidence<Ops, kIsotropicTermCount>(params, map, regime, index, get_terms);
    Ops::store(params.evidence + (map * params.regime_count + regime) * params.element_count + index,
               evidence + log_prior);
  }
}

}  // namespace radioformer

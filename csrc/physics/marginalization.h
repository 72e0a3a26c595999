// The posterior mass of each transmitter position, summed over the regimes.
#pragma once
#include "physics/posterior.h"

namespace radioformer {

struct MarginalizationParams {
  const float* evidence;            // (map_count, regime_count, element_count)
  Batched<const float> regions;     // (element_count), each from 0 to kRegionCount - 1
  Batched<const float> log_priors;  // (regime_count, kRegionCount)
  const bool* active;               // (map_count), or null
  int64_t map_count;
  int64_t element_count;  // the positions of each map
  int64_t regime_count;
  int64_t exact_regime_bits;  // bit i is set if regime i is exact
  float* marginals;           // (map_count, 2, element_count)
};

// A running log-sum-exp.
template <class Ops>
struct LogSumExp {
  using Float = typename Ops::Float;
  Float maximum = Float{} - kInfiniteCost;
  Float scaled_sum = Float{} + 1.f;

  HOST_DEVICE void add(Float x) {
    const Float ratio = fast_exp_negative<Ops>(Ops::max(x - maximum, maximum - x));
    scaled_sum = x > maximum ? scaled_sum * ratio + 1.f : scaled_sum + ratio;
    maximum = Ops::max(x, maximum);
  }
  HOST_DEVICE Float get_log() const { return maximum + kLn10 * fast_log10<Ops>(scaled_sum); }
};

template <class Ops>
HOST_DEVICE void compute_element(const MarginalizationParams& params, int64_t map, int64_t index) {
  using Float = typename Ops::Float;
  if (!is_active(params.active, map)) return;
  const Float region = Ops::load(params.regions[map] + index);
  LogSumExp<Ops> mass = {};
  LogSumExp<Ops> exact_mass = {};
  for (int regime = 0; regime < params.regime_count; ++regime) {
    const float* log_priors = params.log_priors[map] + regime * kRegionCount;
    const Float evidence =
        Ops::load(params.evidence + (map * params.regime_count + regime) * params.element_count + index);
    Float log_prior = Float{} + log_priors[0];
    UNROLL for (int i = 1; i < kRegionCount; ++i) log_prior = region == float(i) ? Float{} + log_priors[i] : log_prior;
    mass.add(evidence + log_prior);
    if (params.exact_regime_bits >> regime & 1) exact_mass.add(evidence + log_prior);
  }
  Ops::store(params.marginals + 2 * map * params.element_count + index, mass.get_log());
  Ops::store(params.marginals + (2 * map + 1) * params.element_count + index, exact_mass.get_log());
}

}  // namespace radioformer

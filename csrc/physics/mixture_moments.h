// The mean and standard deviation of the signal over a mixture of posterior samples.
#pragma once
#include "physics/posterior.h"

namespace radioformer {

struct PosteriorSample {
  float row;
  float col;
  float height;
  float probability;
  float weights[kTermCount];
};

struct MixtureMomentsParams {
  LineOfSightParams line_of_sight;
  Batched<const float> coordinates;  // (2, element_count)
  const float* losses;               // (map_count, simulated_count, element_count), for the first samples
  const PosteriorSample* samples;    // (map_count, sample_count); each map's probabilities sum to 1
  int64_t map_count;
  int64_t element_count;  // the positions of each map
  int64_t simulated_count;
  int64_t sample_count;
  float* output;  // (3, map_count, element_count): the mean signal in dB, its standard deviation, and the mean shadow
};

template <class Ops>
HOST_DEVICE void compute_element(const MixtureMomentsParams& params, int64_t map, int64_t index) {
  using Float = typename Ops::Float;
  const Float zero = {};
  const Float row = Ops::load(params.coordinates[map] + index);
  const Float col = Ops::load(params.coordinates[map] + params.element_count + index);
  Float mean = zero;
  Float squared_deviations = zero;
  Float shadow = zero;
  float probability_sum = 1e-20f;
  for (int i = 0; i < params.sample_count; ++i) {
    const PosteriorSample& sample = params.samples[map * params.sample_count + i];
    if (sample.probability == 0) continue;
    const float* loss = i < params.simulated_count
                            ? params.losses + (map * params.simulated_count + i) * params.element_count + index
                            : nullptr;
    const Terms<Ops> terms(params.line_of_sight, row - sample.row, col - sample.col, zero + sample.height, loss);
    const Float signal_db = terms.template compute_signal_db<kTermCount>(sample.weights);
    const Float delta = signal_db - mean;
    probability_sum += sample.probability;
    mean = Ops::mul_add(delta, zero + sample.probability / probability_sum, mean);
    squared_deviations = Ops::mul_add(delta * sample.probability, signal_db - mean, squared_deviations);
    shadow = Ops::mul_add(terms.values[kShadowTerm], zero + sample.probability, shadow);
  }
  float* output = params.output + map * params.element_count + index;
  Ops::store(output, mean);
  Ops::store(output + params.map_count * params.element_count, Ops::sqrt(Ops::max(squared_deviations, zero)));
  Ops::store(output + 2 * params.map_count * params.element_count, shadow);
}

}  // namespace radioformer

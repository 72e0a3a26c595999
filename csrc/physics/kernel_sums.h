// Weighted sums of exponential covariance kernels at four length scales, for the kriging prediction.
#pragma once
#include "common/scalar_ops.h"

namespace radioformer {

constexpr int kFeatureCount = 10;
constexpr int kScaleCount = 4;

struct KernelSumParams {
  const float* features;          // (map_count, kFeatureCount, element_count)
  const float* centers;           // (map_count, padded_reading_count, kFeatureCount)
  const float* weights;           // (map_count, padded_reading_count)
  const int64_t* reading_counts;  // (map_count)
  int64_t map_count;
  int64_t element_count;  // the positions of each map
  int64_t padded_reading_count;
  // (map_count, kScaleCount + 1, element_count): the weighted sums of e, e⁴, e¹⁶ and e⁶⁴ with e = exp(-distance), and
  // the largest e
  float* output;
};

template <class Ops>
HOST_DEVICE void compute_element(const KernelSumParams& params, int64_t map, int64_t index) {
  using Float = typename Ops::Float;
  const Float zero = {};
  const float* centers = params.centers + map * params.padded_reading_count * kFeatureCount;
  const float* weights = params.weights + map * params.padded_reading_count;
  const int reading_count = params.reading_counts[map];
  Float features[kFeatureCount];
  Float sums[kScaleCount] = {};
  Float max_correlation = zero;
  UNROLL for (int f = 0; f < kFeatureCount; ++f) {
    features[f] = Ops::load(params.features + (map * kFeatureCount + f) * params.element_count + index);
  }
  for (int i = 0; i < reading_count; ++i) {
    Float squared_distance = zero;
    UNROLL for (int f = 0; f < kFeatureCount; ++f) {
      const Float difference = features[f] - centers[i * kFeatureCount + f];
      squared_distance = Ops::mul_add(difference, difference, squared_distance);
    }
    Float correlation = fast_exp_negative<Ops>(Ops::sqrt(squared_distance));
    max_correlation = Ops::max(max_correlation, correlation);
    UNROLL for (int scale = 0; scale < kScaleCount; ++scale) {
      sums[scale] = Ops::mul_add(correlation, zero + weights[i], sums[scale]);
      correlation = Ops::max(correlation, zero + 1e-3f);  // never subnormal, which is slow
      correlation *= correlation;
      correlation *= correlation;
    }
  }
  float* output = params.output + map * (kScaleCount + 1) * params.element_count + index;
  UNROLL for (int scale = 0; scale < kScaleCount; ++scale) {
    Ops::store(output + scale * params.element_count, sums[scale]);
  }
  Ops::store(output + kScaleCount * params.element_count, max_correlation);
}

}  // namespace radioformer

// The signal model that the kernels of the transmitter posterior share. kernels/ops/posterior.py documents them.
//
// A transmitter's signal at a point, in dB, is linear in the five terms of `Term`.
#pragma once
#include "common/thread_group.h"

namespace radioformer {

enum Term {
  kInterceptTerm,   // 1
  kGainTerm,        // reference_loss_db minus the path loss
  kShadowTerm,      // the path loss in excess of line of sight
  kRowBearingTerm,  // the two components of the unit bearing, for a directional antenna
  kColBearingTerm,
};
constexpr int kTermCount = 5;
constexpr int kIsotropicTermCount = 3;  // without the bearing

constexpr int kRegionCount = 4;  // the classes of transmitter positions, each with a prior probability
constexpr float kLn10 = 2.3025851f;

struct LineOfSightParams {
  double pixel_size;  // in meters
  double los_db_per_decade;
  double reference_loss_db;  // subtracted from each loss, so that the first two terms are nearly independent
};

// The terms for Ops::kLaneCount pairs of a transmitter and a point.
template <class Ops>
struct Terms {
  using Float = typename Ops::Float;

  Float values[kTermCount];
  Float inverse_squared_distance;  // in 1 / pixels², at most 1

  Terms() = default;
  // The offsets from the transmitter and its `height` are in pixels. A null `simulated_loss` means line of sight.
  HOST_DEVICE Terms(const LineOfSightParams& line_of_sight, Float row_offset, Float col_offset, Float height,
                    const float* simulated_loss) {
    const Float zero = {};
    const Float squared_distance =
        Ops::mul_add(row_offset, row_offset, Ops::mul_add(col_offset, col_offset, height * height));
    const float pixel_area = float(line_of_sight.pixel_size * line_of_sight.pixel_size);
    const Float squared_meters = Ops::max(squared_distance * pixel_area, zero + 1.f);
    const Float los_loss = float(line_of_sight.los_db_per_decade / 2) * fast_log10<Ops>(squared_meters);
    const Float loss = simulated_loss ? Ops::load(simulated_loss) : los_loss;
    inverse_squared_distance = 1.f / Ops::max(squared_distance, zero + 1.f);
    const Float inverse_distance = Ops::sqrt(inverse_squared_distance);
    values[kInterceptTerm] = zero + 1.f;
    values[kGainTerm] = float(line_of_sight.reference_loss_db) - loss;
    values[kShadowTerm] = Ops::max(loss - los_loss, zero);
    values[kRowBearingTerm] = row_offset * inverse_distance;
    values[kColBearingTerm] = col_offset * inverse_distance;
  }

  // The weighted sum of the first kUsedTermCount terms.
  template <int kUsedTermCount, class Weight>
  HOST_DEVICE Float compute_signal_db(const Weight* weights) const {
    Float sum = {};
    UNROLL for (int i = 0; i < kUsedTermCount; ++i) sum = Ops::mul_add(values[i], Float{} + weights[i], sum);
    return sum;
  }
};

struct WeightedReading {
  float row;
  float col;
  float signal_db;
  float weight;  // in the log likelihood
};

// The statistics of one map's readings.
struct ReadingSummary {
  float reading_count;
  float floor_db;           // a reading at or below it is censored
  float known_intercept;    // for the known transmit power
  float typical_intercept;  // estimated from the readings
  float detected_weight;    // the total weight of the uncensored readings
};

}  // namespace radioformer

// Selects samples from the transmitter posterior: `resample_systematic` and `select_samples` in
// kernels/ops/selection.py. One group runs one map. Every index that it writes is in range, even if the input has NaN.
#pragma once
#include "physics/partition.h"
#include "physics/posterior.h"

namespace radioformer {

struct ResamplingParams {
  Batched<const float> log_masses;  // (element_count)
  const bool* active;               // (group_count), or null
  int64_t group_count;
  int64_t element_count;
  int64_t sample_count;
  int64_t* indices;    // (group_count, sample_count)
  double* log_totals;  // (group_count)

  static constexpr int kSegmentCount = 256;
  struct SharedMemory {
    float maxima[kMaxGroupSize];
    double segment_sums[kSegmentCount];
  };
};

template <class Group>
HOST_DEVICE void run_group(const ResamplingParams& params, int64_t map, Group& group,
                           ResamplingParams::SharedMemory& shared) {
  if (!is_active(params.active, map)) return;
  const float* log_masses = params.log_masses[map];
  const int element_count = params.element_count;
  float maximum = -kInfiniteCost;
  for (int i = group.get_thread_index(); i < element_count; i += Group::kThreadCount)
    maximum = ScalarOps::max(log_masses[i], maximum);
  shared.maxima[group.get_thread_index()] = maximum;
  group.barrier();
  for (int rank = 0; rank < Group::kThreadCount; ++rank) maximum = ScalarOps::max(shared.maxima[rank], maximum);
  const auto get_mass = [&](int i) { return log_masses[i] - maximum > -40 ? expf(log_masses[i] - maximum) : 0.f; };

  const int segment_size = (element_count + ResamplingParams::kSegmentCount - 1) / ResamplingParams::kSegmentCount;
  const int segment_count = (element_count + segment_size - 1) / segment_size;
  const auto get_end = [&](int segment) {
    return segment + 1 < segment_count ? (segment + 1) * segment_size : element_count;
  };
  for (int segment = group.get_thread_index(); segment < segment_count; segment += Group::kThreadCount) {
    double sum = 0;
    for (int i = segment * segment_size; i < get_end(segment); ++i) sum += get_mass(i);
    shared.segment_sums[segment] = sum;
  }
  group.barrier();
  double total = 0;
  for (int segment = 0; segment < segment_count; ++segment) total += shared.segment_sums[segment];
  if (group.get_thread_index() == 0) params.log_totals[map] = maximum + log(total);

  // A thread's quantiles ascend, so each search resumes where its last one ended.
  int segment = 0;
  int index = 0;
  double segment_start = 0;
  double partial_sum = 0;
  for (int sample = group.get_thread_index(); sample < params.sample_count; sample += Group::kThreadCount) {
    const double quantile = (sample + 0.5) / params.sample_count * total;
    while (segment + 1 < segment_count && segment_start + shared.segment_sums[segment] < quantile) {
      segment_start += shared.segment_sums[segment++];
      index = segment * segment_size;
      partial_sum = 0;
    }
    for (; index + 1 < get_end(segment); ++index) {
      const double next_sum = partial_sum + get_mass(index);
      if (segment_start + next_sum >= quantile) break;
      partial_sum = next_sum;
    }
    params.indices[map * params.sample_count + sample] = index;
  }
}

constexpr int kParticleCount = 192;

struct SampleSelectionParams {
  const int64_t* particles;         // (group_count, kParticleCount) pixel indices
  const float* marginals;           // (group_count, 2, pixel_count), as `MarginalizationParams` writes them
  const double* log_totals;         // (group_count)
  Batched<const float> regions;     // (pixel_count)
  Batched<const float> log_priors;  // (regime_count, kRegionCount)
  const bool* active;               // (group_count), or null
  int64_t group_count;
  int64_t pixel_count;
  int64_t width;
  int64_t regime_count;
  int64_t converged_sample_count;  // if the particles have converged
  int64_t exact_sample_count;      // if they have not, but the path-loss model fits
  int64_t inexact_sample_count;    // otherwise
  int64_t max_sample_count;
  double convergence_radius;
  int64_t* pixels;      // (group_count, max_sample_count)
  double* log_weights;  // (group_count, regime_count, max_sample_count)
  bool* flags;          // (group_count, 2): whether the model fits exactly, and whether the particles have converged

  struct SharedMemory {
    double exact_fractions[kParticleCount];
    double distances[kParticleCount];
    float points[2 * kParticleCount];
    float keys[kParticleCount];
    float middle_values[2][2];  // for each axis, the two coordinates whose mean is the median
    int32_t workspace[3 * kParticleCount];
  };
};

// Sets `shared.distances` to each particle's distance from the coordinate-wise median. Ends with a barrier.
template <class Group>
HOST_DEVICE void compute_median_distances(Group& group, SampleSelectionParams::SharedMemory& shared) {
  const float* points = shared.points;
  for (int i = group.get_thread_index(); i < kParticleCount; i += Group::kThreadCount)
    for (int axis = 0; axis < 2; ++axis) {
      const int offset = find_sorted_position(points + axis, 2, 0, kParticleCount, i) - (kParticleCount / 2 - 1);
      if (offset == 0 || offset == 1) shared.middle_values[axis][offset] = points[2 * i + axis];
    }
  group.barrier();
  for (int i = group.get_thread_index(); i < kParticleCount; i += Group::kThreadCount)
    shared.distances[i] =
        compute_length(points[2 * i] - (shared.middle_values[0][0] + shared.middle_values[0][1]) / 2,
                       points[2 * i + 1] - (shared.middle_values[1][0] + shared.middle_values[1][1]) / 2);
  group.barrier();
}

// Sets shared.distances[i] to the total distance from particle order[i] to the particles of its part. Ends with a
// barrier.
template <class Group>
HOST_DEVICE void sum_part_distances(Group& group, PartitionNode root, const int32_t* order,
                                    SampleSelectionParams::SharedMemory& shared) {
  const float* points = shared.points;
  for (int i = group.get_thread_index(); i < kParticleCount; i += Group::kThreadCount) {
    const PartitionNode part = root.find_descendant(i);
    double sum = 0;
    for (int j = part.begin; j < part.end; ++j)
      sum += compute_length(points[2 * order[i]] - points[2 * order[j]],
                            points[2 * order[i] + 1] - points[2 * order[j] + 1]);
    shared.distances[i] = sum;
  }
  group.barrier();
}

template <class Group>
HOST_DEVICE void run_group(const SampleSelectionParams& params, int64_t map, Group& group,
                           SampleSelectionParams::SharedMemory& shared) {
  if (!is_active(params.active, map)) return;
  const int64_t* particles = params.particles + map * kParticleCount;
  const float* log_masses = params.marginals + map * 2 * params.pixel_count;
  const float* points = shared.points;
  for (int i = group.get_thread_index(); i < kParticleCount; i += Group::kThreadCount) {
    shared.points[2 * i] = particles[i] / params.width;
    shared.points[2 * i + 1] = particles[i] % params.width;
    shared.exact_fractions[i] = exp(double(log_masses[params.pixel_count + particles[i]]) - log_masses[particles[i]]);
  }
  group.barrier();
  compute_median_distances(group, shared);
  double exact_fraction_sum = 0;
  double distance_sum = 0;
  for (int i = 0; i < kParticleCount; ++i) {
    exact_fraction_sum += shared.exact_fractions[i];
    distance_sum += shared.distances[i];
  }
  const bool is_exact = exact_fraction_sum / kParticleCount > 0.5;
  const bool is_converged = is_exact && distance_sum / kParticleCount < params.convergence_radius;
  const int sample_count = is_converged ? params.converged_sample_count
                           : is_exact   ? params.exact_sample_count
                                        : params.inexact_sample_count;
  if (group.get_thread_index() == 0) {
    params.flags[2 * map] = is_exact;
    params.flags[2 * map + 1] = is_converged;
  }

  // The parts have equal mass, and the medoid of each represents it.
  const PartitionNode root = {0, kParticleCount, sample_count};
  partition_points(group, points, root, shared.workspace, shared.keys);
  const int32_t* order = shared.workspace;
  sum_part_distances(group, root, order, shared);
  for (int sample = group.get_thread_index(); sample < params.max_sample_count; sample += Group::kThreadCount) {
    const PartitionNode part = root.find_part(sample < sample_count ? sample : 0);
    int medoid = part.begin;
    for (int i = part.begin; i < part.end; ++i)
      if (shared.distances[i] < shared.distances[medoid] - 1e-9) medoid = i;  // ties do not depend on rounding
    const int64_t pixel = particles[order[medoid]];
    const double log_proposal = log_masses[pixel] - params.log_totals[map] + log(double(sample_count));
    params.pixels[map * params.max_sample_count + sample] = pixel;
    for (int regime = 0; regime < params.regime_count; ++regime) {
      const float log_prior = params.log_priors[map][regime * kRegionCount + int(params.regions[map][pixel])];
      params.log_weights[(map * params.regime_count + regime) * params.max_sample_count + sample] =
          sample < sample_count ? log_prior - log_proposal : -1e30;
    }
  }
}

}  // namespace radioformer

// Selects and weights the readings for the log evidence: `select_readings` in kernels/ops/selection.py.
// One group runs one map. Every index that it writes is in range, even if the input has NaN.
#pragma once
#include "physics/posterior.h"

namespace radioformer {

enum ReadingColumn { kRowColumn, kColColumn, kSignalColumn, kReliabilityColumn, kReadingColumnCount };

struct ReadingSelectionParams {
  const double* readings;  // (group_count, padded_count, kReadingColumnCount)
  const int64_t* counts;   // (group_count), each at least 1
  const double* bounds;    // (group_count, 2): `floor_db` and `known_intercept` of the summary
  int64_t group_count;
  int64_t padded_count;
  int64_t max_selected_count;
  double db_per_decade;
  double length_scale;
  double* workspace;                   // (group_count, 2, padded_count)
  int64_t* indices;                    // (group_count, max_selected_count)
  WeightedReading* selected_readings;  // (group_count, max_selected_count)
  ReadingSummary* summaries;           // (group_count)

  struct SharedMemory {
    double scores[kMaxGroupSize];
    int32_t candidates[kMaxGroupSize];
  };
};

HOST_DEVICE double compute_reading_distance(const double* readings, int64_t first_index, int64_t second_index) {
  const double* first = readings + kReadingColumnCount * first_index;
  const double* second = readings + kReadingColumnCount * second_index;
  return compute_length(first[kRowColumn] - second[kRowColumn], first[kColColumn] - second[kColColumn]);
}

// Farthest-point sampling, weighted by priority. Writes `selected_count` indices, and ends with a barrier.
template <class Group>
HOST_DEVICE void sample_farthest_readings(const ReadingSelectionParams& params, int64_t map, int selected_count,
                                          Group& group, ReadingSelectionParams::SharedMemory& shared) {
  const double* readings = params.readings + map * params.padded_count * kReadingColumnCount;
  const int count = params.counts[map];
  double* distances = params.workspace + map * 2 * params.padded_count;
  double* priorities = distances + params.padded_count;
  int64_t* indices = params.indices + map * params.max_selected_count;
  for (int i = group.get_thread_index(); i < count; i += Group::kThreadCount) {
    distances[i] = 1e9;
    priorities[i] = pow(10.0, readings[kReadingColumnCount * i + kSignalColumn] / params.db_per_decade);
  }
  for (int step = 0; step < selected_count; ++step) {
    int best = group.get_thread_index();
    double best_score = -1e300;
    for (int i = group.get_thread_index(); i < count; i += Group::kThreadCount) {
      const double score = (distances[i] + 1e-6) * priorities[i];
      if (!(score > best_score)) continue;
      best = i;
      best_score = score;
    }
    shared.candidates[group.get_thread_index()] = best;
    shared.scores[group.get_thread_index()] = best_score;
    group.barrier();
    best = shared.candidates[0];
    best_score = shared.scores[0];
    for (int rank = 1; rank < Group::kThreadCount && rank < count; ++rank) {
      const double score = shared.scores[rank];
      if (score < best_score || (score == best_score && shared.candidates[rank] > best)) continue;
      best = shared.candidates[rank];
      best_score = score;
    }
    if (group.get_thread_index() == 0) indices[step] = best;
    for (int i = group.get_thread_index(); i < count; i += Group::kThreadCount) {
      const double distance = i == best ? -1 : compute_reading_distance(readings, i, best);
      if (distance < distances[i]) distances[i] = distance;
    }
    group.barrier();
  }
}

// Copies the selected readings and zeroes the padding. A reading's weight is its reliability divided by the local
// density of the selected readings.
template <class Group>
HOST_DEVICE void write_weighted_readings(const ReadingSelectionParams& params, int64_t map, int selected_count,
                                         Group& group) {
  const double* readings = params.readings + map * params.padded_count * kReadingColumnCount;
  int64_t* indices = params.indices + map * params.max_selected_count;
  WeightedReading* selected_readings = params.selected_readings + map * params.max_selected_count;
  for (int i = group.get_thread_index(); i < params.max_selected_count; i += Group::kThreadCount) {
    if (i >= selected_count) {
      indices[i] = 0;
      selected_readings[i] = {};
      continue;
    }
    const double* reading = readings + kReadingColumnCount * indices[i];
    double density = 0;
    for (int j = 0; j < selected_count; ++j)
      density += exp(-compute_reading_distance(readings, indices[i], indices[j]) / params.length_scale);
    selected_readings[i] = {float(reading[kRowColumn]), float(reading[kColColumn]), float(reading[kSignalColumn]),
                            float(reading[kReliabilityColumn] / density)};
  }
}

template <class Group>
HOST_DEVICE void run_group(const ReadingSelectionParams& params, int64_t map, Group& group,
                           ReadingSelectionParams::SharedMemory& shared) {
  constexpr double kTypicalShadowDb =
      10;  // the intercept is the signal in line of sight, and most readings are in shadow
  const int count = params.counts[map];
  const int selected_count = count < params.max_selected_count ? count : params.max_selected_count;
  sample_farthest_readings(params, map, selected_count, group, shared);
  write_weighted_readings(params, map, selected_count, group);
  group.barrier();
  if (group.get_thread_index() != 0) return;
  const WeightedReading* selected_readings = params.selected_readings + map * params.max_selected_count;
  const float floor_db = params.bounds[2 * map];
  double signal_sum = 0;
  double detected_weight = 0;
  for (int i = 0; i < selected_count; ++i) {
    signal_sum += selected_readings[i].signal_db;
    if (selected_readings[i].signal_db > floor_db) detected_weight += selected_readings[i].weight;
  }
  params.summaries[map] = {float(selected_count), floor_db, float(params.bounds[2 * map + 1]),
                           float(signal_sum / selected_count + kTypicalShadowDb), float(detected_weight)};
}

}  // namespace radioformer

// Runs the group kernels on a block of host threads, for tests/kernels/test_block_sanitizers.py. Exits with status 1
// unless each result has the same bits as on one thread.
//
//   run_groups DROPPED_BARRIER
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>

#include "host_block.h"
#include "physics/block_selection.h"
#include "physics/covariance.h"
#include "physics/reading_selection.h"
#include "physics/sample_selection.h"

using namespace radioformer;

namespace {

using Block = HostBlock<64>;
int dropped_barrier;
std::mt19937 generator;

template <class T>
std::vector<T> draw_uniform(size_t count, double low, double high) {
  std::vector<T> values(count);
  for (T& value : values) value = T(std::uniform_real_distribution(low, high)(generator));
  return values;
}

template <class Params, class... Outputs>
void compare_groups(const char* name, const Params& params, Outputs&... outputs) {
  SerialGroup<ScalarOps> serial_group;
  run_group(params, 0, serial_group, *std::make_unique<typename Params::SharedMemory>());
  const auto expected = std::tuple(outputs...);
  (std::fill(outputs.begin(), outputs.end(), 99), ...);
  const auto shared = std::make_unique<typename Params::SharedMemory>();
  Block::launch([&](Block& block) { run_group(params, 0, block, *shared); }, dropped_barrier);
  if (std::tuple(outputs...) == expected) return;
  std::fprintf(stderr, "%s differs between one thread and a block\n", name);
  std::exit(1);
}

void check_reading_selection(int64_t count) {
  const int max_selected_count = 12;
  const auto readings = draw_uniform<double>(4 * count, 0, 50);
  const double bounds[] = {10, 20};
  std::vector<double> workspace(2 * count);
  std::vector<int64_t> indices(max_selected_count);
  std::vector<float> selected_readings(4 * max_selected_count);
  std::vector<float> summary(5);
  const ReadingSelectionParams params = {readings.data(),
                                         &count,
                                         bounds,
                                         1,
                                         count,
                                         max_selected_count,
                                         25,
                                         4,
                                         workspace.data(),
                                         indices.data(),
                                         reinterpret_cast<WeightedReading*>(selected_readings.data()),
                                         reinterpret_cast<ReadingSummary*>(summary.data())};
  compare_groups("ReadingSelectionParams", params, indices, selected_readings, summary);
}

void check_draw_selection() {
  const int pixel_count = 700;
  const auto marginals = draw_uniform<float>(2 * pixel_count, -9, 0);
  std::vector<int64_t> particles(kParticleCount);
  std::vector<double> log_total(1);
  const ResamplingParams resampling = {{marginals.data(), 0}, nullptr,         1, pixel_count, kParticleCount,
                                       particles.data(),      log_total.data()};
  compare_groups("ResamplingParams", resampling, particles, log_total);

  const auto regions = draw_uniform<float>(pixel_count, 0, 3);
  const auto log_priors = draw_uniform<float>(kRegionCount, -1, 0);
  std::vector<int64_t> pixels(32);
  std::vector<double> log_weights(32);
  std::vector<char> flags(2);
  const SampleSelectionParams params = {particles.data(),
                                        marginals.data(),
                                        log_total.data(),
                                        {regions.data(), 0},
                                        {log_priors.data(), 0},
                                        nullptr,
                                        1,
                                        pixel_count,
                                        20,
                                        1,
                                        8,
                                        24,
                                        32,
                                        32,
                                        3,
                                        pixels.data(),
                                        log_weights.data(),
                                        reinterpret_cast<bool*>(flags.data())};
  compare_groups("SampleSelectionParams", params, pixels, log_weights, flags);
}

void check_block_selection(int64_t count) {
  const auto points = draw_uniform<float>(2 * count, 0, 50);
  std::vector<int32_t> workspace(3 * count);
  std::vector<float> keys(count);
  std::vector<int64_t> sizes(kCompactBlockCount + 1);
  std::vector<int64_t> members(sizes.size() * kBlockSize);
  const BlockSelectionParams params = {points.data(), &count,         1,           count, workspace.data(),
                                       keys.data(),   members.data(), sizes.data()};
  compare_groups("BlockSelectionParams", params, members, sizes);
}

void check_covariance_solve(int64_t size) {
  const auto correlations = draw_uniform<double>(size * size, 0, 0.01);
  const auto mixture = draw_uniform<double>(kScaleCount + 1, 1, 2);
  const auto right_sides = draw_uniform<double>(kMaxRightSideCount * size, -1, 1);
  std::vector<double> solutions(right_sides.size());
  std::vector<double> log_determinant(1);
  const CovarianceSolveParams params = {
      correlations.data(), {mixture.data(), 0},   right_sides.data(), &size, 1, 1, 1, kMaxRightSideCount, size,
      solutions.data(),    log_determinant.data()};
  compare_groups("CovarianceSolveParams", params, solutions, log_determinant);
}

}  // namespace

int main(int, char** argv) {
  dropped_barrier = std::atoi(argv[1]);
  check_reading_selection(5);
  check_reading_selection(150);
  check_draw_selection();
  check_block_selection(30);
  check_block_selection(250);
  check_covariance_solve(1);
  check_covariance_solve(kMaxSystemSize);
}

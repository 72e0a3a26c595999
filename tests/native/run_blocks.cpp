// Runs the block-level code of the CUDA kernels on host threads, for tests/kernels/test_block_sanitizers.py.
//
//   run_blocks simulate THREADS DROPPED_BARRIER MISSING_BYTES HEIGHT WIDTH SWEEPS  < image, source, params  > loss
//   run_blocks sample THREADS DROPPED_BARRIER MISSING_BYTES HEIGHT WIDTH K CELLS SEED  < buildings  > points
//
// Arrays are raw bytes. THREADS is 64 or 256. Two arguments inject faults: the index of a barrier call to omit (-1 for
// none), and the number of bytes by which shared memory is too small. Every array has an allocation of its exact size.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "host_block.h"
#include "physics/propagation_block.h"
#include "sampling/points_block.h"

using namespace radioformer;

namespace {

struct Arguments {
  int dropped_barrier;
  int missing_bytes;
  int height;
  int width;
  std::vector<int> kernel_arguments;
};

template <class T>
std::vector<T> read_array(size_t count) {
  std::vector<T> array(count);
  if (std::fread(array.data(), sizeof(T), count, stdin) != count) std::abort();
  return array;
}

template <class T>
void write_array(const std::vector<T>& array) {
  std::fwrite(array.data(), sizeof(T), array.size(), stdout);
}

// Filled with 0xff, which is NaN or -1, because a kernel's memory is uninitialized.
std::vector<unsigned char> allocate_bytes(size_t byte_count) { return std::vector<unsigned char>(byte_count, 0xff); }

template <class Block>
void run_simulator(const Arguments& arguments) {
  const int pixel_count = arguments.height * arguments.width;
  const auto image = read_array<uint8_t>(pixel_count);
  const auto source = read_array<int32_t>(3);
  const auto path_loss = read_array<PathLossParams>(1);
  std::vector<float> loss(pixel_count);
  const PathLossKernelParams params = {image.data(),
                                       source.data(),
                                       path_loss.data(),
                                       nullptr,
                                       1,
                                       1,
                                       arguments.height,
                                       arguments.width,
                                       arguments.kernel_arguments.at(0),
                                       true,
                                       loss.data(),
                                       nullptr};
  const bool is_single_pass = fits_single_pass<Block>(params);
  auto shared_memory = allocate_bytes(get_shared_byte_count<Block>(params) - arguments.missing_bytes);
  auto records = allocate_bytes(sizeof(PixelRecord) * TiledState::get_record_count(arguments.height, arguments.width));
  const TiledState state(params, records.data());

  for (int i = 0; i < pixel_count; ++i) initialize_pixel(params, 0, state, i / arguments.width, i % arguments.width);
  const auto kernel = is_single_pass ? run_sweeps<ScalarOps, true, Block> : run_sweeps<ScalarOps, false, Block>;
  Block::launch([&](Block& block) { kernel(block, params, 0, state, shared_memory.data()); },
                arguments.dropped_barrier);
  for (int i = 0; i < pixel_count; ++i) write_pixel_loss(params, 0, state, i / arguments.width, i % arguments.width);
  write_array(loss);
}

template <class Block>
void run_sampler(const Arguments& arguments) {
  using Storage = SamplerStorage<Block::kThreadCount>;
  const auto buildings = read_array<uint8_t>(arguments.height * arguments.width);
  const int point_count = arguments.kernel_arguments.at(0);
  const int cells_per_side = arguments.kernel_arguments.at(1);
  const uint32_t seed = arguments.kernel_arguments.at(2);
  std::vector<int64_t> points(2 * point_count, INT64_MAX);
  const SampleParams params = {buildings.data(),
                               0,
                               1,
                               arguments.height,
                               arguments.width,
                               point_count,
                               cells_per_side,
                               {0, arguments.height, 0, arguments.width},
                               seed,
                               nullptr,
                               points.data()};
  auto shared_memory = allocate_bytes(sizeof(Storage) - arguments.missing_bytes);
  const auto kernel = [&](Block& block) {
    const BlockSampler<Block> sampler = {block, *reinterpret_cast<Storage*>(shared_memory.data()), params, 0};
    if (cells_per_side) sampler.sample_cells();
    else sampler.sample_region();
  };
  Block::launch(kernel, arguments.dropped_barrier);
  write_array(points);
}

template <class Block>
void run_kernel(std::string_view name, const Arguments& arguments) {
  if (name == "simulate") run_simulator<Block>(arguments);
  else run_sampler<Block>(arguments);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<int> values;
  for (int i = 2; i < argc; ++i) values.push_back(std::atoi(argv[i]));
  const Arguments arguments = {
      values.at(1), values.at(2), values.at(3), values.at(4), {values.begin() + 5, values.end()}};
  if (values.at(0) == 256) run_kernel<HostBlock<256>>(argv[1], arguments);
  else run_kernel<HostBlock<64>>(argv[1], arguments);
}

// The physics kernels on CUDA. One thread computes one element, and one block runs one group.
#include "common/cuda_launch.cuh"
#include "physics/kernel_table.h"

namespace radioformer {
namespace {

static_assert(kThreadsPerBlock <= kMaxGroupSize);

HOST_DEVICE int get_block_count(int64_t element_count) {
  return (element_count + kThreadsPerBlock - 1) / kThreadsPerBlock;
}

template <class Params>
__global__ void __launch_bounds__(kThreadsPerBlock) element_kernel(Params params) {
  const int blocks_per_map = get_block_count(params.element_count);
  const int64_t index = int64_t(blockIdx.x % blocks_per_map) * kThreadsPerBlock + threadIdx.x;
  if (index < params.element_count) compute_element<ScalarOps>(params, blockIdx.x / blocks_per_map, index);
}

template <class Params>
__global__ void __launch_bounds__(kThreadsPerBlock) group_kernel(Params params) {
  __shared__ typename Params::SharedMemory shared;
  CudaBlock block;
  run_group(params, blockIdx.x, block, shared);
}

struct CudaLauncher {
  template <class Params>
  static void for_each_element(const Params& params, uintptr_t stream) {
    launch_kernel(element_kernel<Params>, params.map_count * get_block_count(params.element_count), params, stream);
  }

  template <class Params>
  static void for_each_group(const Params& params, uintptr_t stream) {
    launch_kernel(group_kernel<Params>, params.group_count, params, stream);
  }
};

}  // namespace

const PhysicsKernelTable cuda_physics_kernels = make_kernel_table<CudaLauncher>(launch_path_loss);

}  // namespace radioformer

// One block samples one map; one thread gathers one value.
#include "common/cuda_launch.cuh"
#include "sampling/points_block.h"

namespace radioformer {
namespace {

__global__ void __launch_bounds__(kThreadsPerBlock) sample_region_kernel(SampleParams params) {
  __shared__ SamplerStorage<kThreadsPerBlock> storage;
  CudaBlock block;
  BlockSampler<CudaBlock>{block, storage, params, int(blockIdx.x)}.sample_region();
}

__global__ void __launch_bounds__(kThreadsPerBlock) sample_cells_kernel(SampleParams params) {
  __shared__ SamplerStorage<kThreadsPerBlock> storage;
  CudaBlock block;
  BlockSampler<CudaBlock>{block, storage, params, int(blockIdx.x)}.sample_cells();
}

__global__ void gather_kernel(GatherParams params) {
  const int64_t index = int64_t(blockIdx.x) * kThreadsPerBlock + threadIdx.x;
  if (index < int64_t(params.map_count) * params.point_count) gather_value(params, index / params.point_count, index);
}

}  // namespace

void sample_points_cuda(const SampleParams& params, uintptr_t stream) {
  launch_kernel(params.cells_per_side ? sample_cells_kernel : sample_region_kernel, params.map_count, params, stream);
}

void gather_points_cuda(const GatherParams& params, uintptr_t stream) {
  launch_kernel(gather_kernel,
                (int64_t(params.map_count) * params.point_count + kThreadsPerBlock - 1) / kThreadsPerBlock, params,
                stream);
}

}  // namespace radioformer

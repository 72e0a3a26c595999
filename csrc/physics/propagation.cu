// The simulator's CUDA kernels. One block runs the sweeps of one simulation. Initialization and the conversion to dB
// are separate kernels with one thread a pixel, so that they use every multiprocessor even for a few simulations.
#include "common/cuda_launch.cuh"
#include "physics/propagation_block.h"

namespace radioformer {

// nvcc compiles a correctly rounded square root, quotient or reciprocal to a short sequence, and a branch to a
// subroutine for operands near the ends of the exponent range or zero. The branch keeps independent operations from
// being interleaved. These are the same sequences without it, so they return the same bits for the sweeps' operands:
// radicands of 0 or at least 2^-25, and denominators from 1 to below 2^100. A quotient can differ only if it is below
// 2^-100 or a signed zero; that is a cosine, and is then added to 0.5.
struct BranchlessOps : ScalarOps {
  __device__ static float min(float a, float b) { return fminf(a, b); }
  __device__ static float max(float a, float b) { return fmaxf(a, b); }

  __device__ static float sqrt(float x) {
    float inverse_root;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse_root) : "f"(x + 0x1p-100f));  // finite for x = 0
    const float estimate = x * inverse_root;
    return fmaf(fmaf(-estimate, estimate, x), 0.5f * inverse_root, estimate);
  }
};

#ifdef __CUDA_ARCH__
template <>
HOST_DEVICE float compute_reciprocal<BranchlessOps>(float x) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return fmaf(estimate, fmaf(-x, estimate, 1.f), estimate);
}

template <>
HOST_DEVICE float divide<BranchlessOps>(float numerator, float denominator) {
  const float reciprocal = compute_reciprocal<BranchlessOps>(denominator);
  const float estimate = numerator * reciprocal;
  return fmaf(reciprocal, fmaf(-denominator, estimate, numerator), estimate);
}
#endif

namespace {

// For LineBuffers in global memory, which cp.async cannot write.
struct GlobalMemoryBlock : CudaBlock {
  __device__ void copy_async(PixelRecord* destination, const PixelRecord* source) const { *destination = *source; }
};

__device__ TiledState get_state(const PathLossKernelParams& params, int index) {
  return {params, params.workspace + index * get_workspace_word_count(params.height, params.width)};
}

__host__ __device__ int get_blocks_per_map(const PathLossKernelParams& params) {
  return int(params.height * params.width + kThreadsPerBlock - 1) / kThreadsPerBlock;
}

template <void (*kFunction)(const PathLossKernelParams&, int index, const TiledState&, int row, int col)>
__global__ void __launch_bounds__(kThreadsPerBlock) pixel_kernel(PathLossKernelParams params) {
  const int index = blockIdx.x / get_blocks_per_map(params);
  const int pixel = blockIdx.x % get_blocks_per_map(params) * kThreadsPerBlock + threadIdx.x;
  const int width = params.width;
  if (params.is_active(index) && pixel < params.height * width)
    kFunction(params, index, get_state(params, index), pixel / width, pixel % width);
}

// 128 registers allow two blocks on a multiprocessor. With that limit as a launch bound, nvcc uses fewer and recomputes
// loop invariants on every line.
#if CUDART_VERSION >= 12040
#define SWEEP_REGISTER_LIMIT __maxnreg__(128)
#else
#define SWEEP_REGISTER_LIMIT __launch_bounds__(kThreadsPerBlock, 2)
#endif

template <bool kSinglePass>
__global__ void SWEEP_REGISTER_LIMIT shared_memory_sweep_kernel(PathLossKernelParams params) {
  extern __shared__ PixelRecord shared_memory[];
  if (!params.is_active(blockIdx.x)) return;
  CudaBlock block;
  run_sweeps<BranchlessOps, kSinglePass>(block, params, blockIdx.x, get_state(params, blockIdx.x), shared_memory);
}

__global__ void __launch_bounds__(kThreadsPerBlock) global_memory_sweep_kernel(PathLossKernelParams params) {
  if (!params.is_active(blockIdx.x)) return;
  GlobalMemoryBlock block;
  const TiledState state = get_state(params, blockIdx.x);
  run_sweeps<BranchlessOps, false>(block, params, blockIdx.x, state, get_global_line_buffers(state));
}

// None of these runtime calls synchronizes, so they are allowed during a stream capture.
void launch_sweeps(const PathLossKernelParams& params, uintptr_t stream) {
  int device;
  int max_shared_bytes;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&max_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  const int shared_bytes = get_shared_byte_count<CudaBlock>(params);
  if (shared_bytes > max_shared_bytes)
    return launch_kernel(global_memory_sweep_kernel, params.source_count, params, stream);
  const auto kernel =
      fits_single_pass<CudaBlock>(params) ? shared_memory_sweep_kernel<true> : shared_memory_sweep_kernel<false>;
  // Always the device's maximum, so that threads which launch different map sizes do not lower each other's limit.
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes));
  launch_kernel(kernel, params.source_count, params, stream, shared_bytes);
}

}  // namespace

void launch_path_loss(const PathLossKernelParams& params, uintptr_t stream) {
  const int64_t pixel_block_count = params.source_count * get_blocks_per_map(params);
  launch_kernel(pixel_kernel<initialize_pixel>, pixel_block_count, params, stream);
  launch_sweeps(params, stream);
  launch_kernel(pixel_kernel<write_pixel_loss>, pixel_block_count, params, stream);
}

}  // namespace radioformer

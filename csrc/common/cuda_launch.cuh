// Launching kernels, and the thread block that block-level code is a template over.
#pragma once
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace radioformer {

constexpr int kThreadsPerBlock = 256;

// tests/native/host_block.h has the same interface on host threads.
struct CudaBlock {
  static constexpr int kThreadCount = kThreadsPerBlock;

  __device__ int get_thread_index() const { return threadIdx.x; }
  __device__ void barrier() const { __syncthreads(); }
  // Bit i is the predicate of lane i. All 32 lanes of the warp must call it.
  __device__ uint32_t ballot(bool predicate) const { return __ballot_sync(0xffffffffu, predicate); }
  __device__ void atomic_min(int* address, int value) const { atomicMin(address, value); }

  // Starts a copy of 16 bytes from global to shared memory.
  template <class T>
  __device__ void copy_async(T* destination, const T* source) const {
    static_assert(sizeof(T) == 16 && alignof(T) == 16);
#if __CUDA_ARCH__ >= 800
    const uint32_t shared_address = __cvta_generic_to_shared(destination);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(shared_address),
                 "l"(__cvta_generic_to_global(source))
                 : "memory");
#else
    *destination = *source;
#endif
  }

  // Closes a group of this thread's copies, which may be empty.
  __device__ void commit_copies() const {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
  }

  // Waits for this thread's groups, except the newest kMaxPendingGroups.
  template <int kMaxPendingGroups>
  __device__ void wait_for_copies() const {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(kMaxPendingGroups) : "memory");
#endif
  }
};

inline void check_cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // resets the error, so that the next launch does not report it again
  throw std::runtime_error(cudaGetErrorString(error));
}

template <class Params>
void launch_kernel(void (*kernel)(Params), int64_t block_count, const Params& params, uintptr_t stream,
                   int shared_bytes = 0) {
  if (block_count == 0) return;
  if (block_count > INT32_MAX)
    throw std::length_error(std::to_string(block_count) + " blocks exceed CUDA's limit of 2^31 - 1");
  kernel<<<unsigned(block_count), kThreadsPerBlock, shared_bytes, reinterpret_cast<cudaStream_t>(stream)>>>(params);
  check_cuda(cudaGetLastError());
}

}  // namespace radioformer

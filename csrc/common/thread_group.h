// Batched arrays, and thread groups for the sequential steps of one map.
//
// A group is a `CudaBlock` of common/cuda_launch.cuh, or one CPU thread. A group kernel defines `Params::SharedMemory`
// and `run_group(params, index, group, shared)`. Sums run in an order that does not depend on the thread count, so
// results are deterministic.
#pragma once
#include "common/scalar_ops.h"

namespace radioformer {

constexpr int kMaxGroupSize = 256;

// The template parameter gives each instruction set's build its own symbols.
template <class Ops>
struct SerialGroup {
  static constexpr int kThreadCount = 1;

  HOST_DEVICE int get_thread_index() const { return 0; }
  HOST_DEVICE void barrier() const {}
};

// One array for each map. With a stride of 0, all maps share one.
template <class T>
struct Batched {
  T* data;
  int64_t stride;

  HOST_DEVICE T* operator[](int64_t map) const { return data + map * stride; }
};

// A null mask activates every map.
HOST_DEVICE bool is_active(const bool* mask, int64_t map) { return !mask || mask[map]; }

HOST_DEVICE int clamp_index(int index, int size) { return index < 0 ? 0 : index < size ? index : size - 1; }

HOST_DEVICE double compute_length(double row, double col) { return sqrt(row * row + col * col); }

}  // namespace radioformer

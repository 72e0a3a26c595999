// The pybind11 module, which radioformer_fast/_C.pyi describes. Kernels take addresses and a stream handle, so the
// module does not link libtorch, and one binary serves every PyTorch version. The Python callers check shapes, dtypes
// and devices.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>

#include "common/pointer.h"
#include "sampling/points.h"

namespace py = pybind11;
using namespace radioformer;

namespace radioformer {
void bind_physics_kernels(py::module_& module);
namespace cpu {
void bind_cpu_kernels(py::module_& module);
}
}  // namespace radioformer

namespace {

// Must equal INTERFACE_VERSION in kernels/extension.py. Increment both when a binding changes.
constexpr int kInterfaceVersion = 2;

#ifdef RADIOFORMER_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

using Stream = std::optional<uintptr_t>;  // empty for the CPU

// These two return true if every point is known to be valid, which a CUDA launch cannot know. They take positional
// arguments, because a keyword struct would cost more than a small call's kernel.
bool dispatch_sample_points(Address buildings, int64_t map_stride, int map_count, int height, int width,
                            int point_count, int cells_per_side, std::array<int, 4> region, uint32_t seed,
                            Address device_seed, Address points, Stream stream) {
  const SampleParams params = {
      .buildings = to_pointer<uint8_t>(buildings),
      .map_stride = map_stride,
      .map_count = map_count,
      .height = height,
      .width = width,
      .point_count = point_count,
      .cells_per_side = cells_per_side,
      .region = {region[0], region[1], region[2], region[3]},
      .seed = seed,
      .device_seed = to_pointer<int64_t>(device_seed),
      .points = to_pointer<int64_t>(points),
  };
  if constexpr (kHasCuda) {
    if (stream) {
      sample_points_cuda(params, *stream);
      return false;
    }
  }
  return sample_points(params);
}

bool dispatch_gather_points(Address maps, std::array<int64_t, 3> strides, int element_size, int map_count, int height,
                            int width, int point_count, Address points, Address values, Stream stream) {
  const GatherParams params = {
      .maps = to_pointer<void>(maps),
      .strides = {strides[0], strides[1], strides[2]},
      .element_size = element_size,
      .map_count = map_count,
      .height = height,
      .width = width,
      .point_count = point_count,
      .points = to_pointer<int64_t>(points),
      .values = to_pointer<void>(values),
  };
  if constexpr (kHasCuda) {
    if (stream) {
      gather_points_cuda(params, *stream);
      return false;
    }
  }
  return gather_points(params);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  const auto release_gil = py::call_guard<py::gil_scoped_release>();
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
  module.attr("HAS_CUDA") = kHasCuda;
  module.def("sample_points", dispatch_sample_points, release_gil);
  module.def("gather_points", dispatch_gather_points, release_gil);
  bind_physics_kernels(module);
  cpu::bind_cpu_kernels(module);
}

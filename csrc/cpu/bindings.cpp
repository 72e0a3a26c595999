// Selects the builds of kernels.cpp that the processor supports, and binds them. radioformer_fast/_C.pyi has the types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <vector>

#include "common/pointer.h"
#include "cpu/kernel_params.h"
#include "physics/kernel_table.h"

namespace py = pybind11;
using namespace py::literals;

namespace radioformer::cpu {

extern const CpuKernelTable avx2;
extern const CpuKernelTable avx_vnni;
extern const CpuKernelTable avx512_vnni;
extern const CpuKernelTable avx512_bf16;
extern const CpuKernelTable avx2_emulated;

void* get_scratch_buffer(ScratchSlot slot, size_t byte_count) {
  struct alignas(64) CacheLine {
    char bytes[64];
  };
  thread_local std::vector<CacheLine> buffers[kSlotCount];
  const size_t line_count = byte_count / sizeof(CacheLine) + 1;
  if (buffers[slot].size() < line_count) buffers[slot] = std::vector<CacheLine>(line_count);
  return buffers[slot].data();
}

namespace {

// The builds that this processor can run, fastest first.
std::vector<const CpuKernelTable*> list_cpu_kernel_tables() {
  std::vector<const CpuKernelTable*> tables;
#ifdef RADIOFORMER_X86
#define SUPPORTS __builtin_cpu_supports
  const bool has_avx2 = SUPPORTS("avx2") && SUPPORTS("fma") && SUPPORTS("f16c");
  const bool has_avx512 = has_avx2 && SUPPORTS("avx512f") && SUPPORTS("avx512bw") && SUPPORTS("avx512dq") &&
                          SUPPORTS("avx512vl") && SUPPORTS("avx512vnni");
  if (has_avx512 && SUPPORTS("avx512bf16")) tables.push_back(&avx512_bf16);
  if (has_avx512) tables.push_back(&avx512_vnni);
  if (has_avx2 && SUPPORTS("avxvnni")) tables.push_back(&avx_vnni);
  if (has_avx2) tables.push_back(&avx2);
  if (has_avx2) tables.push_back(&avx2_emulated);  // always after avx2, so never the default
#endif
  return tables;
}

// Converts an argument from the type that Python passes: an address for a pointer, and a tuple for a view or a layout.
template <class T>
struct ArgumentCaster {
  using PythonType = T;
  static T cast(T value) { return value; }
};

template <class T>
struct ArgumentCaster<T*> {
  using PythonType = Address;
  static T* cast(Address address) { return to_pointer<T>(address); }
};

template <>
struct ArgumentCaster<VarlenLayout> {
  using PythonType = std::tuple<int, int, Address>;
  static VarlenLayout cast(const PythonType& fields) {
    const auto& [sequence_count, max_seqlen, cu_seqlens] = fields;
    return {sequence_count, max_seqlen, to_pointer<int32_t>(cu_seqlens)};
  }
};

template <>
struct ArgumentCaster<HeadTensorView> {
  using PythonType = std::tuple<Address, int64_t, bool>;
  static HeadTensorView cast(const PythonType& fields) {
    const auto& [data, row_stride, is_bf16] = fields;
    return {to_pointer<void>(data), row_stride, is_bf16};
  }
};

// Wraps an entry of the table as a method that takes the Python types of its arguments.
template <class... Arguments>
auto wrap_kernel(void (*CpuKernelTable::*kernel)(Arguments...)) {
  return [kernel](const CpuKernelTable& table, typename ArgumentCaster<Arguments>::PythonType... arguments) {
    (table.*kernel)(ArgumentCaster<Arguments>::cast(arguments)...);
  };
}

using ViewCaster = ArgumentCaster<HeadTensorView>;
using LayoutCaster = ArgumentCaster<VarlenLayout>;

// `tensors` are q, k, v and the output. The gradients of the output, q, k and v follow them for the backward pass.
void dispatch_attention(const CpuKernelTable& table, std::vector<ViewCaster::PythonType> tensors,
                        LayoutCaster::PythonType query_layout, LayoutCaster::PythonType key_layout, int head_count,
                        int head_dim, Address lse) {
  const auto kernel = tensors.size() > 4 ? table.attention_backward : table.attention;
  tensors.resize(8);
  const auto get_view = [&](int index) { return ViewCaster::cast(tensors[index]); };
  kernel({
      .q = get_view(0),
      .k = get_view(1),
      .v = get_view(2),
      .output = get_view(3),
      .query_layout = LayoutCaster::cast(query_layout),
      .key_layout = LayoutCaster::cast(key_layout),
      .head_count = head_count,
      .head_dim = head_dim,
      .use_bf16 = get_view(0).is_bf16,
      .lse = to_pointer<float>(lse),
      .grad_output = get_view(4),
      .grad_q = get_view(5),
      .grad_k = get_view(6),
      .grad_v = get_view(7),
  });
}

PackedLinear make_packed_linear(Address weights, Address output_constants, int in_features, int out_features,
                                bool is_int8) {
  return {to_pointer<int32_t>(weights), to_pointer<float>(output_constants), in_features, out_features, is_int8};
}

TransformerBlockWeights make_block_weights(PackedLinear input_projection, PackedLinear output_projection,
                                           std::optional<PackedLinear> mlp_up, std::optional<PackedLinear> mlp_down,
                                           bool use_bf16_attention) {
  return {input_projection, output_projection, mlp_up.value_or(PackedLinear{}), mlp_down.value_or(PackedLinear{}),
          use_bf16_attention};
}

DecoderWeights make_decoder_weights(PackedLinear to_coarse, PackedLinear coarse_first, PackedLinear coarse_second,
                                    PackedLinear to_fine, PackedLinear fine, Address to_pixels) {
  return {to_coarse, coarse_first, coarse_second, to_fine, fine, to_pointer<float>(to_pixels)};
}

}  // namespace

void bind_cpu_kernels(py::module_& module) {
  module.attr("MODEL_DIMENSIONS") =
      py::dict("map_size"_a = kMapSize, "patch_size"_a = kPatchSize, "embed_dim"_a = kEmbedDim,
               "head_count"_a = kHeadCount, "wall_window_size"_a = kWallWindowSize);

  py::class_<PackedLinear>(module, "PackedLinear")
      .def(py::init(&make_packed_linear), py::kw_only(), "weights"_a, "output_constants"_a, "in_features"_a,
           "out_features"_a, "is_int8"_a);
  py::class_<TransformerBlockWeights>(module, "TransformerBlockWeights")
      .def(py::init(&make_block_weights), py::kw_only(), "input_projection"_a, "output_projection"_a, "mlp_up"_a,
           "mlp_down"_a, "use_bf16_attention"_a);
  py::class_<DecoderWeights>(module, "DecoderWeights")
      .def(py::init(&make_decoder_weights), py::kw_only(), "to_coarse"_a, "coarse_first"_a, "coarse_second"_a,
           "to_fine"_a, "fine"_a, "to_pixels"_a);

  const auto release_gil = py::call_guard<py::gil_scoped_release>();
  py::class_<CpuKernelTable>(module, "CpuKernelTable")
      .def_readonly("name", &CpuKernelTable::name)
      .def_readonly("panel_width", &CpuKernelTable::panel_width)
      .def_readonly("has_int8", &CpuKernelTable::has_int8)
      .def_readonly("has_bf16_attention", &CpuKernelTable::has_bf16_attention)
      .def_readonly("has_bf16", &CpuKernelTable::has_bf16)
      .def_readonly("physics_kernels", &CpuKernelTable::physics_kernels)
      .def("attention", dispatch_attention, release_gil)
      .def("patch_embedding", wrap_kernel(&CpuKernelTable::patch_embedding), release_gil)
      .def("point_embedding", wrap_kernel(&CpuKernelTable::point_embedding), release_gil)
      .def("key_value_projection", wrap_kernel(&CpuKernelTable::key_value_projection), release_gil)
      .def("transformer_block", wrap_kernel(&CpuKernelTable::transformer_block), release_gil)
      .def("skip_encoder", wrap_kernel(&CpuKernelTable::skip_encoder), release_gil)
      .def("decoder", wrap_kernel(&CpuKernelTable::decoder), release_gil)
      .def("wall_classifier", wrap_kernel(&CpuKernelTable::wall_classifier), release_gil);
  module.def("list_cpu_kernel_tables", list_cpu_kernel_tables, py::return_value_policy::reference);
}

}  // namespace radioformer::cpu

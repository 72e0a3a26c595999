// Binds the parameter struct of each physics kernel as a Python class. Its constructor takes every field by keyword,
// and its `launch` method runs the kernel. radioformer_fast/_C.pyi has the types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "common/pointer.h"
#include "physics/kernel_table.h"

namespace py = pybind11;

namespace radioformer {
namespace {

// The tensors that a struct points into. The Python object keeps them alive.
using TensorList = std::vector<py::object>;

// The string is never freed, so it stays valid in a static variable.
py::handle intern_string(const char* text) {
  PyObject* result = PyUnicode_InternFromString(text);
  if (!result) throw py::error_already_set();
  return result;
}

py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// The address of the data of `tensor`, or 0 for None. Appends the tensor, or its contiguous copy, to `tensors`.
Address retain_tensor(py::handle tensor, bool make_contiguous, TensorList& tensors) {
  static const py::handle contiguous = intern_string("contiguous");
  static const py::handle data_ptr = intern_string("data_ptr");
  if (tensor.is_none()) return 0;
  tensors.push_back(make_contiguous ? call_method(tensor, contiguous) : py::reinterpret_borrow<py::object>(tensor));
  return call_method(tensors.back(), data_ptr).cast<Address>();
}

void assign_field(int64_t& field, py::handle value, TensorList&) { field = value.cast<int64_t>(); }

void assign_field(double& field, py::handle value, TensorList&) { field = value.cast<double>(); }

void assign_field(LineOfSightParams& field, py::handle value, TensorList&) {
  field.pixel_size = value.attr("pixel_size").cast<double>();
  field.los_db_per_decade = value.attr("los_db_per_decade").cast<double>();
  field.reference_loss_db = value.attr("reference_loss_db").cast<double>();
}

// `value` is a tensor or None. An input, which is const, is made contiguous. An output must be contiguous.
template <class T>
void assign_field(T*& field, py::handle value, TensorList& tensors) {
  field = to_pointer<T>(retain_tensor(value, std::is_const_v<T>, tensors));
}

// `value` is a tuple of a tensor or None, and its stride between maps.
template <class T>
void assign_field(Batched<T>& field, py::handle value, TensorList& tensors) {
  const auto [tensor, stride] = value.cast<std::pair<py::object, int64_t>>();
  field = {to_pointer<T>(retain_tensor(tensor, false, tensors)), stride};
}

template <class Params>
struct Field {
  py::handle name;
  size_t byte_count;
  std::function<void(Params&, py::handle, TensorList&)> assign;

  // `get_member(params)` returns a reference to the field.
  template <class GetMember>
  Field(const char* field_name, GetMember get_member)
      : name(intern_string(field_name)),
        byte_count(sizeof(std::invoke_result_t<GetMember, Params&>)),
        assign([=](Params& params, py::handle value, TensorList& tensors) {
          assign_field(get_member(params), value, tensors);
        }) {}
};

// An initializer of a `Field`. The keyword is the name of the member.
#define FIELD(name) {#name, [](auto& params) -> auto& { return params.name; }}

template <class Params>
struct BoundParams {
  Params params = {};
  TensorList tensors;
};

template <class Params>
BoundParams<Params> parse_keywords(const char* class_name, const std::vector<Field<Params>>& fields,
                                   const py::kwargs& keywords) {
  BoundParams<Params> bound;
  bound.tensors.reserve(fields.size());
  for (const Field<Params>& field : fields) {
    const py::handle value = PyDict_GetItem(keywords.ptr(), field.name.ptr());
    if (!value)
      throw py::type_error(std::string(class_name) + " is missing the field " +
                           field.name.template cast<std::string>());
    field.assign(bound.params, value, bound.tensors);
  }
  if (keywords.size() != fields.size())
    throw py::type_error(std::string(class_name) + " takes " + std::to_string(fields.size()) + " fields, not " +
                         std::to_string(keywords.size()));
  return bound;
}

template <class Params>
void bind_kernel(py::module_& module, const char* class_name,
                 void (*PhysicsKernelTable::*kernel)(const Params&, uintptr_t), std::vector<Field<Params>> fields) {
  size_t byte_count = 0;  // every field is a multiple of 8 bytes, so the struct has no padding
  for (const Field<Params>& field : fields) byte_count += field.byte_count;
  if (byte_count != sizeof(Params)) throw std::logic_error(std::string(class_name) + " has a field without a binding");

  const auto construct = [class_name, fields](const py::kwargs& keywords) {
    return parse_keywords(class_name, fields, keywords);
  };
  const auto launch = [kernel](const BoundParams<Params>& bound, const PhysicsKernelTable& table,
                               std::optional<uintptr_t> stream) { (table.*kernel)(bound.params, stream.value_or(0)); };
  py::class_<BoundParams<Params>>(module, class_name)
      .def(py::init(construct))
      .def("launch", launch, py::call_guard<py::gil_scoped_release>());
}

}  // namespace

void bind_physics_kernels(py::module_& module) {
  py::class_<PhysicsKernelTable>(module, "PhysicsKernelTable");
  module.attr("scalar_physics_kernels") = &scalar_physics_kernels;
#ifdef RADIOFORMER_CUDA
  module.attr("cuda_physics_kernels") = &cuda_physics_kernels;
#endif
  module.def("get_workspace_word_count", get_workspace_word_count);

  bind_kernel<PathLossKernelParams>(module, "PathLossKernelParams", &PhysicsKernelTable::compute_path_loss,
                                    {FIELD(images), FIELD(sources), FIELD(path_loss_params), FIELD(active),
                                     FIELD(source_count), FIELD(sources_per_image), FIELD(height), FIELD(width),
                                     FIELD(sweep_count), FIELD(extend_into_walls), FIELD(loss), FIELD(workspace)});
  bind_kernel<LogEvidenceParams>(module, "LogEvidenceParams", &PhysicsKernelTable::compute_log_evidence,
                                 {FIELD(line_of_sight), FIELD(positions), FIELD(first_losses), FIELD(other_losses),
                                  FIELD(readings), FIELD(summaries), FIELD(regression_priors), FIELD(position_priors),
                                  FIELD(active), FIELD(map_count), FIELD(element_count), FIELD(first_loss_count),
                                  FIELD(padded_reading_count), FIELD(regime_count), FIELD(evidence), FIELD(weights)});
  bind_kernel<MarginalizationParams>(
      module, "MarginalizationParams", &PhysicsKernelTable::marginalize_regimes,
      {FIELD(evidence), FIELD(regions), FIELD(log_priors), FIELD(active), FIELD(map_count), FIELD(element_count),
       FIELD(regime_count), FIELD(exact_regime_bits), FIELD(marginals)});
  bind_kernel<MixtureMomentsParams>(
      module, "MixtureMomentsParams", &PhysicsKernelTable::compute_mixture_moments,
      {FIELD(line_of_sight), FIELD(coordinates), FIELD(losses), FIELD(samples), FIELD(map_count), FIELD(element_count),
       FIELD(simulated_count), FIELD(sample_count), FIELD(output)});
  bind_kernel<KernelSumParams>(module, "KernelSumParams", &PhysicsKernelTable::compute_kernel_sums,
                               {FIELD(features), FIELD(centers), FIELD(weights), FIELD(reading_counts),
                                FIELD(map_count), FIELD(element_count), FIELD(padded_reading_count), FIELD(output)});
  bind_kernel<WallClassificationParams>(module, "WallClassificationParams", &PhysicsKernelTable::classify_walls,
                                        {FIELD(buildings), FIELD(offsets), FIELD(weights), FIELD(map_count),
                                         FIELD(element_count), FIELD(height), FIELD(width), FIELD(free_probability)});
  bind_kernel<PixelSnappingParams>(module, "PixelSnappingParams", &PhysicsKernelTable::snap_to_pixels,
                                   {FIELD(roof_mask), FIELD(coordinates), FIELD(group_count), FIELD(point_count),
                                    FIELD(height), FIELD(width), FIELD(pixels), FIELD(near_wall)});
  bind_kernel<ReadingSelectionParams>(
      module, "ReadingSelectionParams", &PhysicsKernelTable::select_readings,
      {FIELD(readings), FIELD(counts), FIELD(bounds), FIELD(group_count), FIELD(padded_count),
       FIELD(max_selected_count), FIELD(db_per_decade), FIELD(length_scale), FIELD(workspace), FIELD(indices),
       FIELD(selected_readings), FIELD(summaries)});
  bind_kernel<ResamplingParams>(module, "ResamplingParams", &PhysicsKernelTable::resample_systematic,
                                {FIELD(log_masses), FIELD(active), FIELD(group_count), FIELD(element_count),
                                 FIELD(sample_count), FIELD(indices), FIELD(log_totals)});
  bind_kernel<SampleSelectionParams>(
      module, "SampleSelectionParams", &PhysicsKernelTable::select_samples,
      {FIELD(particles), FIELD(marginals), FIELD(log_totals), FIELD(regions), FIELD(log_priors), FIELD(active),
       FIELD(group_count), FIELD(pixel_count), FIELD(width), FIELD(regime_count), FIELD(converged_sample_count),
       FIELD(exact_sample_count), FIELD(inexact_sample_count), FIELD(max_sample_count), FIELD(convergence_radius),
       FIELD(pixels), FIELD(log_weights), FIELD(flags)});
  bind_kernel<BlockSelectionParams>(module, "BlockSelectionParams", &PhysicsKernelTable::select_blocks,
                                    {FIELD(points), FIELD(counts), FIELD(group_count), FIELD(padded_count),
                                     FIELD(workspace), FIELD(keys), FIELD(members), FIELD(sizes)});
  bind_kernel<CovarianceSolveParams>(
      module, "CovarianceSolveParams", &PhysicsKernelTable::solve_covariance,
      {FIELD(correlations), FIELD(mixtures), FIELD(right_sides), FIELD(sizes), FIELD(group_count), FIELD(block_count),
       FIELD(mixture_count), FIELD(right_side_count), FIELD(padded_size), FIELD(solutions), FIELD(log_determinants)});
}

}  // namespace radioformer

// The table of physics kernels, which each build provides: scalar, CUDA, and one for each SIMD width.
// An element kernel defines `compute_element<Ops>(params, map, index)`; common/thread_group.h describes group kernels.
#pragma once
#include "physics/block_selection.h"
#include "physics/covariance.h"
#include "physics/kernel_sums.h"
#include "physics/log_evidence.h"
#include "physics/marginalization.h"
#include "physics/mixture_moments.h"
#include "physics/pixel_snapping.h"
#include "physics/propagation_block.h"
#include "physics/reading_selection.h"
#include "physics/sample_selection.h"
#include "physics/wall_classifier.h"

namespace radioformer {

// The CUDA build only enqueues work on `stream`, which belongs to the current device. The others ignore it.
struct PhysicsKernelTable {
  void (*compute_path_loss)(const PathLossKernelParams&, uintptr_t stream);
  void (*compute_log_evidence)(const LogEvidenceParams&, uintptr_t stream);
  void (*marginalize_regimes)(const MarginalizationParams&, uintptr_t stream);
  void (*compute_mixture_moments)(const MixtureMomentsParams&, uintptr_t stream);
  void (*compute_kernel_sums)(const KernelSumParams&, uintptr_t stream);
  void (*classify_walls)(const WallClassificationParams&, uintptr_t stream);
  void (*snap_to_pixels)(const PixelSnappingParams&, uintptr_t stream);
  void (*select_readings)(const ReadingSelectionParams&, uintptr_t stream);
  void (*resample_systematic)(const ResamplingParams&, uintptr_t stream);
  void (*select_samples)(const SampleSelectionParams&, uintptr_t stream);
  void (*select_blocks)(const BlockSelectionParams&, uintptr_t stream);
  void (*solve_covariance)(const CovarianceSolveParams&, uintptr_t stream);
};

extern const PhysicsKernelTable scalar_physics_kernels;
extern const PhysicsKernelTable cuda_physics_kernels;

template <class Launcher>
constexpr PhysicsKernelTable make_kernel_table(void (*compute_path_loss)(const PathLossKernelParams&, uintptr_t)) {
  return {compute_path_loss,
          Launcher::template for_each_element<LogEvidenceParams>,
          Launcher::template for_each_element<MarginalizationParams>,
          Launcher::template for_each_element<MixtureMomentsParams>,
          Launcher::template for_each_element<KernelSumParams>,
          Launcher::template for_each_element<WallClassificationParams>,
          Launcher::template for_each_group<PixelSnappingParams>,
          Launcher::template for_each_group<ReadingSelectionParams>,
          Launcher::template for_each_group<ResamplingParams>,
          Launcher::template for_each_group<SampleSelectionParams>,
          Launcher::template for_each_group<BlockSelectionParams>,
          Launcher::template for_each_group<CovarianceSolveParams>};
}

// Runs kernels on the CPU's threads.
template <class Ops>
struct CpuLauncher {
  // Computes the `element_count` elements of each map, Ops::kLaneCount at a time.
  template <class Params>
  static void for_each_element(const Params& params, uintptr_t) {
    const int64_t vector_count = params.element_count / Ops::kLaneCount;
#pragma omp parallel for collapse(2) schedule(dynamic, 64) if (params.map_count * vector_count > 64)
    for (int64_t map = 0; map < params.map_count; ++map)
      for (int64_t vector = 0; vector < vector_count; ++vector)
        compute_element<Ops>(params, map, vector * Ops::kLaneCount);
    if (params.element_count % Ops::kLaneCount == 0) return;
    // The remainder: one vector that overlaps the previous one, or scalars if there is less than a vector.
    for (int64_t map = 0; map < params.map_count; ++map) {
      if (vector_count > 0) {
        compute_element<Ops>(params, map, params.element_count - Ops::kLaneCount);
      } else {
        for (int64_t i = 0; i < params.element_count; ++i) compute_element<LocalScalarOps>(params, map, i);
      }
    }
  }

  template <class Params>
  static void for_each_group(const Params& params, uintptr_t) {
#pragma omp parallel for schedule(dynamic) if (params.group_count > 1)
    for (int64_t index = 0; index < params.group_count; ++index) {
      typename Params::SharedMemory shared;
      SerialGroup<Ops> group;
      run_group(params, index, group, shared);
    }
  }

 private:
  // A distinct type, so that the build for each instruction set has its own symbols.
  struct LocalScalarOps : ScalarOps {};
};

}  // namespace radioformer

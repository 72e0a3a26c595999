// The physics kernels on scalars, as a CUDA thread runs them, for processors without a SIMD build.
#include "physics/kernel_table.h"

namespace radioformer {
namespace {

void compute_path_loss(const PathLossKernelParams& params, uintptr_t) {
#pragma omp parallel for schedule(dynamic) if (params.source_count > 1)
  for (int i = 0; i < params.source_count; ++i) {
    if (!params.is_active(i)) continue;
    simulate_serially(params, i);
  }
}

}  // namespace

const PhysicsKernelTable scalar_physics_kernels = make_kernel_table<CpuLauncher<ScalarOps>>(compute_path_loss);

}  // namespace radioformer

// The physics kernels on SIMD vectors. Compiled once for each vector width.
#include "physics/kernel_table.h"

#include "cpu/sweeps.h"

namespace radioformer::cpu {

#ifdef __AVX512F__
#define KERNEL_TABLE physics_kernels_16_lanes
#else
#define KERNEL_TABLE physics_kernels_8_lanes
#endif

const PhysicsKernelTable KERNEL_TABLE = make_kernel_table<CpuLauncher<SimdOps>>(compute_path_loss);

}  // namespace radioformer::cpu

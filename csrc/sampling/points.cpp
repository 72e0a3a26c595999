// Point sampling and gathering on the CPU.
#include "sampling/points.h"

namespace radioformer {
namespace {

// Uniform sampling, first pass: a free pixel of one cell, or -1.
void sample_cell(const SampleParams& params, int map, int cell) {
  const FeistelPermutation permutation = make_cell_permutation(params, map, cell);
  int row;
  int col;
  for (int64_t position = 0; position < permutation.size(); ++position)
    if (permutation.get_free_pixel(position, row, col)) return store_point(params, map, cell, row, col);
  store_point(params, map, cell, -1, -1);
}

// Second pass: each cell without a free pixel takes the region's next free pixel that no cell has sampled.
void fill_empty_cells(const SampleParams& params, int map) {
  const FeistelPermutation permutation(params, map, 0, params.region);
  int64_t position = 0;
  for (int cell = 0; cell < params.point_count; ++cell)
    while (get_point(params, map, cell)[0] < 0 && position < permutation.size()) {
      int row;
      int col;
      if (permutation.get_free_pixel(position++, row, col) && !is_sampled_by_cell(params, map, row, col))
        store_point(params, map, cell, row, col);
    }
}

void sample_region(const SampleParams& params, int map) {
  const FeistelPermutation permutation(params, map, 0, params.region);
  int slot = 0;
  for (int64_t position = 0; slot < params.point_count && position < permutation.size(); ++position) {
    int row;
    int col;
    if (permutation.get_free_pixel(position, row, col)) store_point(params, map, slot++, row, col);
  }
  for (; slot < params.point_count; ++slot) store_point(params, map, slot, -1, -1);
}

}  // namespace

bool sample_points(const SampleParams& params) {
  const bool is_parallel = int64_t(params.map_count) * params.point_count > 256 && params.map_count > 1;
  bool is_complete = true;
#pragma omp parallel for schedule(static) reduction(&& : is_complete) if (is_parallel)
  for (int map = 0; map < params.map_count; ++map) {
    if (params.cells_per_side) {
      for (int cell = 0; cell < params.point_count; ++cell) sample_cell(params, map, cell);
      fill_empty_cells(params, map);
    } else {
      sample_region(params, map);
    }
    for (int slot = 0; slot < params.point_count; ++slot)
      is_complete = is_complete && get_point(params, map, slot)[0] >= 0;
  }
  return is_complete;
}

bool gather_points(const GatherParams& params) {
  const bool is_parallel = int64_t(params.map_count) * params.point_count > 2048 && params.map_count > 1;
  bool all_on_map = true;
#pragma omp parallel for schedule(static) reduction(&& : all_on_map) if (is_parallel)
  for (int64_t map = 0; map < params.map_count; ++map) {
    const GatherParams local_params = params;  // the stores below cannot alias a local
    for (int64_t index = map * local_params.point_count; index < (map + 1) * local_params.point_count; ++index)
      all_on_map = gather_value(local_params, map, index) && all_on_map;
  }
  return all_on_map;
}

}  // namespace radioformer

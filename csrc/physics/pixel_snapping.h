// Finds the nearest pixel and the nearest free pixel: `snap_to_pixels` in kernels/ops/selection.py.
// One group runs one map. Every index that it writes is in range, even if the input has NaN.
#pragma once
#include "common/thread_group.h"

namespace radioformer {

struct PixelSnappingParams {
  Batched<const bool> roof_mask;  // (height, width)
  const double* coordinates;      // (group_count, point_count, 2)
  int64_t group_count;
  int64_t point_count;
  int64_t height;
  int64_t width;
  int64_t* pixels;  // (2, group_count, point_count): the nearest pixel, and the nearest free pixel
  bool* near_wall;  // like `pixels`

  struct SharedMemory {};
};

HOST_DEVICE int round_to_pixel(double coordinate, int size) {
  const double shifted = coordinate + 0.5;
  return shifted > 0 ? shifted < size ? int(shifted) : size - 1 : 0;
}

// Searches growing windows around (row, col). Returns that pixel if it is free, or if none is.
HOST_DEVICE int find_free_pixel(const bool* roof_mask, int height, int width, int row, int col, const double* point) {
  if (!roof_mask[row * width + col]) return row * width + col;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const int radius = attempt < 4 ? 2 << (2 * attempt) : height + width;
    int nearest = -1;
    double min_squared_distance = 0;
    for (int y = clamp_index(row - radius, height); y <= clamp_index(row + radius, height); ++y)
      for (int x = clamp_index(col - radius, width); x <= clamp_index(col + radius, width); ++x) {
        if (roof_mask[y * width + x]) continue;
        const double squared_distance = (y - point[0]) * (y - point[0]) + (x - point[1]) * (x - point[1]);
        if (nearest >= 0 && !(squared_distance < min_squared_distance)) continue;
        nearest = y * width + x;
        min_squared_distance = squared_distance;
      }
    if (nearest >= 0) return nearest;
  }
  return row * width + col;
}

HOST_DEVICE bool is_near_wall(const bool* roof_mask, int height, int width, int pixel) {
  bool result = false;
  for (int y = pixel / width - 1; y <= pixel / width + 1; ++y)
    for (int x = pixel % width - 1; x <= pixel % width + 1; ++x)
      result |= roof_mask[clamp_index(y, height) * width + clamp_index(x, width)];
  return result;
}

template <class Group>
HOST_DEVICE void run_group(const PixelSnappingParams& params, int64_t map, Group& group,
                           PixelSnappingParams::SharedMemory&) {
  const bool* roof_mask = params.roof_mask[map];
  for (int64_t i = map * params.point_count + group.get_thread_index(); i < (map + 1) * params.point_count;
       i += Group::kThreadCount) {
    const double* point = params.coordinates + 2 * i;
    const int row = round_to_pixel(point[0], params.height);
    const int col = round_to_pixel(point[1], params.width);
    const int pixels[2] = {int(row * params.width + col),
                           find_free_pixel(roof_mask, params.height, params.width, row, col, point)};
    UNROLL for (int output_index = 0; output_index < 2; ++output_index) {
      const int64_t offset = output_index * params.group_count * params.point_count + i;
      params.pixels[offset] = pixels[output_index];
      params.near_wall[offset] = is_near_wall(roof_mask, params.height, params.width, pixels[output_index]);
    }
  }
}

}  // namespace radioformer

// Point sampling and gathering: the per-element code for the loops of points.cpp and the thread blocks of
// points_block.h.
//
// A sampler visits the pixels of a box in a pseudorandom order and takes the first free ones. The order is a keyed
// Feistel permutation, so the pixel at any position is computed without state, and is the same on every device.
#pragma once
#include <cstdint>

#include "common/macros.h"

namespace radioformer {

// Rows [top, bottom) and columns [left, right).
struct Box {
  int top;
  int bottom;
  int left;
  int right;
};

struct SampleParams {
  const uint8_t* buildings;  // (map_count, height, width), or one shared map if map_stride is 0
  int64_t map_stride;
  int map_count;
  int height;
  int width;
  int point_count;     // for each map
  int cells_per_side;  // of the grid in uniform sampling; 0 samples from `region`
  Box region;
  uint32_t seed;
  const int64_t* device_seed;  // replaces `seed` unless null
  int64_t* points;             // (map_count, point_count, 2): row, col; -1 if too few pixels are free
};

struct GatherParams {
  const void* maps;    // (map_count, height, width)
  int64_t strides[3];  // of `maps`, in elements
  int element_size;    // in bytes: 1, 2, 4 or 8
  int map_count;
  int height;
  int width;
  int point_count;        // for each map
  const int64_t* points;  // (map_count, point_count, 2): row, col
  void* values;           // (map_count, point_count); 0 for a point off the map
};

HOST_DEVICE uint32_t hash_uint32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x ^ (x >> 15);
}

// A permutation of the pixels of a box, with each side padded to a power of two.
class FeistelPermutation {
 public:
  // `stream_index` is 0 for the region and 1 + the cell's index for a cell.
  HOST_DEVICE FeistelPermutation(const SampleParams& params, int map, int stream_index, Box box)
      : buildings_(params.buildings + map * params.map_stride),
        width_(params.width),
        box_(box),
        row_bits_(get_bit_count(box.bottom - box.top)),
        col_bits_(get_bit_count(box.right - box.left)),
        key_(hash_uint32(hash_uint32(hash_uint32(get_seed(params)) + map) + stream_index)) {}

  HOST_DEVICE int64_t size() const { return int64_t(1) << (row_bits_ + col_bits_); }

  // Sets `row` and `col` to the pixel at `position`. Returns whether that pixel is inside the box and free.
  HOST_DEVICE bool get_free_pixel(int64_t position, int& row, int& col) const {
    const uint32_t row_mask = (1u << row_bits_) - 1;
    const uint32_t col_mask = (1u << col_bits_) - 1;
    uint32_t row_offset = uint32_t(position >> col_bits_);
    uint32_t col_offset = uint32_t(position) & col_mask;
    for (uint32_t round = 0; round < kRoundCount; round += 2) {
      row_offset = (row_offset + hash_uint32(key_ ^ (col_offset << 3 | round))) & row_mask;
      col_offset = (col_offset + hash_uint32(key_ ^ (row_offset << 3 | (round + 1)))) & col_mask;
    }
    row = box_.top + int(row_offset);
    col = box_.left + int(col_offset);
    return row < box_.bottom && col < box_.right && !buildings_[int64_t(row) * width_ + col];
  }

 private:
  static constexpr uint32_t kRoundCount = 8;

  HOST_DEVICE static uint32_t get_seed(const SampleParams& params) {
    return params.device_seed ? uint32_t(*params.device_seed) : params.seed;
  }

  // At least 3: a Feistel network on fewer bits is measurably non-uniform.
  HOST_DEVICE static int get_bit_count(int side_length) {
    int bit_count = 3;
    while ((1 << bit_count) < side_length) ++bit_count;
    return bit_count;
  }

  const uint8_t* buildings_;
  int width_;
  Box box_;
  int row_bits_;
  int col_bits_;
  uint32_t key_;
};

HOST_DEVICE void store_point(const SampleParams& params, int map, int slot, int row, int col) {
  int64_t* point = params.points + 2 * (int64_t(map) * params.point_count + slot);
  point[0] = row;
  point[1] = col;
}

// The permutation of one cell in uniform sampling. Sides are at most 2^15, so products of coordinates fit an int.
HOST_DEVICE FeistelPermutation make_cell_permutation(const SampleParams& params, int map, int cell) {
  const int cell_row = cell / params.cells_per_side;
  const int cell_col = cell % params.cells_per_side;
  const Box box = {
      cell_row * params.height / params.cells_per_side, (cell_row + 1) * params.height / params.cells_per_side,
      cell_col * params.width / params.cells_per_side, (cell_col + 1) * params.width / params.cells_per_side};
  return FeistelPermutation(params, map, 1 + cell, box);
}

HOST_DEVICE const int64_t* get_point(const SampleParams& params, int map, int slot) {
  return params.points + 2 * (int64_t(map) * params.point_count + slot);
}

// Whether the cell that contains a free pixel has sampled that pixel.
HOST_DEVICE bool is_sampled_by_cell(const SampleParams& params, int map, int row, int col) {
  const int cell_row = ((row + 1) * params.cells_per_side - 1) / params.height;
  const int cell_col = ((col + 1) * params.cells_per_side - 1) / params.width;
  const int64_t* point = get_point(params, map, cell_row * params.cells_per_side + cell_col);
  return point[0] == row && point[1] == col;
}

template <class T>
HOST_DEVICE void copy_value(const GatherParams& params, int64_t index, int64_t source_offset, bool is_on_map) {
  static_cast<T*>(params.values)[index] = is_on_map ? static_cast<const T*>(params.maps)[source_offset] : T(0);
}

// Writes element `index` of the flattened `params.values`. Returns whether its point is on the map.
HOST_DEVICE bool gather_value(const GatherParams& params, int64_t map, int64_t index) {
  const int64_t row = params.points[2 * index];
  const int64_t col = params.points[2 * index + 1];
  const bool is_on_map = row >= 0 && row < params.height && col >= 0 && col < params.width;
  const int64_t offset = is_on_map ? map * params.strides[0] + row * params.strides[1] + col * params.strides[2] : 0;
  if (params.element_size == 4) copy_value<uint32_t>(params, index, offset, is_on_map);
  else if (params.element_size == 1) copy_value<uint8_t>(params, index, offset, is_on_map);
  else if (params.element_size == 2) copy_value<uint16_t>(params, index, offset, is_on_map);
  else copy_value<uint64_t>(params, index, offset, is_on_map);
  return is_on_map;
}

// These return whether every point was sampled, or was on the map.
bool sample_points(const SampleParams& params);
bool gather_points(const GatherParams& params);

// These only enqueue work on `stream`, which belongs to the current device.
void sample_points_cuda(const SampleParams& params, uintptr_t stream);
void gather_points_cuda(const GatherParams& params, uintptr_t stream);

}  // namespace radioformer

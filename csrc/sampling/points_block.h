// The samplers on a thread block. It tests many positions of a permutation at once and keeps the free pixels in the
// order of their positions, which gives the points of the sequential loops in points.cpp.
//
// `Block` is a type with the interface of CudaBlock in common/cuda_launch.cuh. A permutation has at most 2^30
// positions.
#pragma once
#include <bitset>

#include "sampling/points.h"

namespace radioformer {

constexpr int kWarpSize = 32;

HOST_DEVICE int count_set_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return int(std::bitset<32>(bits).count());
#endif
}

// A block's shared memory.
template <int kThreadCount>
struct SamplerStorage {
  int warp_counts[kThreadCount / kWarpSize];
  int cells[kThreadCount];                 // the cells being searched or filled
  int first_free_positions[kThreadCount];  // for each of `cells`
  int next_position;
};

// The points of one map. All threads of the block call each method together.
template <class Block>
struct BlockSampler {
  static constexpr int kThreadCount = Block::kThreadCount;
  static constexpr int kPositionsPerRound = 8;  // for each thread, in the search of cells
  static constexpr int kNoPosition = INT32_MAX;

  Block& block;
  SamplerStorage<kThreadCount>& storage;
  const SampleParams& params;
  int map;

  HOST_DEVICE void sample_region() const {
    const int count =
        draw_pixels(0, params.point_count, [](int, int) { return true; }, [](int index) { return index; });
    for (int slot = count + block.get_thread_index(); slot < params.point_count; slot += kThreadCount)
      store_point(params, map, slot, -1, -1);
  }

  HOST_DEVICE void sample_cells() const {
    for (int first_cell = 0; first_cell < params.point_count; first_cell += kThreadCount) search_cells(first_cell);
    fill_empty_cells();
  }

  struct PrefixSum {
    int rank;   // the number of lower threads whose flag is set
    int total;  // the number of all such threads
  };

  // Also a barrier.
  HOST_DEVICE PrefixSum compute_prefix_sum(bool flag) const {
    const int warp = block.get_thread_index() / kWarpSize;
    const int lane = block.get_thread_index() % kWarpSize;
    const uint32_t flags = block.ballot(flag);
    if (lane == 0) storage.warp_counts[warp] = count_set_bits(flags);
    block.barrier();
    PrefixSum sum = {count_set_bits(flags & ((1u << lane) - 1)), 0};
    UNROLL for (int other = 0; other < kThreadCount / kWarpSize; ++other) {
      sum.rank += other < warp ? storage.warp_counts[other] : 0;
      sum.total += storage.warp_counts[other];
    }
    block.barrier();  // the next call overwrites warp_counts
    return sum;
  }

  // Draws the first `count` free pixels with `accept(row, col)` from position `start` of the region's permutation, and
  // writes pixel i to `get_slot(i)`. Returns how many exist; if all do, one thread sets storage.next_position.
  template <class Accept, class GetSlot>
  HOST_DEVICE int draw_pixels(int start, int count, Accept accept, GetSlot get_slot) const {
    const FeistelPermutation permutation(params, map, 0, params.region);
    int drawn_count = 0;
    for (; drawn_count < count && start < permutation.size(); start += kThreadCount) {
      const int position = start + block.get_thread_index();
      int row = 0;
      int col = 0;
      const bool is_accepted =
          position < permutation.size() && permutation.get_free_pixel(position, row, col) && accept(row, col);
      const PrefixSum sum = compute_prefix_sum(is_accepted);
      const int index = drawn_count + sum.rank;
      if (is_accepted && index < count) store_point(params, map, get_slot(index), row, col);
      if (is_accepted && index == count - 1) storage.next_position = position + 1;
      drawn_count += sum.total;
    }
    return drawn_count < count ? drawn_count : count;
  }

  // Writes the first free pixel, or -1, of kThreadCount cells from `first_cell`. Each round divides the block among the
  // cells that are still pending, so a cell without free pixels ends up with many threads.
  HOST_DEVICE void search_cells(int first_cell) const {
    const int thread_index = block.get_thread_index();
    const int cell = first_cell + thread_index;
    bool is_pending = cell < params.point_count;
    const FeistelPermutation permutation = make_cell_permutation(params, map, is_pending ? cell : 0);
    for (int start = 0;;) {
      const PrefixSum pending = compute_prefix_sum(is_pending);
      if (pending.total == 0) return;
      if (is_pending) {
        storage.cells[pending.rank] = cell;
        storage.first_free_positions[pending.rank] = kNoPosition;
      }
      block.barrier();
      const int threads_per_cell = kThreadCount / pending.total;
      const int rank = thread_index / threads_per_cell;
      if (rank < pending.total) {
        const int position =
            find_free_position(storage.cells[rank], start + thread_index % threads_per_cell * kPositionsPerRound);
        if (position != kNoPosition) block.atomic_min(&storage.first_free_positions[rank], position);
      }
      block.barrier();
      start += threads_per_cell * kPositionsPerRound;
      if (!is_pending) continue;
      const int position = storage.first_free_positions[pending.rank];
      int row = -1;
      int col = -1;
      if (position != kNoPosition) permutation.get_free_pixel(position, row, col);
      is_pending = position == kNoPosition && start < permutation.size();
      if (!is_pending) store_point(params, map, cell, row, col);
    }
  }

  // The first free one of kPositionsPerRound positions from `start` in a cell's permutation, or kNoPosition.
  HOST_DEVICE int find_free_position(int cell, int start) const {
    const FeistelPermutation permutation = make_cell_permutation(params, map, cell);
    if (start >= permutation.size()) return kNoPosition;
    static_assert(64 % kPositionsPerRound == 0, "a permutation's size is a multiple of 64, so no round passes its end");
    int first = kNoPosition;
    UNROLL for (int offset = kPositionsPerRound - 1; offset >= 0; --offset) {
      int row;
      int col;
      if (permutation.get_free_pixel(start + offset, row, col)) first = start + offset;
    }
    return first;
  }

  // Gives each cell without a free pixel, in order, the region's next free pixel that no cell has sampled.
  HOST_DEVICE void fill_empty_cells() const {
    int start = 0;
    for (int first_cell = 0; first_cell < params.point_count; first_cell += kThreadCount) {
      const int cell = first_cell + block.get_thread_index();
      const bool is_empty = cell < params.point_count && get_point(params, map, cell)[0] < 0;
      const PrefixSum empty = compute_prefix_sum(is_empty);
      if (empty.total == 0) continue;
      // The prefix sum in draw_pixels is the barrier between this write and its reads.
      if (is_empty) storage.cells[empty.rank] = cell;
      const auto is_unused = [&](int row, int col) { return !is_sampled_by_cell(params, map, row, col); };
      if (draw_pixels(start, empty.total, is_unused, [&](int index) { return storage.cells[index]; }) < empty.total)
        return;
      block.barrier();
      start = storage.next_position;
    }
  }
};

}  // namespace radioformer

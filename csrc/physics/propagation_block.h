// The sweeps of propagation.h on a thread block, with one thread for each pixel of a line and one barrier a line.
//
// A thread keeps its pixel's beam in registers and evaluates it, and the segment that starts at the pixel, at the three
// successors in the next line. So a segment is constructed once, and the six evaluations are independent instruction
// streams. After the barrier, each successor compares six costs and loads only the cheapest candidate.
//
// `Block` is a type with the interface of CudaBlock in common/cuda_launch.cuh.
#pragma once
#include <vector>

#include "physics/propagation.h"

namespace radioformer {

// A pixel's state in global memory, which is one 16-byte access.
struct alignas(16) PixelRecord {
  float cost;
  float length;
  int32_t packed_state;
  uint32_t neighbor_masks;  // byte d is the NeighborMask for direction d
};

// Which of the 2 × 3 pixels in a pixel's line and the next line are buildings, and which diagonal steps are blocked.
struct NeighborMask {
  uint32_t bits;

  HOST_DEVICE static int get_bit_index(int line_offset, int side) { return 3 * line_offset + side + 1; }
  HOST_DEVICE static int get_blocked_bit_index(int side) { return side < 0 ? 6 : 7; }
  HOST_DEVICE bool can_step(int side) const { return side == 0 || !(bits & 1u << get_blocked_bit_index(side)); }
  // A packed state of which only kBuilding is valid.
  HOST_DEVICE int32_t get_packed_state(int line_offset, int side) const {
    return bits & 1u << get_bit_index(line_offset, side) ? kBuilding : 0;
  }
};

// Records are stored in tiles of 2 rows × 4 columns, a 128-byte cache line, so that both rows and columns coalesce.
// A record's index is the sum of its offsets along the two axes.
struct TiledAxis {
  int size;
  int tile_shift;
  int tile_stride;
  int element_stride;

  HOST_DEVICE static TiledAxis from_rows(int height, int width) { return {height, 1, (width + 3) / 4 * 8, 4}; }
  HOST_DEVICE static TiledAxis from_cols(int width) { return {width, 2, 8, 1}; }
  HOST_DEVICE int get_offset(int index) const {
    return (index >> tile_shift) * tile_stride + (index & ((1 << tile_shift) - 1)) * element_stride;
  }
};

struct TiledState {
  PixelRecord* records;
  TiledAxis rows;
  TiledAxis cols;

  // `memory` is one simulation's `get_workspace_word_count`.
  HOST_DEVICE TiledState(const PathLossKernelParams& params, void* memory)
      : records(static_cast<PixelRecord*>(memory)),
        rows(TiledAxis::from_rows(params.height, params.width)),
        cols(TiledAxis::from_cols(params.width)) {}

  HOST_DEVICE static int get_record_count(int height, int width) {
    return (height + 1) / 2 * TiledAxis::from_rows(height, width).tile_stride;
  }
  HOST_DEVICE bool contains(int row, int col) const {
    return row >= 0 && row < rows.size && col >= 0 && col < cols.size;
  }
  HOST_DEVICE PixelRecord& get_record(int row, int col) const {
    return records[rows.get_offset(row) + cols.get_offset(col)];
  }
};

template <int kSize>
struct alignas(4 * kSize) FloatPack {
  float values[kSize];
};

enum CandidateType { kPropagated, kSpawned, kCandidateTypeCount };

// The block's working memory, shared memory where it fits: a ring of prefetched lines of records, and the candidates of
// two lines, selected by `parity`. Each array has `stride` elements, for the positions from -1.
struct LineBuffers {
  static constexpr int kRingSize = 4;
  // The byte offsets of the arrays, divided by `stride`.
  static constexpr int kBeamsOffset = kRingSize * 16;
  static constexpr int kCostsOffset = kBeamsOffset + 2 * kCandidateTypeCount * 2 * 16;
  static constexpr int kSlopesOffset = kCostsOffset + 2 * 3 * 8;
  static constexpr int kBoundsOffset = kSlopesOffset + 2 * 8;
  static constexpr int kBytesPerPosition = kBoundsOffset + 2 * 4;

  char* memory;
  int stride;

  HOST_DEVICE static int get_min_stride(int height, int width) { return (height > width ? height : width) + 2; }
  HOST_DEVICE static int get_byte_count(int stride) { return kBytesPerPosition * stride; }

  HOST_DEVICE PixelRecord* get_records(int iteration) const {
    return get_array<PixelRecord>(0, iteration & (kRingSize - 1));
  }
  // Parts 4 * half to 4 * half + 3 of a candidate.
  HOST_DEVICE FloatPack<4>* get_beams(int parity, int type, int half) const {
    return get_array<FloatPack<4>>(kBeamsOffset, (parity * kCandidateTypeCount + type) * 2 + half);
  }
  // By CandidateType, the costs at the successor at position - side.
  HOST_DEVICE FloatPack<2>* get_costs(int parity, int side) const {
    return get_array<FloatPack<2>>(kCostsOffset, parity * 3 + side + 1);
  }
  // kMinSlope and kMaxSlope of the propagated beam.
  HOST_DEVICE FloatPack<2>* get_slopes(int parity) const { return get_array<FloatPack<2>>(kSlopesOffset, parity); }
  // The spawned segment competes only where this bound exceeds the cost of no propagated beam.
  HOST_DEVICE float* get_bounds(int parity) const { return get_array<float>(kBoundsOffset, parity); }

  // Removes the candidates at `position`. The records of a border position are never prefetched, so it writes them too.
  HOST_DEVICE void reset(int position, bool is_border) const {
    UNROLL for (int parity = 0; parity < 2; ++parity) {
      UNROLL for (int side = -1; side <= 1; ++side)
          get_costs(parity, side)[position] = {{kInfiniteCost, kInfiniteCost}};
      UNROLL for (int i = 0; i < 2 * kCandidateTypeCount; ++i) get_beams(parity, i / 2, i % 2)[position] = {};
      get_slopes(parity)[position] = {};
      get_bounds(parity)[position] = 0;
    }
    if (is_border)
      for (int slot = 0; slot < kRingSize; ++slot) get_records(slot)[position] = {kBorderCost, 0, 0, 0};
  }

  template <class T>
  HOST_DEVICE T* get_array(int offset, int index) const {
    return reinterpret_cast<T*>(memory + offset * stride) + (index * stride + 1);
  }
};

// The 4-byte words of one simulation's global memory: its records, then LineBuffers in case they exceed shared memory.
// It is a multiple of 128 bytes, so that tiles stay aligned.
HOST_DEVICE int64_t get_workspace_word_count(int64_t height, int64_t width) {
  const int buffer_bytes = LineBuffers::get_byte_count(LineBuffers::get_min_stride(height, width));
  return int64_t(4) * TiledState::get_record_count(height, width) + (buffer_bytes + 127) / 128 * 32;
}

HOST_DEVICE void* get_global_line_buffers(const TiledState& state) {
  return state.records + TiledState::get_record_count(state.rows.size, state.cols.size);
}

HOST_DEVICE void initialize_pixel(const PathLossKernelParams& params, int index, const TiledState& state, int row,
                                  int col) {
  const int32_t* source = params.sources + int64_t(3) * index;
  const uint8_t* image = params.get_image(index);
  const auto is_source = [&](int r, int c) { return r == source[0] && c == source[1]; };
  int32_t packed_states[3][3];
  UNROLL for (int i = 0; i < 9; ++i) {
    const int r = row + i / 3 - 1;
    const int c = col + i % 3 - 1;
    const int32_t initial = state.contains(r, c) ? get_initial_packed_state<ScalarOps>(image[r * state.cols.size + c],
                                                                                       params.path_loss_params[index])
                                                 : 0;
    packed_states[i / 3][i % 3] = is_source(r, c) ? get_source_packed_state(source) : initial;
  }
  uint32_t masks = 0;
  UNROLL for (int direction = 0; direction < 4; ++direction) {
    const Sweep sweep = {0, direction};
    const auto get_neighbor = [&](int line_offset, int side) {
      const int line = 1 + line_offset * sweep.get_step();
      return sweep.is_horizontal() ? packed_states[1 + side][line] : packed_states[line][1 + side];
    };
    UNROLL for (int side = -1; side <= 1; ++side) {
      UNROLL for (int line_offset = 0; line_offset < 2; ++line_offset) if (get_neighbor(line_offset, side) & kBuilding)
          masks |= 1u << (8 * direction + NeighborMask::get_bit_index(line_offset, side));
      if (side != 0 && !is_passable(get_neighbor(1, side), get_neighbor(0, side), get_neighbor(1, 0)))
        masks |= 1u << (8 * direction + NeighborMask::get_blocked_bit_index(side));
    }
  }
  state.get_record(row, col) = {is_source(row, col) ? 0 : kInfiniteCost, 0, packed_states[1][1], masks};
}

HOST_DEVICE void write_pixel_loss(const PathLossKernelParams& params, int index, const TiledState& state, int row,
                                  int col) {
  const auto load_state = [&](int row_offset, int col_offset) -> PixelState<ScalarOps> {
    if (!state.contains(row + row_offset, col + col_offset)) return {kBorderCost, 0, 0};
    const PixelRecord record = state.get_record(row + row_offset, col + col_offset);
    return {record.cost, record.length, record.packed_state};
  };
  params.loss[(index * params.height + row) * params.width + col] =
      compute_loss<ScalarOps>(load_state, params.path_loss_params[index], params.extend_into_walls);
}

// One pixel in one sweep. It reads the candidates of the other parity, and writes those of its own.
//
// After one test for an idle pixel, the update has no branch. Some lane of a warp needs nearly every part of it, and
// in one basic block the compiler interleaves the dependency chains of all six evaluations.
template <class Ops>
struct PixelUpdate {
  using Costs = FloatPack<2>[3];  // by side + 1 and CandidateType

  const LineBuffers& buffers;
  const PathLossParams& path_loss;
  Sweep sweep;
  int iteration;  // the number of lines before this one
  float line;
  int position;

  // `global_record` is written if the pixel improves. kSpawns must be true if the pixel can spawn a segment, and false
  // in the last line.
  template <bool kSpawns>
  HOST_DEVICE void run(PixelRecord* global_record) const {
    PixelRecord record = buffers.get_records(iteration)[position];
    Costs costs;
    float successor_limits[3];
    UNROLL for (int side = -1; side <= 1; ++side) {
      costs[side + 1] = buffers.get_costs(get_parity() ^ 1, side)[position + side];
      const float successor_cost = kSpawns ? buffers.get_records(iteration + 1)[position - side].cost : 0;
      successor_limits[side + 1] = Ops::min(successor_cost * path_loss.beam_margin, kInfiniteCost);
    }
    const bool has_candidate =
        Ops::min(get_min_cost(costs, kPropagated), get_min_cost(costs, kSpawned)) < kInfiniteCost;
    const float max_limit = Ops::max(Ops::max(successor_limits[0], successor_limits[1]), successor_limits[2]);
    const bool has_segment = kSpawns && get_segment_bound(record) <= max_limit;

    Costs next_costs = {
        {{kInfiniteCost, kInfiniteCost}}, {{kInfiniteCost, kInfiniteCost}}, {{kInfiniteCost, kInfiniteCost}}};
    if (has_candidate | has_segment) {
      const NeighborMask mask = {record.neighbor_masks >> 8 * sweep.direction};
      Beam<Ops> beam;
      select_candidate(beam, costs, record.cost * path_loss.beam_margin);
      const float height = get_height<Ops>(record.packed_state, path_loss);
      const Displacement<Ops> offset = compute_displacement<Ops>(beam, sweep, line, float(position), height);
      const bool continues = is_within_margin(beam[kCost], record.cost, path_loss);
      const bool improves = beam[kCost] < record.cost;
      const float length = beam[kOriginLength] + offset.compute_norm();
      const int32_t packed_state = update_packed_state<Ops>(record.packed_state, beam, sweep);
      record.cost = improves ? beam[kCost] : record.cost;
      record.length = improves ? length : record.length;
      record.packed_state = improves ? packed_state : record.packed_state;
      clip_slopes<Ops>(beam, offset, mask.get_packed_state(0, -1), mask.get_packed_state(0, 1), path_loss);
      propagate_beam(beam, continues, mask, next_costs);
      if (kSpawns) evaluate_segment(record, mask, successor_limits, next_costs);
      if (improves) *global_record = record;
    }
    UNROLL for (int side = -1; side <= 1; ++side) buffers.get_costs(get_parity(), side)[position] =
        next_costs[side + 1];
  }

  // Loads the cheapest candidate into `beam`, except its kLength. Of equal costs the first wins, in the order of the
  // propagated beams and then the segments, each by side. Without a candidate, kCost is kInfiniteCost and the rest is
  // stale.
  HOST_DEVICE void select_candidate(Beam<Ops>& beam, Costs& costs, float cost_limit) const {
    const int parity = get_parity() ^ 1;
    const float beam_cost = get_min_cost(costs, kPropagated);
    const float max_bound = Ops::min(beam_cost, cost_limit);
    float min_slope = -1;
    float max_slope = 1;
    UNROLL for (int side = -1; side <= 1; ++side) {
      // A beam that arrives through two predecessors has passed the walls of both.
      const FloatPack<2> slopes = buffers.get_slopes(parity)[position + side];
      const bool is_tied = costs[side + 1].values[kPropagated] == beam_cost;
      min_slope = is_tied ? Ops::max(min_slope, slopes.values[0]) : min_slope;
      max_slope = is_tied ? Ops::min(max_slope, slopes.values[1]) : max_slope;
      float& segment_cost = costs[side + 1].values[kSpawned];
      segment_cost = buffers.get_bounds(parity)[position + side] <= max_bound ? segment_cost : kInfiniteCost;
    }
    const float segment_cost = get_min_cost(costs, kSpawned);
    const bool is_spawned = segment_cost < beam_cost;
    const int side = is_spawned ? find_side(costs, kSpawned, segment_cost) : find_side(costs, kPropagated, beam_cost);
    UNROLL for (int half = 0; half < 2; ++half) {
      const FloatPack<4> parts = buffers.get_beams(parity, is_spawned ? kSpawned : kPropagated, half)[position + side];
      UNROLL for (int i = 0; i < 4; ++i) beam[4 * half + i] = parts.values[i];
    }
    beam[kMinSlope] = is_spawned ? -1 : min_slope;
    beam[kMaxSlope] = is_spawned ? 1 : max_slope;
    beam[kCost] = Ops::min(beam_cost, segment_cost);
  }

  HOST_DEVICE void propagate_beam(const Beam<Ops>& beam, bool continues, NeighborMask mask, Costs& next_costs) const {
    store_candidate(beam, kPropagated);
    buffers.get_slopes(get_parity())[position] = {{beam[kMinSlope], beam[kMaxSlope]}};
    UNROLL for (int side = -1; side <= 1; ++side) {
      const float height = get_height<Ops>(mask.get_packed_state(1, -side), path_loss);
      const Displacement<Ops> offset =
          compute_displacement<Ops>(beam, sweep, line + float(sweep.get_step()), float(position) - float(side), height);
      const bool visible = is_visible<Ops>(beam, offset, height, mask.get_packed_state(0, 0), side);
      const float cost = compute_path_cost<Ops>(beam, offset, offset.compute_norm(), height, path_loss);
      next_costs[side + 1].values[kPropagated] = continues & mask.can_step(-side) & visible ? cost : kInfiniteCost;
    }
  }

  HOST_DEVICE void evaluate_segment(const PixelRecord& record, NeighborMask mask, const float (&successor_limits)[3],
                                    Costs& next_costs) const {
    const float bound = get_segment_bound(record);
    Beam<Ops> beam;
    spawn_segment<Ops>(beam, {record.cost, record.length, record.packed_state}, sweep, line, float(position),
                       path_loss);
    store_candidate(beam, kSpawned);
    buffers.get_bounds(get_parity())[position] = bound;
    UNROLL for (int side = -1; side <= 1; ++side) {
      const float height = get_height<Ops>(mask.get_packed_state(1, -side), path_loss);
      const Displacement<Ops> offset = {1, float(-side), height - beam[kOriginHeight]};
      // The norm of `offset` is one of these two loop invariants.
      const float level_distance = side ? 0x1.6a09e6p0f : 1;  // √2
      const float slanted_distance = Displacement<Ops>{1, float(side * side), path_loss.roof_height}.compute_norm();
      const float cost =
          compute_path_cost<Ops>(beam, offset, offset.up == 0 ? level_distance : slanted_distance, height, path_loss);
      const bool allowed = (bound <= successor_limits[side + 1]) & mask.can_step(-side);
      next_costs[side + 1].values[kSpawned] = allowed ? cost : kInfiniteCost;
    }
  }

  // Above kInfiniteCost if the pixel spawns no segment in this sweep, since every turn has a penalty above 1.
  HOST_DEVICE float get_segment_bound(const PixelRecord& record) const {
    return get_candidate_cost<Ops>(record.cost, record.packed_state, sweep) * path_loss.turn_penalty[0];
  }

  HOST_DEVICE void store_candidate(const Beam<Ops>& beam, int type) const {
    static_assert(kMinSlope == 8, "the parts before the slopes fill two FloatPack<4>");
    UNROLL for (int half = 0; half < 2; ++half) {
      const float* parts = beam + 4 * half;
      buffers.get_beams(get_parity(), type, half)[position] = {{parts[0], parts[1], parts[2], parts[3]}};
    }
  }

  HOST_DEVICE static float get_min_cost(const Costs& costs, int type) {
    return Ops::min(Ops::min(costs[0].values[type], costs[1].values[type]), costs[2].values[type]);
  }
  HOST_DEVICE static int find_side(const Costs& costs, int type, float cost) {
    return costs[0].values[type] == cost ? -1 : costs[1].values[type] == cost ? 0 : 1;
  }
  HOST_DEVICE int get_parity() const { return iteration & 1; }
};

// Whether each thread has at most one pixel of a line. The stride of LineBuffers can then be a compile-time constant.
template <class Block>
HOST_DEVICE bool fits_single_pass(const PathLossKernelParams& params) {
  return params.height <= Block::kThreadCount && params.width <= Block::kThreadCount;
}

template <class Block>
HOST_DEVICE int get_buffer_stride(const PathLossKernelParams& params, bool is_single_pass) {
  return is_single_pass ? Block::kThreadCount + 2 : LineBuffers::get_min_stride(params.height, params.width);
}

template <class Block>
HOST_DEVICE int get_shared_byte_count(const PathLossKernelParams& params) {
  return LineBuffers::get_byte_count(get_buffer_stride<Block>(params, fits_single_pass<Block>(params)));
}

// One sweep, on an initialized `state`. `sweep.is_horizontal()` must be kHorizontal.
template <class Ops, bool kSinglePass, bool kHorizontal, class Block>
HOST_DEVICE void run_sweep(Block& block, const TiledState& state, const LineBuffers& buffers,
                           const PathLossParams& path_loss, Sweep sweep, const int32_t* source) {
  constexpr int kPrefetchDistance = LineBuffers::kRingSize - 1;
  const int thread_index = block.get_thread_index();
  const TiledAxis lines = kHorizontal ? state.cols : state.rows;
  const TiledAxis positions = kHorizontal ? state.rows : state.cols;
  const int step = sweep.get_step();
  // Only the source spawns line-of-sight beams, so the lines before it cannot change.
  const bool starts_at_source = sweep.index < kLineOfSightSweeps && state.contains(source[0], source[1]);
  const int first_line = starts_at_source ? source[kHorizontal] : step > 0 ? 0 : lines.size - 1;
  const int line_count = step > 0 ? lines.size - first_line : first_line + 1;

  const auto for_each_position = [&](auto function) {
    for (int position = thread_index; position < positions.size; position += Block::kThreadCount) {
      function(position);
      if (kSinglePass) break;
    }
  };
  const auto get_global_record = [&](int iteration, int position) {
    return state.records + (lines.get_offset(first_line + iteration * step) + positions.get_offset(position));
  };
  const auto prefetch_line = [&](int iteration) {
    if (iteration < line_count) {
      for_each_position([&](int position) {
        block.copy_async(buffers.get_records(iteration) + position, get_global_record(iteration, position));
      });
    }
    block.commit_copies();
  };

  for (int iteration = 0; iteration < kPrefetchDistance; ++iteration) prefetch_line(iteration);
  for (int position = thread_index - 1; position <= positions.size; position += Block::kThreadCount)
    buffers.reset(position, position < 0 || position == positions.size);
  for (int iteration = 0; iteration < line_count; ++iteration) {
    // An iteration reads the records of its own line and the next.
    block.template wait_for_copies<kPrefetchDistance - 2>();
    block.barrier();
    prefetch_line(iteration + kPrefetchDistance);
    const bool spawns = iteration + 1 < line_count && (iteration == 0 || !starts_at_source);
    for_each_position([&](int position) {
      const PixelUpdate<Ops> update = {buffers, path_loss, sweep, iteration, float(first_line + iteration * step),
                                       position};
      if (spawns) update.template run<true>(get_global_record(iteration, position));
      else update.template run<false>(get_global_record(iteration, position));
    });
  }
  block.barrier();  // the next sweep resets `buffers` and reads records that other threads wrote
}

// All sweeps of simulation `index`. `buffer_memory` has LineBuffers::get_byte_count bytes for `get_buffer_stride`.
// kSinglePass requires `fits_single_pass`.
template <class Ops, bool kSinglePass, class Block>
HOST_DEVICE void run_sweeps(Block& block, const PathLossKernelParams& params, int index, const TiledState& state,
                            void* buffer_memory) {
  const LineBuffers buffers = {static_cast<char*>(buffer_memory), get_buffer_stride<Block>(params, kSinglePass)};
  const PathLossParams path_loss = params.path_loss_params[index];
  const int32_t* source = params.sources + int64_t(3) * index;
  for (int sweep_index = 0; sweep_index < params.sweep_count; ++sweep_index) {
    const Sweep sweep = {sweep_index, (sweep_index + int(path_loss.first_direction)) & 3};
    if (sweep.is_horizontal()) run_sweep<Ops, kSinglePass, true>(block, state, buffers, path_loss, sweep, source);
    else run_sweep<Ops, kSinglePass, false>(block, state, buffers, path_loss, sweep, source);
  }
}

// A block of one host thread.
struct SerialBlock {
  static constexpr int kThreadCount = 1;

  HOST_DEVICE int get_thread_index() const { return 0; }
  HOST_DEVICE void barrier() const {}
  HOST_DEVICE void copy_async(PixelRecord* destination, const PixelRecord* source) const { *destination = *source; }
  HOST_DEVICE void commit_copies() const {}
  template <int kMaxPendingGroups>
  HOST_DEVICE void wait_for_copies() const {}
};

#ifndef __CUDACC__
// Simulation `index` on the calling thread.
inline void simulate_serially(const PathLossKernelParams& params, int index) {
  std::vector<PixelRecord> memory(get_workspace_word_count(params.height, params.width) / 4);
  const TiledState state(params, memory.data());
  for (int row = 0; row < params.height; ++row)
    for (int col = 0; col < params.width; ++col) initialize_pixel(params, index, state, row, col);
  SerialBlock block;
  run_sweeps<ScalarOps, false>(block, params, index, state, get_global_line_buffers(state));
  for (int row = 0; row < params.height; ++row)
    for (int col = 0; col < params.width; ++col) write_pixel_loss(params, index, state, row, col);
}
#endif

}  // namespace radioformer

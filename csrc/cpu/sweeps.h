// The sweeps of propagation.h on vectors. The state is transposed between sweeps, so that every line is contiguous.
#pragma once
#include <new>

#include "cpu/kernel_params.h"
#include "cpu/simd_ops.h"
#include "physics/propagation.h"

namespace radioformer::cpu {
namespace {

// One plane for each member of PixelState.
struct PathState {
  float* cost;
  float* length;
  int32_t* packed_state;

  INLINE PixelState<SimdOps> load_pixels(int64_t offset) const {
    return {SimdOps::load(cost + offset), SimdOps::load(length + offset), SimdOps::load(packed_state + offset)};
  }
};

// kLaneCount pixels of one line, from `position` on. A sweep calls `is_reachable`; if that is true `propagate_beams`;
// if that is true `spawn_segments`; and then `commit_best_path`. Each leaves its result in `beams`, so that it can run
// on a whole line before the next one starts.
struct PixelVector {
  using Ops = SimdOps;

  const PathState& state;
  const PathLossParams& path_loss;
  Sweep sweep;
  int stride;  // between the lines of `state`, and between the parts of the beams, which have an inactive beam at each
               // end
  int line;
  int position;
  const float* previous_beams;
  float* beams;

  // Whether any beam or new segment can reach these pixels.
  INLINE bool is_reachable() const {
    const VecF32 penalty =
        Ops::min(Ops::min(load_previous(kPenalty, -1), load_previous(kPenalty, 0)), load_previous(kPenalty, 1));
    store_part(kPenalty, splat(kInfiniteCost));
    return Ops::any((penalty < kInfiniteCost) | (get_min_segment_bound() <= get_cost_limit()));
  }

  // Selects the best beam of the previous line, and returns whether a new segment could cost less.
  INLINE bool propagate_beams() const {
    Beam<Ops> best = {};
    best[kCost] = splat(kInfiniteCost);
    UNROLL for (int side = -1; side <= 1; ++side) {
      Beam<Ops> beam;
      UNROLL for (int part = 0; part < kCost; ++part) beam[part] = load_previous(part, side);
      const VecI32 visible =
          is_visible<Ops>(beam, get_displacement(beam), get_pixel_height(), load_packed_state(-1, side), side);
      relax_candidate(best, beam, (beam[kPenalty] < kInfiniteCost) & visible & can_step_from(side));
    }
    store_beam(best);
    return Ops::any(get_min_segment_bound() <= Ops::min(best[kCost], get_cost_limit()));
  }

  INLINE void spawn_segments() const {
    Beam<Ops> best;
    load_beam(best);
    const VecF32 max_bound = Ops::min(best[kCost], get_cost_limit());
    UNROLL for (int side = -1; side <= 1; ++side) {
      Beam<Ops> beam;
      spawn_segment<Ops>(beam, state.load_pixels(get_offset(-1, side)), sweep, float(line - sweep.get_step()),
                         get_positions() + float(side), path_loss);
      relax_candidate(best, beam,
                      (load_candidate_cost(side) * path_loss.turn_penalty[0] <= max_bound) & can_step_from(side));
    }
    store_beam(best);
  }

  // Clips the beam at adjacent walls, and stores its path where that is the cheapest. Returns whether any was.
  INLINE bool commit_best_path() const {
    Beam<Ops> best;
    load_beam(best);
    const int64_t offset = get_offset(0, 0);
    const PixelState<Ops> known = state.load_pixels(offset);
    clip_slopes<Ops>(best, get_displacement(best), load_packed_state(0, -1), load_packed_state(0, 1), path_loss);
    store_part(kMinSlope, best[kMinSlope]);
    store_part(kMaxSlope, best[kMaxSlope]);
    store_part(kPenalty, is_within_margin(best[kCost], known.cost, path_loss) ? best[kPenalty] : splat(kInfiniteCost));

    const VecI32 improved = best[kCost] < known.cost;
    Ops::store(state.cost + offset, improved ? best[kCost] : known.cost);
    Ops::store(state.length + offset, improved ? best[kLength] : known.length);
    Ops::store(state.packed_state + offset,
               improved ? update_packed_state<Ops>(known.packed_state, best, sweep) : known.packed_state);
    return Ops::any(improved);
  }

  INLINE void relax_candidate(Beam<Ops>& best, Beam<Ops>& beam, VecI32 allowed) const {
    const Displacement<Ops> offset = get_displacement(beam);
    const VecF32 distance = offset.compute_norm();
    const VecF32 cost = compute_path_cost<Ops>(beam, offset, distance, get_pixel_height(), path_loss);
    beam[kLength] = beam[kOriginLength] + distance;
    beam[kCost] = allowed ? cost : splat(2 * kInfiniteCost);
    const VecI32 is_tied = beam[kCost] == best[kCost];
    const VecI32 is_better = beam[kCost] < best[kCost];
    // A beam that arrives through two predecessors has passed the walls of both.
    best[kMinSlope] = is_tied ? Ops::max(best[kMinSlope], beam[kMinSlope]) : best[kMinSlope];
    best[kMaxSlope] = is_tied ? Ops::min(best[kMaxSlope], beam[kMaxSlope]) : best[kMaxSlope];
    UNROLL for (int part = 0; part < kBeamPartCount; ++part) best[part] = is_better ? beam[part] : best[part];
  }

  INLINE int64_t get_offset(int line_offset, int side) const {
    return int64_t(line + line_offset * sweep.get_step()) * stride + position + side;
  }
  INLINE VecI32 load_packed_state(int line_offset, int side) const {
    return Ops::load(state.packed_state + get_offset(line_offset, side));
  }
  INLINE VecF32 load_previous(int part, int side) const {
    return Ops::load(previous_beams + part * stride + position + side);
  }
  INLINE void store_part(int part, VecF32 value) const { Ops::store(beams + part * stride + position, value); }
  INLINE void load_beam(Beam<Ops>& beam) const {
    UNROLL for (int part = 0; part < kBeamPartCount; ++part) beam[part] = Ops::load(beams + part * stride + position);
  }
  INLINE void store_beam(const Beam<Ops>& beam) const {
    UNROLL for (int part = 0; part < kBeamPartCount; ++part) store_part(part, beam[part]);
  }
  INLINE VecF32 get_positions() const { return Ops::to_float(Ops::iota(position)); }
  INLINE VecF32 get_pixel_height() const { return get_height<Ops>(load_packed_state(0, 0), path_loss); }
  INLINE VecF32 get_cost_limit() const { return Ops::load(state.cost + get_offset(0, 0)) * path_loss.beam_margin; }
  INLINE Displacement<Ops> get_displacement(const Beam<Ops>& beam) const {
    return compute_displacement<Ops>(beam, sweep, float(line), get_positions(), get_pixel_height());
  }
  INLINE VecI32 can_step_from(int side) const {
    return is_passable(load_packed_state(0, 0), load_packed_state(-1, 0), load_packed_state(0, side));
  }
  INLINE VecF32 load_candidate_cost(int side) const {
    return get_candidate_cost<Ops>(Ops::load(state.cost + get_offset(-1, side)), load_packed_state(-1, side), sweep);
  }
  INLINE VecF32 get_min_segment_bound() const {
    return Ops::min(Ops::min(load_candidate_cost(-1), load_candidate_cost(0)), load_candidate_cost(1)) *
           path_loss.turn_penalty[0];
  }
};

// A PathState of line_count × position_count pixels, rounded up to whole tiles of kLaneCount × kLaneCount, with a
// border line on each side and a border vector between lines.
struct PaddedPathState {
  static constexpr int kPlaneCount = 3;

  int line_count;
  int position_count;
  int stride;
  int64_t plane_size;
  PathState state;

  PaddedPathState(int valid_line_count, int valid_position_count)
      : line_count(round_up(valid_line_count, kLaneCount)),
        position_count(round_up(valid_position_count, kLaneCount)),
        stride(position_count + kLaneCount),
        plane_size(int64_t(line_count + 2) * stride + kLaneCount) {}

  int64_t get_word_count() const { return kPlaneCount * plane_size; }
  int64_t get_tile_count() const { return int64_t(line_count / kLaneCount) * (position_count / kLaneCount); }

  // Lays the planes out in `get_word_count()` words of `memory`, and writes their border.
  void attach_memory(float* memory) {
    float* origin = memory + stride + kLaneCount;
    state = {origin, origin + plane_size, reinterpret_cast<int32_t*>(origin + 2 * plane_size)};
    const auto store_border = [&](int64_t offset) {
      store(state.cost + offset, splat(kBorderCost));
      store(state.length + offset, VecF32{});
      store(state.packed_state + offset, VecI32{});
    };
    for (int64_t line = -1; line <= line_count + 1; ++line) store_border(line * stride - kLaneCount);
    for (int position = 0; position < position_count; position += kLaneCount) {
      store_border(position - stride);
      store_border(int64_t(line_count) * stride + position);
    }
  }
};

// Transposes the tiles that `dirty_flags` marks, and clears the flags. There is one flag for each tile of `source`.
void transpose_dirty_tiles(const PaddedPathState& source, const PaddedPathState& destination, uint8_t* dirty_flags) {
  for (int64_t line = 0; line < source.line_count; line += kLaneCount)
    for (int64_t position = 0; position < source.position_count; position += kLaneCount) {
      uint8_t& is_dirty = *dirty_flags++;
      if (!is_dirty) continue;
      is_dirty = 0;
      for (int plane = 0; plane < PaddedPathState::kPlaneCount; ++plane) {
        const float* input = source.state.cost + plane * source.plane_size + line * source.stride + position;
        float* output = destination.state.cost + plane * destination.plane_size + position * destination.stride + line;
        VecI32 tile[kLaneCount];
        UNROLL for (int i = 0; i < kLaneCount; ++i) tile[i] = load<VecI32>(input + i * source.stride);
        transpose(tile);
        UNROLL for (int i = 0; i < kLaneCount; ++i) store(output + i * destination.stride, tile[i]);
      }
    }
}

// Makes the beams of both line buffers inactive, including those beyond the ends of a line.
INLINE void reset_beams(float* beams, int stride) {
  for (int i = 0; i < 2 * kBeamPartCount * stride; i += kLaneCount)
    store(beams + i, splat(i / stride % kBeamPartCount == kPenalty ? kInfiniteCost : 0));
  store(beams + 2 * kBeamPartCount * stride, VecF32{});
  for (int parity = 0; parity < 2; ++parity) beams[(parity * kBeamPartCount + kPenalty + 1) * stride] = kInfiniteCost;
}

// One sweep. If kHorizontal, `padded` is the transposed state.
template <bool kHorizontal>
void run_sweep(const PaddedPathState& padded, int sweep_index, const PathLossParams path_loss, float* beams,
               uint8_t* dirty_flags) {
  constexpr int kMaxVectorCount = (kCoordinateMask + 1) / kLaneCount + 1;
  const int direction = ((sweep_index + int(path_loss.first_direction)) & 2) + kHorizontal;
  const int stride = padded.stride;
  const int line_count = padded.line_count;
  const int position_count = padded.position_count;
  const Sweep sweep = {sweep_index, direction};
  reset_beams(beams, stride);
  for (int iteration = 0; iteration < line_count; ++iteration) {
    const int line = sweep.get_step() > 0 ? iteration : line_count - 1 - iteration;
    const float* previous_beams = beams + kLaneCount + iteration % 2 * kBeamPartCount * stride;
    float* line_beams = beams + kLaneCount + (iteration + 1) % 2 * kBeamPartCount * stride;
    uint8_t* line_flags = dirty_flags + line / kLaneCount * (position_count / kLaneCount);
    const auto get_pixels = [&](int position) {
      return PixelVector{padded.state, path_loss, sweep, stride, line, position, previous_beams, line_beams};
    };
    // Each stage appends, without a branch, the positions that need the next stage.
    int reachable_positions[kMaxVectorCount];
    int reachable_count = 0;
    for (int position = 0; position < position_count; position += kLaneCount) {
      reachable_positions[reachable_count] = position;
      reachable_count += get_pixels(position).is_reachable();
    }
    int spawning_positions[kMaxVectorCount];
    int spawning_count = 0;
    for (int i = 0; i < reachable_count; ++i) {
      spawning_positions[spawning_count] = reachable_positions[i];
      spawning_count += get_pixels(reachable_positions[i]).propagate_beams();
    }
    for (int i = 0; i < spawning_count; ++i) get_pixels(spawning_positions[i]).spawn_segments();
    for (int i = 0; i < reachable_count; ++i)
      line_flags[reachable_positions[i] / kLaneCount] |= get_pixels(reachable_positions[i]).commit_best_path();
  }
}

// One thread's memory for maps of one size: its persistent scratch buffer if that is small, or else an allocation that
// the destructor frees.
struct Workspace {
  static constexpr size_t kMaxScratchBytes = 8 << 20;

  void* allocation = nullptr;

  float* get_memory(size_t byte_count) {
    if (byte_count <= kMaxScratchBytes) return static_cast<float*>(get_scratch_buffer(kThreadLocalSlot, byte_count));
    if (!allocation) allocation = operator new(byte_count, std::align_val_t(64));
    return static_cast<float*>(allocation);
  }
  ~Workspace() { operator delete(allocation, std::align_val_t(64)); }
};

// Writes the state of simulation `index` before its first sweep.
INLINE void initialize_state(const PathLossKernelParams& params, int index, const PathLossParams& path_loss,
                             const PaddedPathState& row_major) {
  const PathState state = row_major.state;
  for (int64_t row = 0; row < row_major.line_count; ++row)
    for (int col = 0; col < row_major.position_count; col += kLaneCount) {
      const int valid_count = row < params.height ? min<int>(kLaneCount, params.width - col) : 0;
      const uint8_t* pixels = params.get_image(index) + row * params.width + col;
      uint8_t occupancy[kLaneCount] = {};
      if (valid_count == kLaneCount) std::memcpy(occupancy, pixels, kLaneCount);
      else if (valid_count) std::memcpy(occupancy, pixels, valid_count);
      const VecI32 valid_mask = SimdOps::iota(0) < valid_count;
      const int64_t offset = row * row_major.stride + col;
      store(state.cost + offset, valid_mask ? splat(kInfiniteCost) : splat(kBorderCost));
      store(state.length + offset, VecF32{});
      store(state.packed_state + offset,
            get_initial_packed_state<SimdOps>(load_bytes(occupancy), path_loss) & valid_mask);
    }
  const int32_t* source = params.sources + 3 * index;
  const int64_t source_offset = int64_t(source[0]) * row_major.stride + source[1];
  state.cost[source_offset] = 0;
  state.packed_state[source_offset] = get_source_packed_state(source);
}

// Converts the final state of simulation `index` to its loss in dB.
INLINE void write_loss(const PathLossKernelParams& params, int index, const PathLossParams& path_loss,
                       const PaddedPathState& row_major) {
  const PathState state = row_major.state;
  const int64_t pixel_count = params.height * params.width;
  for (int64_t row = 0; row < params.height; ++row)
    for (int col = 0; col < params.width; col += kLaneCount) {
      const auto load_state = [&](int row_offset, int col_offset) {
        return state.load_pixels((row + row_offset) * row_major.stride + col + col_offset);
      };
      const VecF32 loss = compute_loss<SimdOps>(load_state, path_loss, params.extend_into_walls);
      float* output = params.loss + index * pixel_count + row * params.width + col;
      if (col + kLaneCount <= params.width) store(output, loss);
      else std::memcpy(output, &loss, sizeof(float) * (params.width - col));
    }
}

__attribute__((flatten)) void simulate_source(const PathLossKernelParams& params, int index, Workspace& workspace) {
  const PathLossParams path_loss = params.path_loss_params[index];
  PaddedPathState row_major(params.height, params.width);
  PaddedPathState transposed(params.width, params.height);
  const int64_t beam_word_count = 2 * kBeamPartCount * max(row_major.stride, transposed.stride) + kLaneCount;
  const int64_t word_count = beam_word_count + row_major.get_word_count() + transposed.get_word_count();
  float* beams = workspace.get_memory(sizeof(float) * word_count + row_major.get_tile_count());
  row_major.attach_memory(beams + beam_word_count);
  transposed.attach_memory(beams + beam_word_count + row_major.get_word_count());
  auto* dirty_flags = reinterpret_cast<uint8_t*>(beams + word_count);
  std::memset(dirty_flags, 1, row_major.get_tile_count());

  initialize_state(params, index, path_loss, row_major);
  transpose_dirty_tiles(row_major, transposed, dirty_flags);
  for (int sweep_index = 0; sweep_index < params.sweep_count; ++sweep_index) {
    if ((sweep_index + int(path_loss.first_direction)) % 2) {
      run_sweep<true>(transposed, sweep_index, path_loss, beams, dirty_flags);
      transpose_dirty_tiles(transposed, row_major, dirty_flags);
    } else {
      run_sweep<false>(row_major, sweep_index, path_loss, beams, dirty_flags);
      transpose_dirty_tiles(row_major, transposed, dirty_flags);
    }
  }
  write_loss(params, index, path_loss, row_major);
}

void compute_path_loss(const PathLossKernelParams& params, uintptr_t) {
#pragma omp parallel if (params.source_count > 1)
  {
    Workspace workspace;
#pragma omp for schedule(dynamic) nowait
    for (int i = 0; i < params.source_count; ++i)
      if (params.is_active(i)) simulate_source(params, i, workspace);
  }
}

}  // namespace
}  // namespace radioformer::cpu

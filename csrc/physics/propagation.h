// The dominant-path model: the per-pixel code for the CPU loops and the CUDA kernels.
//
// The map is one surface: free pixels lie at antenna height and building pixels at roof height. Each pixel stores the
// cheapest known path to it. A path is a chain of straight segments, and its loss is slope * log10(length) + turn
// losses = slope * log10(length * penalty), so the search compares that product, the "cost", and takes no logarithm.
//
// A sweep crosses the map one line at a time: down, right, up or left. It propagates beams, each the last segment of a
// path, within 45° of its direction. A pixel selects the cheapest among the beams of its three predecessors and the new
// segments that start at them. A beam is clipped at each wall that it passes, and ends where its cost exceeds the known
// cost by a margin. The pixels of a line are independent, which suits SIMD lanes and CUDA threads, and the run time is
// linear in the area.
//
// This file has the arithmetic. cpu/sweeps.h schedules it on SIMD vectors, and propagation_block.h on a thread block.
#pragma once
#include "common/scalar_ops.h"

namespace radioformer {

// One simulation's constants, in the order of `PathLossParams.to_kernel_row` in Python.
struct PathLossParams {
  float turn_penalty[4];  // a turn by angle a multiplies the cost by this cubic in min(sin(a / 2), max_turn_sine)
  float max_turn_sine;
  float roof_height;          // in pixels above the antennas
  float wall_clearance;       // how far from a free pixel's center a ray may pass towards a wall, in pixels
  float beam_margin;          // a beam continues while its cost is at most this factor times the known cost
  float rooftop_turn_factor;  // the fraction of a turn's extra cost that applies between two segments at roof level
  float occupancy_threshold;  // a pixel is a building where the occupancy image exceeds this
  float first_direction;      // of the first sweep, 0 to 3
  float los_db_per_decade;
  float nlos_db_per_decade;
  float pixel_size;  // in meters
};

struct PathLossKernelParams {
  const uint8_t* images;                   // (source_count / sources_per_image, height, width): occupancy from 0 to 255
  const int32_t* sources;                  // (source_count, 3): row, col, and whether the source is on a roof
  const PathLossParams* path_loss_params;  // (source_count)
  const uint8_t* active;  // (source_count), or null for all; the loss of an inactive source is not written
  int64_t source_count;
  int64_t sources_per_image;  // consecutive sources use the same image
  int64_t height;
  int64_t width;
  int64_t sweep_count;
  int64_t extend_into_walls;  // whether a building pixel with a free neighbor takes that loss instead of its roof's
  float* loss;                // (source_count, height, width) in dB relative to 1 m
  float* workspace;           // for CUDA only: (source_count, get_workspace_word_count), aligned to 16 bytes

  HOST_DEVICE bool is_active(int index) const { return !active || active[index]; }
  HOST_DEVICE const uint8_t* get_image(int index) const { return images + index / sources_per_image * height * width; }
};

// Enqueues the CUDA kernels on `stream`, which belongs to the current device.
void launch_path_loss(const PathLossKernelParams& params, uintptr_t stream);

// The packed state of a pixel, from the low bits up: the column and row where its last segment starts, whether that
// origin is on a roof, whether the pixel is a building, and the epoch of its last update.
constexpr int kCoordinateBits = 12;
constexpr int kCoordinateMask = (1 << kCoordinateBits) - 1;
constexpr int kOriginOnRoof = 1 << 24;
constexpr int kBuilding = 1 << 25;
constexpr int kEpochShift = 26;

// The best known path to Ops::kLaneCount pixels.
template <class Ops>
struct PixelState {
  typename Ops::Float cost;
  typename Ops::Float length;
  typename Ops::Int packed_state;
};

constexpr float kBorderCost = -1;  // outside the map; negative, so that no path improves on it

// Sweeps 0 to 3 trace only the line of sight and sweeps 4 to 7 only single turns, so that a cheap path ends an
// expensive one before that has propagated. Later sweeps take any number of turns.
constexpr int kLineOfSightSweeps = 4;
constexpr int kOrderedSweeps = 8;

// The newest update epoch from which a sweep spawns segments. The source has epoch 1, and sweep n writes n + 2.
HOST_DEVICE int get_newest_epoch(int sweep_index) {
  return sweep_index < 0 ? 0 : sweep_index < kOrderedSweeps ? sweep_index / 4 * 4 + 1 : sweep_index + 2;
}

struct Sweep {
  int index;
  int direction;  // 0 to 3: down, right, up, left

  HOST_DEVICE bool is_horizontal() const { return direction & 1; }
  HOST_DEVICE int get_step() const { return direction < 2 ? 1 : -1; }
};

// A beam is an array of these parts. A pixel's coordinates in a sweep are its line and its position in that line.
enum BeamPart {
  kOriginLine,
  kOriginPosition,
  kOriginHeight,  // where the segment starts
  kOriginLength,
  kPenalty,  // the path's length and turn penalty at the origin
  kHeadingAhead,
  kHeadingAcross,
  kHeadingUp,  // the unit direction in which the path reached the origin
  kMinSlope,
  kMaxSlope,  // the interval of across / ahead that is free of walls
  kCost,
  kLength,  // of the path to the pixel that holds the beam
  kBeamPartCount
};

template <class Ops>
using Beam = typename Ops::Float[kBeamPartCount];

// From a beam's origin to a pixel.
template <class Ops>
struct Displacement {
  typename Ops::Float ahead;
  typename Ops::Float across;
  typename Ops::Float up;

  HOST_DEVICE typename Ops::Float compute_norm() const { return Ops::sqrt(ahead * ahead + across * across + up * up); }
};

// Correctly rounded, like every operation of Ops. propagation.cu specializes these two.
template <class Ops>
HOST_DEVICE typename Ops::Float divide(typename Ops::Float numerator, typename Ops::Float denominator) {
  return numerator / denominator;
}

template <class Ops>
HOST_DEVICE typename Ops::Float compute_reciprocal(typename Ops::Float x) {
  return 1.f / x;
}

template <class Ops>
HOST_DEVICE typename Ops::Int get_initial_packed_state(typename Ops::Float occupancy, const PathLossParams& path_loss) {
  using Int = typename Ops::Int;
  return occupancy > path_loss.occupancy_threshold ? Int{} + kBuilding : Int{};
}

// source: row, col, and whether it is on a roof.
HOST_DEVICE int32_t get_source_packed_state(const int32_t* source) {
  return (source[2] ? kBuilding | kOriginOnRoof : 0) | 1 << kEpochShift | source[0] << kCoordinateBits | source[1];
}

template <class Ops>
HOST_DEVICE typename Ops::Float get_height(typename Ops::Int packed_state, const PathLossParams& path_loss) {
  using Float = typename Ops::Float;
  return (packed_state & kBuilding) != 0 ? Float{} + path_loss.roof_height : Float{};
}

template <class Ops>
HOST_DEVICE Displacement<Ops> compute_displacement(const Beam<Ops>& beam, Sweep sweep, float line,
                                                   typename Ops::Float position, typename Ops::Float height) {
  return {(line - beam[kOriginLine]) * float(sweep.get_step()), position - beam[kOriginPosition],
          height - beam[kOriginHeight]};
}

// A diagonal step cannot pass between two building pixels. The arguments are the packed states of the step's target
// and of the two pixels adjacent to both of its ends.
template <class Int>
HOST_DEVICE auto is_passable(Int target, Int first_corner, Int second_corner) {
  return (first_corner & second_corner & ~target & kBuilding) == 0;
}

// Whether `beam` reaches a pixel at `height` from `predecessor`, the packed state at `side` (-1, 0 or 1) behind it.
template <class Ops>
HOST_DEVICE auto is_visible(const Beam<Ops>& beam, const Displacement<Ops>& offset, typename Ops::Float height,
                            typename Ops::Int predecessor, int side) {
  const auto over_roofs = beam[kOriginHeight] * height != 0.f;
  const auto is_within_slopes =
      (offset.across >= beam[kMinSlope] * offset.ahead) & (offset.across <= beam[kMaxSlope] * offset.ahead);
  // Of the three predecessors, only the two between which the ray passes have recorded the walls along it.
  const auto on_ray = offset.across * float(side) < (side ? 0.f : 1.f);
  return over_roofs | (((predecessor & kBuilding) == 0) & is_within_slopes & on_ray);
}

// The cost of the path along `beam` to a pixel at `height`. `distance` is the norm of `offset`.
template <class Ops>
HOST_DEVICE typename Ops::Float compute_path_cost(const Beam<Ops>& beam, const Displacement<Ops>& offset,
                                                  typename Ops::Float distance, typename Ops::Float height,
                                                  const PathLossParams& path_loss) {
  using Float = typename Ops::Float;
  const Float zero = {};
  const Float dot =
      offset.ahead * beam[kHeadingAhead] + offset.across * beam[kHeadingAcross] + offset.up * beam[kHeadingUp];
  const Float sine =
      Ops::min(Ops::sqrt(Ops::max(0.5f - 0.5f * divide<Ops>(dot, distance), zero)), zero + path_loss.max_turn_sine);
  Float turn_penalty =
      path_loss.turn_penalty[0] +
      sine * (path_loss.turn_penalty[1] + sine * (path_loss.turn_penalty[2] + sine * path_loss.turn_penalty[3]));
  turn_penalty = (beam[kHeadingUp] == 0.f) & (beam[kOriginHeight] * height != 0.f)
                     ? 1.f + path_loss.rooftop_turn_factor * (turn_penalty - 1.f)
                     : turn_penalty;
  const Float length = beam[kOriginLength] + distance;
  return beam[kOriginLength] == 0.f ? length : length * (beam[kPenalty] * turn_penalty);
}

// A pixel's cost if it was updated since the last sweep in this direction, and so spawns segments; otherwise
// kInfiniteCost.
template <class Ops>
HOST_DEVICE typename Ops::Float get_candidate_cost(typename Ops::Float cost, typename Ops::Int packed_state,
                                                   Sweep sweep) {
  const int begin = (get_newest_epoch(sweep.index - 4) + 1) << kEpochShift;
  const int last = get_newest_epoch(sweep.index) << kEpochShift | ((1 << kEpochShift) - 1);
  return (packed_state >= begin) & (packed_state <= last) ? cost : typename Ops::Float{} + kInfiniteCost;
}

// Writes to `beam` the segment that starts at the pixel (`line`, `position`), except its kCost and kLength.
template <class Ops>
HOST_DEVICE void spawn_segment(Beam<Ops>& beam, const PixelState<Ops>& origin, Sweep sweep, float line,
                               typename Ops::Float position, const PathLossParams& path_loss) {
  using Float = typename Ops::Float;
  const Float zero = {};
  const auto previous_row = origin.packed_state >> kCoordinateBits & kCoordinateMask;
  const auto previous_col = origin.packed_state & kCoordinateMask;
  beam[kOriginLine] = zero + line;
  beam[kOriginPosition] = position;
  beam[kOriginHeight] = get_height<Ops>(origin.packed_state, path_loss);
  beam[kOriginLength] = origin.length;
  beam[kPenalty] = divide<Ops>(origin.cost, Ops::max(origin.length, zero + 1.f));
  const Float ahead =
      (line - Ops::to_float(sweep.is_horizontal() ? previous_col : previous_row)) * float(sweep.get_step());
  const Float across = position - Ops::to_float(sweep.is_horizontal() ? previous_row : previous_col);
  const Float up =
      beam[kOriginHeight] - ((origin.packed_state & kOriginOnRoof) != 0 ? zero + path_loss.roof_height : zero);
  const Float scale =
      compute_reciprocal<Ops>(Ops::sqrt(Ops::max(ahead * ahead + across * across + up * up, zero + 1.f)));
  beam[kHeadingAhead] = ahead * scale;
  beam[kHeadingAcross] = across * scale;
  beam[kHeadingUp] = up * scale;
  beam[kMinSlope] = zero - 1.f;
  beam[kMaxSlope] = zero + 1.f;
}

// Narrows the slope interval of `beam` at a pixel whose neighbors in the line have the packed states `lower`, `upper`.
template <class Ops>
HOST_DEVICE void clip_slopes(Beam<Ops>& beam, const Displacement<Ops>& offset, typename Ops::Int lower,
                             typename Ops::Int upper, const PathLossParams& path_loss) {
  using Float = typename Ops::Float;
  const Float scale = compute_reciprocal<Ops>(Ops::max(offset.ahead, Float{} + 1.f));
  const Float min_slope = Ops::max(beam[kMinSlope], (offset.across - path_loss.wall_clearance) * scale);
  const Float max_slope = Ops::min(beam[kMaxSlope], (offset.across + path_loss.wall_clearance) * scale);
  beam[kMinSlope] = (lower & kBuilding) != 0 ? min_slope : beam[kMinSlope];
  beam[kMaxSlope] = (upper & kBuilding) != 0 ? max_slope : beam[kMaxSlope];
}

// Whether a beam continues past a pixel that it reaches at `cost` and whose best cost was `known_cost`.
template <class Float>
HOST_DEVICE auto is_within_margin(Float cost, Float known_cost, const PathLossParams& path_loss) {
  return (cost <= known_cost * path_loss.beam_margin) & (cost < Float{} + kInfiniteCost);
}

// The packed state of a pixel after `beam` has improved it.
template <class Ops>
HOST_DEVICE typename Ops::Int update_packed_state(typename Ops::Int packed_state, const Beam<Ops>& beam, Sweep sweep) {
  const auto line = Ops::to_int(beam[kOriginLine]);
  const auto position = Ops::to_int(beam[kOriginPosition]);
  const auto origin = sweep.is_horizontal() ? position << kCoordinateBits | line : line << kCoordinateBits | position;
  const auto flags = (packed_state & kBuilding) | (sweep.index + 2) << kEpochShift;
  return origin | (beam[kOriginHeight] != 0.f ? flags | kOriginOnRoof : flags);
}

// The loss in dB. `load_state(row_offset, col_offset)` returns the PixelState of the pixel or of a neighbor.
template <class Ops, class LoadState>
HOST_DEVICE typename Ops::Float compute_loss(LoadState load_state, const PathLossParams& path_loss,
                                             bool extend_into_walls) {
  using Float = typename Ops::Float;
  const Float zero = {};
  PixelState<Ops> state = load_state(0, 0);
  const auto is_building = (state.packed_state & kBuilding) != 0;
  if (extend_into_walls && Ops::any(is_building)) {
    Float min_cost = is_building ? zero + kInfiniteCost : zero;
    UNROLL for (int i = 0; i < 9; ++i) {
      const PixelState<Ops> neighbor = load_state(i / 3 - 1, i % 3 - 1);
      const Float cost =
          ((neighbor.packed_state & kBuilding) == 0) & (neighbor.cost >= 0.f) ? neighbor.cost : zero + kInfiniteCost;
      const auto is_better = cost < min_cost;
      state.cost = is_better ? cost : state.cost;
      state.length = is_better ? neighbor.length : state.length;
      min_cost = Ops::min(min_cost, cost);
    }
  }
  const Float slope =
      state.cost == state.length ? zero + path_loss.los_db_per_decade : zero + path_loss.nlos_db_per_decade;
  return slope * fast_log10<Ops>(Ops::max(state.cost * path_loss.pixel_size, zero + 1.f));
}

}  // namespace radioformer

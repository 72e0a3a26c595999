// `OrientedWallClassifier` of models/wall_classifiers.py. The MLP runs only at boundary pixels, with one hidden unit in
// each lane.
#pragma once
#include "common/thread_group.h"

namespace radioformer {

constexpr int kHiddenUnitCount = 64;
constexpr int kHiddenLayerCount = 3;
constexpr int kWindowPixelCount = 144;
constexpr int kPoseBits = 3;

struct WallClassificationParams {
  const uint8_t* buildings;  // (map_count, height, width) of 0 and 1
  const int32_t* offsets;    // (1 << kPoseBits, kWindowPixelCount, 2), from the pixel below
  const float* weights;      // for each layer, its transposed weight and then its bias
  int64_t map_count;
  int64_t element_count;  // height × width
  int64_t height;
  int64_t width;
  float* free_probability;  // (map_count, element_count)
};

// Replaces the first `input_count` activations by the layer's output after ReLU. Returns the next layer's weights.
template <class Ops>
HOST_DEVICE const float* apply_hidden_layer(const float* weights, int input_count, float* activations) {
  using Float = typename Ops::Float;
  constexpr int kVectorCount = kHiddenUnitCount / Ops::kLaneCount;
  Float sums[kVectorCount];
  UNROLL for (int v = 0; v < kVectorCount; ++v) {
    sums[v] = Ops::load(weights + input_count * kHiddenUnitCount + v * Ops::kLaneCount);
  }
  const auto accumulate = [&](int input) {
    const Float activation = Float{} + activations[input];
    UNROLL for (int v = 0; v < kVectorCount; ++v) {
      sums[v] = Ops::mul_add(Ops::load(weights + input * kHiddenUnitCount + v * Ops::kLaneCount), activation, sums[v]);
    }
  };
  if constexpr (Ops::kLaneCount == 1) {
    for (int input = 0; input < input_count; ++input)
      if (activations[input] != 0) accumulate(input);
  } else {  // listing the non-zero inputs avoids a mispredicted branch for each
    int nonzero_inputs[kWindowPixelCount + kPoseBits];
    int nonzero_count = 0;
    for (int input = 0; input < input_count; ++input) {
      nonzero_inputs[nonzero_count] = input;
      nonzero_count += activations[input] > 0;
    }
    for (int i = 0; i < nonzero_count; ++i) accumulate(nonzero_inputs[i]);
  }
  UNROLL for (int v = 0; v < kVectorCount; ++v)
      Ops::store(activations + v * Ops::kLaneCount, Ops::max(sums[v], Float{}));
  return weights + (input_count + 1) * kHiddenUnitCount;
}

template <class Ops>
HOST_DEVICE float classify_pixel(const WallClassificationParams& params, const uint8_t* buildings, int row, int col) {
  const int height = params.height;
  const int width = params.width;
  const auto read_pixel = [&](int row_offset, int col_offset) {
    return buildings[clamp_index(row + 1 + row_offset, height) * width + clamp_index(col + col_offset, width)];
  };
  if ((read_pixel(-1, -1) + read_pixel(-1, 0) + read_pixel(0, -1) + read_pixel(0, 0)) % 4 == 0)
    return 1 - read_pixel(-1, 0);

  int row_moment = 0;
  int col_moment = 0;
  for (int row_offset = -2; row_offset < 2; ++row_offset)
    for (int col_offset = -2; col_offset < 2; ++col_offset) {
      const int mass = read_pixel(row_offset, col_offset) *
                       ((row_offset == -1 || row_offset == 0) && (col_offset == -1 || col_offset == 0) ? 8 : 1);
      row_moment += row_offset < 0 ? -mass : mass;
      col_moment += col_offset < 0 ? -mass : mass;
    }
  const int pose = (row_moment < 0) + 2 * (col_moment < 0) + 4 * (col_moment * col_moment > row_moment * row_moment);
  const int32_t* offsets = params.offsets + pose * kWindowPixelCount * 2;
  float activations[kWindowPixelCount + kPoseBits];
  for (int i = 0; i < kWindowPixelCount; ++i) activations[i] = read_pixel(offsets[2 * i], offsets[2 * i + 1]);
  for (int bit = 0; bit < kPoseBits; ++bit) activations[kWindowPixelCount + bit] = pose >> bit & 1;

  const float* weights = params.weights;
  for (int layer = 0; layer < kHiddenLayerCount; ++layer)
    weights = apply_hidden_layer<Ops>(weights, layer ? kHiddenUnitCount : kWindowPixelCount + kPoseBits, activations);
  float logit = weights[kHiddenUnitCount];
  for (int unit = 0; unit < kHiddenUnitCount; ++unit) logit += weights[unit] * activations[unit];
  return 1 / (1 + expf(-logit));
}

template <class Ops>
HOST_DEVICE void compute_element(const WallClassificationParams& params, int64_t map, int64_t index) {
  int row = int(index) / int(params.width);
  int col = int(index) % int(params.width);
  for (int lane = 0; lane < Ops::kLaneCount; ++lane) {
    params.free_probability[map * params.element_count + index + lane] =
        classify_pixel<Ops>(params, params.buildings + map * params.element_count, row, col);
    if (++col < params.width) continue;
    col = 0;
    ++row;
  }
}

}  // namespace radioformer

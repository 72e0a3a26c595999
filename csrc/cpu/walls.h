// `WindowWallClassifier`: the probability that a pixel is free. The MLP applies only to boundary pixels, about one in
// twenty, so only their windows are gathered and multiplied.
#pragma once
#include "cpu/quantized_layers.h"

namespace radioformer::cpu {
namespace {

constexpr int kWallWindowRadius = kWallWindowSize / 2;
constexpr int kWallWindowArea = kWallWindowSize * kWallWindowSize;
constexpr int kWallHiddenDim = 32;
constexpr int kWallStripHeight = 16;  // the map rows of one task

// The window of pixel (y, x) of a strip starts at [y][x].
using PaddedWallStrip = int16_t[kWallStripHeight + kWallWindowSize - 1][kMapSize + kWallWindowSize];

// Copies the strip from row `top` of `building_map`, with replicate padding.
INLINE void copy_padded_strip(const uint8_t* building_map, int top, PaddedWallStrip& padded) {
  for (int y = 0; y < kWallStripHeight + kWallWindowSize - 1; ++y) {
    const uint8_t* row = building_map + min(max(top + y - kWallWindowRadius + 1, 0), kMapSize - 1) * kMapSize;
    for (int x = 0; x < kMapSize; ++x) padded[y][x + kWallWindowRadius] = row[x];
    for (int x = 0; x < kWallWindowRadius; ++x) {
      padded[y][x] = row[0];
      padded[y][kMapSize + kWallWindowRadius + x] = row[kMapSize - 1];
    }
  }
}

// Applies the MLP to at most kRowBlockSize int16 `windows`, and writes result i to free_probability[pixel_indices[i]].
// `output_layer` is the last layer's weight and then its bias.
void classify_boundary_pixels(const PackedLinear& input_layer, const PackedLinear& hidden_layer,
                              const float* output_layer, const int32_t* windows, const int* pixel_indices,
                              int pixel_count, float* free_probability) {
  alignas(64) float hidden[kRowBlockSize * kWallHiddenDim];
  alignas(64) float logit_terms[kRowBlockSize * kWallHiddenDim];
  alignas(64) float logits[kRowBlockSize] = {};
  const auto input_epilogue = [&](int row, int column, VecF32 values) {
    store(hidden + row * kWallHiddenDim + column, relu(values));
  };
  multiply_quantized<Int16Format>(input_layer, QuantizedRows<false, kWallWindowArea>{windows, nullptr, 1}, pixel_count,
                                  input_epilogue);
  const auto hidden_epilogue = [&](int row, int column, VecF32 values) {
    store(logit_terms + row * kWallHiddenDim + column, relu(values) * load(output_layer + column));
  };
  apply_linear<kWallHiddenDim>(hidden_layer, hidden, pixel_count, hidden_epilogue);
  for (int row = 0; row < pixel_count; ++row) {
    VecF32 sums = {};
    for (int column = 0; column < kWallHiddenDim; column += kLaneCount)
      sums += load(logit_terms + row * kWallHiddenDim + column);
    logits[row] = reduce_add(sums) + output_layer[kWallHiddenDim];
  }
  alignas(64) float probabilities[kRowBlockSize];
  for (int row = 0; row < kRowBlockSize; row += kLaneCount)
    store(probabilities + row, 1 / (1 + exp2(min(load(logits + row) * -kLog2E, splat(80)))));
  for (int row = 0; row < pixel_count; ++row) free_probability[pixel_indices[row]] = probabilities[row];
}

// `buildings` and `free_probability` are (city_count, kMapSize, kMapSize).
void run_wall_classifier(const PackedLinear& input_layer, const PackedLinear& hidden_layer, const float* output_layer,
                         const uint8_t* buildings, int city_count, float* free_probability) {
  constexpr int kWordsPerWindowRow = kWallWindowSize / Int16Format::kGroupSize;
#pragma omp parallel for schedule(dynamic)
  for (int64_t strip_index = 0; strip_index < city_count * kMapSize / kWallStripHeight; ++strip_index) {
    const int top = strip_index * kWallStripHeight % kMapSize;
    float* output = free_probability + strip_index * kWallStripHeight * kMapSize;
    PaddedWallStrip padded;
    copy_padded_strip(buildings + (strip_index * kWallStripHeight - top) * kMapSize, top, padded);

    alignas(64) int32_t windows[kRowBlockSize * kWallWindowSize * kWordsPerWindowRow] = {};
    int pixel_indices[kRowBlockSize];
    int pixel_count = 0;
    for (int y = 0; y < kWallStripHeight; ++y) {
      // A boundary pixel has both building and free pixels in the central 2×2 of its window.
      const int16_t* upper = &padded[y + kWallWindowRadius - 1][kWallWindowRadius - 1];
      const int16_t* lower = &padded[y + kWallWindowRadius][kWallWindowRadius - 1];
      alignas(64) uint8_t boundary_mask[kMapSize];  // in the sign bit, which movemask reads
      for (int x = 0; x < kMapSize; ++x) {
        boundary_mask[x] = (upper[x] + upper[x + 1] + lower[x] + lower[x + 1]) & 3 ? 0x80 : 0;
        output[y * kMapSize + x] = 1 - upper[x + 1];
      }
      for (int first_x = 0; first_x < kMapSize; first_x += 32)
        for (uint32_t bits = _mm256_movemask_epi8(load<__m256i>(boundary_mask + first_x)); bits; bits &= bits - 1) {
          const int x = first_x + __builtin_ctz(bits);
          int32_t* window = windows + pixel_count * kWallWindowSize * kWordsPerWindowRow;
          UNROLL for (int i = 0; i < kWallWindowSize; ++i) {
            std::memcpy(window + i * kWordsPerWindowRow, &padded[y + i][x], sizeof(int16_t) * kWallWindowSize);
          }
          pixel_indices[pixel_count++] = y * kMapSize + x;
          if (pixel_count < kRowBlockSize) continue;
          classify_boundary_pixels(input_layer, hidden_layer, output_layer, windows, pixel_indices, pixel_count,
                                   output);
          pixel_count = 0;
        }
    }
    if (pixel_count > 0)
      classify_boundary_pixels(input_layer, hidden_layer, output_layer, windows, pixel_indices, pixel_count, output);
  }
}

}  // namespace
}  // namespace radioformer::cpu

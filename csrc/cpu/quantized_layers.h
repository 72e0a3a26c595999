// Linear layers and 3×3 convolutions on integers, with a fused layer norm and epilogue.
//
// Activations are quantized on the fly: x = offset + scale * quantized value, with the range measured for each row, or
// for each strip of a feature map. A layer norm changes only a row's offset and scale, and its gain and bias are folded
// into the packed weights, so it costs two sums.
#pragma once
#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/gemm_microkernel.h"
#include "cpu/kernel_params.h"

namespace radioformer::cpu {
namespace {

// The rows that a thread takes through a whole layer: few enough to stay in L1, enough to amortize reading the weights.
constexpr int kRowBlockSize = 32;

struct QuantizationParams {
  float scale;
  float offset;
};

// Threads that process the same rows, and divide a layer's output columns.
struct ThreadGroup {
  int rank = 0;
  int size = 1;

  INLINE void barrier() const {
    if (size > 1) {
#pragma omp barrier
    }
  }
};

// Divides the rows among the threads of the enclosing parallel region, and calls function(first row, block row count,
// group) for blocks of at most kRowBlockSize rows. A single block is bound by reading the weights, so all threads form
// one group and divide its columns instead.
template <class Function>
INLINE void for_each_row_block(int row_count, Function function) {
#ifdef _OPENMP
  const ThreadGroup all_threads = {omp_get_thread_num(), omp_get_num_threads()};
#else
  const ThreadGroup all_threads;
#endif
  const ThreadGroup group = row_count <= kRowBlockSize ? all_threads : ThreadGroup{};
  const int group_count = all_threads.size / group.size;
  const int group_index = all_threads.rank / group.size;
  const int64_t tile_count = ceil_div(row_count, kTileRows);
  const int64_t begin = tile_count * group_index / group_count * kTileRows;
  const int64_t end = min<int64_t>(tile_count * (group_index + 1) / group_count * kTileRows, row_count);
  for (int64_t first_row = begin; first_row < end; first_row += kRowBlockSize)
    function(first_row, int(min<int64_t>(kRowBlockSize, end - first_row)), group);
  all_threads.barrier();
}

// Calls `function` with an instance of the number format of `layer`.
template <class Function>
INLINE void dispatch_format(const PackedLinear& layer, Function function) {
  if (kHasInt8 && layer.is_int8) function(Int8Format{});
  else function(Int16Format{});
}

// Rounds and packs `count` activations, a multiple of kPanelWidth. load_scaled(i) returns the vector from element i,
// scaled to [0, kMaxActivation].
template <class Format, class LoadScaled>
INLINE void quantize_activations(int count, int32_t* quantized, LoadScaled load_scaled) {
#pragma GCC unroll 6
  for (int i = 0; i < count; i += 2 * kLaneCount)
    Format::store_quantized(quantized, i, round_to_int(load_scaled(i)), round_to_int(load_scaled(i + kLaneCount)));
}

// Quantizes `input`, (row_count, kInFeatures), after a layer norm if kNormalize. An odd `row_count` is padded with a
// row of zeros. The ranges of several rows are computed before any is used, so that the latencies of the reductions
// overlap.
template <class Format, int kInFeatures, bool kNormalize>
void quantize_rows(const float* input, int row_count, int32_t* quantized, QuantizationParams* row_params) {
  constexpr int kWordsPerRow = kInFeatures / Format::kGroupSize;
  constexpr int kBatchSize = 8;
  constexpr float kLayerNormEpsilon = 1e-5f;
  for (int first_row = 0; first_row < row_count; first_row += kBatchSize) {
    const int end_row = min(first_row + kBatchSize, row_count);
    float row_minima[kBatchSize];
    float inverse_scales[kBatchSize];
    for (int row = first_row; row < end_row; ++row) {
      VecF32 minima = load(input + row * kInFeatures);
      VecF32 maxima = minima;
      VecF32 sums = {};
      VecF32 square_sums = {};
#pragma GCC unroll 6
      for (int i = 0; i < kInFeatures; i += 2 * kLaneCount) {
        const VecF32 a = load(input + row * kInFeatures + i);
        const VecF32 b = load(input + row * kInFeatures + i + kLaneCount);
        minima = min(minima, min(a, b));
        maxima = max(maxima, max(a, b));
        if (kNormalize) {
          sums += a + b;
          square_sums += a * a + b * b;
        }
      }
      const float row_min = reduce_min(minima);
      const float range = max(reduce_max(maxima) - row_min, 1e-20f);
      const float mean = reduce_add(sums) * (1.f / kInFeatures);
      const float variance = max(reduce_add(square_sums) * (1.f / kInFeatures) - mean * mean, 0.f);
      const float inverse_std = kNormalize ? 1 / __builtin_sqrtf(variance + kLayerNormEpsilon) : 1;
      row_minima[row - first_row] = row_min;
      inverse_scales[row - first_row] = Format::kMaxActivation / range;
      row_params[row] = {range * (1.f / Format::kMaxActivation) * inverse_std,
                         kNormalize ? (row_min - mean) * inverse_std : row_min};
    }
    for (int row = first_row; row < end_row; ++row) {
      const float row_min = row_minima[row - first_row];
      const float inverse_scale = inverse_scales[row - first_row];
      const auto load_scaled = [=](int i) { return (load(input + row * kInFeatures + i) - row_min) * inverse_scale; };
      quantize_activations<Format>(kInFeatures, quantized + row * kWordsPerRow, load_scaled);
    }
  }
  if (row_count % 2) std::memset(quantized + row_count * kWordsPerRow, 0, sizeof(int32_t) * kWordsPerRow);
}

// Quantized rows, kRowStride elements apart. A row consists of kTapCount segments of kTapLength elements, kTapStride
// apart: one segment for a linear layer, three for a 3×3 window. The sizes are template parameters, so that the inner
// loop spends no registers on addresses.
template <bool kPerRow, int kRowStride, int kTapLength = kRowStride, int kTapCount = 1, int kTapStride = 0>
struct QuantizedRows {
  const int32_t* words;
  const QuantizationParams* row_params;  // if kPerRow, one for each row
  float scale;                           // otherwise the scale of all rows, whose offset is 0
};

// Applies `layer` to `input`, and calls epilogue(row, first column, outputs) for each vector of outputs. With an odd
// `row_count` it reads one more row, and discards that row's outputs.
template <class Format, bool kPerRow, int kRowStride, int kTapLength, int kTapCount, int kTapStride, class Epilogue>
__attribute__((noinline)) void multiply_quantized(
    const PackedLinear& layer, const QuantizedRows<kPerRow, kRowStride, kTapLength, kTapCount, kTapStride> input,
    int row_count, const Epilogue epilogue, ThreadGroup group = {}) {
  constexpr int kGroupSize = Format::kGroupSize;
  constexpr int kDepth = kTapLength / kGroupSize;
  const int out_features = layer.out_features;
  const int panel_count = out_features / kPanelWidth;
  const int begin_column = panel_count * group.rank / group.size * kPanelWidth;
  const int end_column = panel_count * (group.rank + 1) / group.size * kPanelWidth;
  for (int column = begin_column; column < end_column; column += kPanelWidth) {
    const int32_t* panel = layer.weights + column * kDepth * kTapCount;
    const float* constants = layer.output_constants + column;
    const auto compute_tile = [&]<int kRowCount>(int first_row) __attribute__((always_inline)) {
      Tile<Format, kRowCount, 2> tile;
#pragma GCC unroll 1
      for (int tap = 0; tap < kTapCount; ++tap)
        tile.add_product(input.words + (first_row * kRowStride + tap * kTapStride) / kGroupSize,
                         kRowStride / kGroupSize, 1, panel + tap * kDepth * kPanelWidth, kPanelWidth, kDepth);
      const VecF32 scale[2] = {load(constants), load(constants + kLaneCount)};
      const VecF32 weight_sum[2] = {load(constants + out_features), load(constants + out_features + kLaneCount)};
      const VecF32 bias[2] = {load(constants + 2 * out_features), load(constants + 2 * out_features + kLaneCount)};
      tile.for_each_vector([&](int i, int j, VecI32 acc) __attribute__((always_inline)) {
        if (kRowCount == 2 && first_row + i == row_count) return;
        const int row = first_row + i;
        const int vector = j / kLaneCount;
        if (!kPerRow) return epilogue(row, column + j, to_float(acc) * (scale[vector] * input.scale) + bias[vector]);
        const VecF32 product =
            to_float(acc) * input.row_params[row].scale + weight_sum[vector] * input.row_params[row].offset;
        epilogue(row, column + j, product * scale[vector] + bias[vector]);
      });
    };
    int first_row = 0;
    for (; first_row + kTileRows <= row_count; first_row += kTileRows)
      compute_tile.template operator()<kTileRows>(first_row);
    for (; first_row < row_count; first_row += 2) compute_tile.template operator()<2>(first_row);
  }
}

// Applies `layer` to at most kRowBlockSize rows of `input`, after a layer norm if kNormalize.
template <int kInFeatures, bool kNormalize = false, class Epilogue>
void apply_linear(const PackedLinear& layer, const float* input, int row_count, Epilogue epilogue,
                  ThreadGroup group = {}) {
  alignas(64) int32_t quantized[kRowBlockSize * kInFeatures / 2];
  QuantizationParams row_params[kRowBlockSize];
  dispatch_format(layer, [&]<class Format>(Format) {
    quantize_rows<Format, kInFeatures, kNormalize>(input, row_count, quantized, row_params);
    multiply_quantized<Format>(layer, QuantizedRows<true, kInFeatures>{quantized, row_params}, row_count, epilogue,
                               group);
  });
}

// The rows of a feature map that are quantized together. It is fixed, so that results do not depend on the thread
// count.
constexpr int kStripHeight = 4;

// The maximum of values[begin, end), which are not negative. Such fp16 numbers are ordered like their bits.
INLINE float find_max_fp16(const Fp16* values, int begin, int end) {
  Register maxima = {};
  for (int i = begin; i < end; i += 2 * kLaneCount) maxima = SIMD(max_epi16)(maxima, load<Register>(values + i));
  Fp16 lanes[2 * kLaneCount];
  store(lanes, maxima);
  return reduce_max(max(load_fp16(lanes), load_fp16(lanes + kLaneCount)));
}

// Computes rows [top, top + kStripHeight) of a zero-padded 3×3 convolution. The input is (kSize, kSize, kChannelCount)
// and not negative, and `strip` points at its row `top`. Calls epilogue(row in the strip, col, first channel, outputs).
template <int kSize, int kChannelCount, class Epilogue>
void apply_convolution(const PackedLinear& layer, const Fp16* strip, int top, Epilogue epilogue) {
  constexpr int kRowLength = kSize * kChannelCount;
  constexpr int kPaddedRowLength = kRowLength + 2 * kChannelCount;
  const int begin_row = top ? -1 : 0;
  const int end_row = top + kStripHeight < kSize ? kStripHeight + 1 : kStripHeight;
  const float max_value = max(find_max_fp16(strip, begin_row * kRowLength, end_row * kRowLength), 1e-20f);

  alignas(64) int32_t quantized[(kStripHeight + 2) * kPaddedRowLength / 2];
  dispatch_format(layer, [&]<class Format>(Format) {
    constexpr int kWordsPerPixel = kChannelCount / Format::kGroupSize;
    constexpr int kWordsPerRow = kPaddedRowLength / Format::kGroupSize;
    for (int y = -1; y <= kStripHeight; ++y) {
      int32_t* row = quantized + (y + 1) * kWordsPerRow;
      if (y < begin_row || y >= end_row) {
        std::memset(row, 0, sizeof(int32_t) * kWordsPerRow);
        continue;
      }
      std::memset(row, 0, sizeof(int32_t) * kWordsPerPixel);
      std::memset(row + kWordsPerRow - kWordsPerPixel, 0, sizeof(int32_t) * kWordsPerPixel);
      const float inverse_scale = Format::kMaxActivation / max_value;
      const auto load_scaled = [=](int i) { return load_fp16(strip + y * kRowLength + i) * inverse_scale; };
      quantize_activations<Format>(kRowLength, row + kWordsPerPixel, load_scaled);
    }
    using Windows = QuantizedRows<false, kChannelCount, 3 * kChannelCount, 3, kPaddedRowLength>;
    for (int y = 0; y < kStripHeight; ++y) {
      const Windows windows = {quantized + y * kWordsPerRow, nullptr, max_value / Format::kMaxActivation};
      const auto row_epilogue = [=](int x, int channel, VecF32 values) { epilogue(y, x, channel, values); };
      multiply_quantized<Format>(layer, windows, kSize, row_epilogue);
    }
  });
}

}  // namespace
}  // namespace radioformer::cpu

// The modules that operate on tokens: both embeddings, `KeyValueProjection` and `TransformerBlock`.
#pragma once
#include "cpu/attention.h"
#include "cpu/quantized_layers.h"

namespace radioformer::cpu {
namespace {

// Converts the kCellSize × kCellSize pixels of a building map from `corner` into as many fp32 or fp16 channels.
template <int kCellSize, class Element>
INLINE void space_to_depth(const uint8_t* corner, Element* channels) {
  uint8_t pixels[kCellSize * kCellSize];
  UNROLL for (int y = 0; y < kCellSize; ++y) std::memcpy(pixels + y * kCellSize, corner + y * kMapSize, kCellSize);
  for (int i = 0; i < kCellSize * kCellSize; i += kLaneCount) {
    if constexpr (sizeof(Element) == sizeof(Fp16)) store_fp16(channels + i, load_bytes(pixels + i));
    else store(channels + i, load_bytes(pixels + i));
  }
}

INLINE auto make_store_epilogue(float* output, int row_stride) {
  return [=](int row, int column, VecF32 values) { store(output + row * row_stride + column, values); };
}

// Adds `residual` and stores the sum. Both arrays have rows of kEmbedDim.
INLINE auto make_residual_epilogue(const float* residual, float* output) {
  return [=](int row, int column, VecF32 values) {
    store(output + row * kEmbedDim + column, values + load(residual + row * kEmbedDim + column));
  };
}

// buildings: (city_count, kMapSize, kMapSize). positions: (patches, kEmbedDim). output: (city_count, patches,
// kEmbedDim).
void run_patch_embedding(const PackedLinear& layer, const float* positions, const uint8_t* buildings, int city_count,
                         float* output) {
  constexpr int kPatchArea = kPatchSize * kPatchSize;
  constexpr int kPatchRowLength = kPatchesPerSide * kEmbedDim;
#pragma omp parallel for schedule(static)
  for (int64_t patch_row = 0; patch_row < city_count * kPatchesPerSide; ++patch_row) {
    alignas(64) float patches[kPatchesPerSide * kPatchArea];
    for (int x = 0; x < kPatchesPerSide; ++x)
      space_to_depth<kPatchSize>(buildings + (patch_row * kMapSize + x) * kPatchSize, patches + x * kPatchArea);
    const float* row_positions = positions + patch_row % kPatchesPerSide * kPatchRowLength;
    apply_linear<kPatchArea>(layer, patches, kPatchesPerSide,
                             make_residual_epilogue(row_positions, output + patch_row * kPatchRowLength));
  }
}

// readings: (row_count, 3) of row, col and gray. `frequencies` are in turns per pixel, and `layer` is θ_c concatenated
// with θ_v.
void run_point_embedding(const PackedLinear& layer, const float* frequencies, const float* readings, int row_count,
                         float* output) {
  constexpr int kFrequencyCount = kEmbedDim / 4;
  constexpr int kColumnCount = 3;
  constexpr int kGrayColumn = 2;
  constexpr int kInFeatures = 2 * kColumnCount * kFrequencyCount;
#pragma omp parallel
  for_each_row_block(row_count, [&](int64_t first_row, int block_row_count, ThreadGroup group) {
    alignas(64) float features[kRowBlockSize * kInFeatures];
    for (int i = 0; i < kColumnCount * block_row_count; ++i) {
      const float value = readings[kColumnCount * first_row + i] * (i % kColumnCount == kGrayColumn ? kMapSize : 1);
      for (int frequency = 0; frequency < kFrequencyCount; frequency += kLaneCount) {
        const VecF32 turns = load(frequencies + frequency) * value;
        store(features + 2 * i * kFrequencyCount + frequency, sin_turns(turns));
        store(features + (2 * i + 1) * kFrequencyCount + frequency, sin_turns(turns + 0.25f));
      }
    }
    apply_linear<kInFeatures>(layer, features, block_row_count,
                              make_store_epilogue(output + first_row * kEmbedDim, kEmbedDim), group);
  });
}

// The view that starts `offset` elements later.
INLINE HeadTensorView advance_view(HeadTensorView view, int64_t offset) {
  return {static_cast<char*>(view.data) + offset * (view.is_bf16 ? 2 : 4), view.row_stride, view.is_bf16};
}

// A layer norm and a linear layer. Every thread of a parallel region must call it.
void apply_normalized_linear(const PackedLinear& layer, const float* input, int row_count, HeadTensorView output) {
  for_each_row_block(row_count, [&](int64_t first_row, int block_row_count, ThreadGroup group) {
    const float* block_input = input + first_row * kEmbedDim;
    void* block_output = advance_view(output, first_row * output.row_stride).data;
    const int row_stride = output.row_stride;
    if (kHasBf16 && output.is_bf16) {
      const auto bf16_epilogue = [=](int row, int column, VecF32 values) {
        store_bf16(static_cast<uint16_t*>(block_output) + row * row_stride + column, values);
      };
      apply_linear<kEmbedDim, true>(layer, block_input, block_row_count, bf16_epilogue, group);
    } else {
      const auto fp32_epilogue = make_store_epilogue(static_cast<float*>(block_output), row_stride);
      apply_linear<kEmbedDim, true>(layer, block_input, block_row_count, fp32_epilogue, group);
    }
  });
}

void run_key_value_projection(const PackedLinear& layer, const float* input, int row_count, HeadTensorView output) {
#pragma omp parallel
  apply_normalized_linear(layer, input, row_count, output);
}

// Runs in three passes: layer norm and input projection; attention; and output projection, residual and MLP, on blocks
// of rows that stay in cache. `key_values.data` is null for self-attention.
void run_transformer_block(const TransformerBlockWeights& weights, const float* input, int row_count,
                           VarlenLayout query_layout, HeadTensorView key_values, VarlenLayout key_layout,
                           float* output) {
  constexpr int kHiddenDim = 4 * kEmbedDim;
  const int projection_dim = weights.input_projection.out_features;
  const size_t scratch_size = kRowBlockSize * kHiddenDim + size_t(row_count) * (kEmbedDim + projection_dim);
  float* shared_hidden = static_cast<float*>(get_scratch_buffer(kSharedSlot, sizeof(float) * scratch_size));
  float* attention_output = shared_hidden + kRowBlockSize * kHiddenDim;
  float* projections = attention_output + int64_t(row_count) * kEmbedDim;

  AttentionParams attention = {};
  attention.use_bf16 = kHasBf16 && weights.use_bf16_attention;
  attention.q = {projections, projection_dim, attention.use_bf16};
  attention.k = key_values.data ? key_values : advance_view(attention.q, kEmbedDim);
  attention.v = advance_view(attention.k, kEmbedDim);
  attention.output = {attention_output, kEmbedDim, false};
  attention.query_layout = query_layout;
  attention.key_layout = key_layout;
  attention.head_count = kHeadCount;
  attention.head_dim = kEmbedDim / kHeadCount;
#pragma omp parallel
  {
    apply_normalized_linear(weights.input_projection, input, row_count, attention.q);
    apply_attention(attention);
    for_each_row_block(row_count, [&](int64_t first_row, int block_row_count, ThreadGroup group) {
      const int64_t offset = first_row * kEmbedDim;
      float* tokens = output + offset;
      apply_linear<kEmbedDim>(weights.output_projection, attention_output + offset, block_row_count,
                              make_residual_epilogue(input + offset, tokens), group);
      if (!weights.mlp_up.weights) return;
      alignas(64) float local_hidden[kRowBlockSize * kHiddenDim];
      float* hidden = group.size > 1 ? shared_hidden : local_hidden;
      const auto gelu_epilogue = [=](int row, int column, VecF32 values) {
        store(hidden + row * kHiddenDim + column, gelu(values));
      };
      group.barrier();
      apply_linear<kEmbedDim, true>(weights.mlp_up, tokens, block_row_count, gelu_epilogue, group);
      group.barrier();
      apply_linear<kHiddenDim>(weights.mlp_down, hidden, block_row_count, make_residual_epilogue(tokens, tokens),
                               group);
    });
  }
}

}  // namespace
}  // namespace radioformer::cpu

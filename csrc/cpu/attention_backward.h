// The gradients of attention.h. A task computes one head of one sequence, so its sums need no atomics. It recomputes
// the probabilities p from the saved `lse`. s denotes the scores.
#pragma once
#include "cpu/attention.h"

namespace radioformer::cpu {
namespace {

// output (key_count, head_dim) += left (key_count, kPanelWidth queries) × right (kPanelWidth queries, head_dim)
template <class Format>
void accumulate_over_queries(const int32_t* left, int key_count, const int32_t* right, int head_dim, float* output) {
  constexpr int kDepth = kPanelWidth / Format::kGroupSize;
  for (int first_key = 0; first_key < key_count; first_key += kTileRows)
    for (int column = 0; column < head_dim; column += kPanelWidth) {
      Tile<Format, kTileRows, 2> tile;
      tile.add_product(left + first_key * kDepth, kDepth, 1, right + column, head_dim, kDepth);
      float* corner = output + first_key * head_dim + column;
      tile.for_each_vector(
          [&](int i, int j, VecF32 acc) { store(corner + i * head_dim + j, load(corner + i * head_dim + j) + acc); });
    }
}

// The softmax's backward pass for one block of keys and one panel of queries. Each array has one row for each key.
template <class Format>
struct SoftmaxGradientBlock {
  static constexpr int kMaxKeyCount = kKeyBlockSize / 2;
  static constexpr int kGroupSize = Format::kGroupSize;
  static constexpr int kWordsPerKey = kPanelWidth / kGroupSize;

  // Inputs.
  alignas(64) float scores[kMaxKeyCount * kPanelWidth];
  alignas(64) float grad_p[kMaxKeyCount * kPanelWidth];
  // Outputs. A word holds adjacent queries, except in `grad_s_panel`, where it holds adjacent keys.
  alignas(64) int32_t packed_p[kMaxKeyCount * kWordsPerKey];
  alignas(64) int32_t packed_grad_s[kMaxKeyCount * kWordsPerKey];
  alignas(64) int32_t grad_s_panel[kMaxKeyCount * kWordsPerKey];

  // `lse` and `delta`, which is output · grad_output, have one element for each query. Padded keys and queries are
  // zeros, so their contributions are zero or are never stored.
  INLINE void compute_gradients(int key_count, const float* lse, const float* delta, float log2_scale,
                                float softmax_scale) {
    constexpr bool kLowPrecision = kGroupSize == 2;  // the probabilities are rounded to bf16
    for (int key = 0; key < key_count; key += kGroupSize) {
      VecF32 grad_s_by_vector[2][kGroupSize];
      UNROLL for (int g = 0; g < kGroupSize; ++g) {
        VecF32 p[2];
        VecF32 grad_s[2];
        UNROLL for (int j = 0; j < 2; ++j) {
          const int offset = (key + g) * kPanelWidth + j * kLaneCount;
          p[j] = exp2<kLowPrecision>(min(load(scores + offset) * log2_scale - load(lse + j * kLaneCount), splat(1)));
          grad_s[j] = p[j] * (load(grad_p + offset) - load(delta + j * kLaneCount)) * softmax_scale;
          grad_s_by_vector[j][g] = grad_s[j];
        }
        UNROLL for (int j = 0; j < 2; j += kGroupSize) {
          store(packed_p + (key + g) * kWordsPerKey + j * kLaneCount, Format::pack_consecutive(p + j));
          store(packed_grad_s + (key + g) * kWordsPerKey + j * kLaneCount, Format::pack_consecutive(grad_s + j));
        }
      }
      UNROLL for (int j = 0; j < 2; ++j) {
        store(grad_s_panel + key * kWordsPerKey + j * kLaneCount, Format::pack_interleaved(grad_s_by_vector[j]));
      }
    }
  }
};

INLINE float compute_row_dot(const HeadMatrix& a, const HeadMatrix& b, int row, int head_dim) {
  VecF32 sums = {};
  for (int column = 0; column < head_dim; column += kLaneCount)
    sums += a.load_vector(row, column) * b.load_vector(row, column);
  return reduce_add(sums);
}

template <class Format>
void compute_head_gradients(const AttentionParams& params, int sequence, int head) {
  using Packer = HeadPacker<Format>;
  using Block = SoftmaxGradientBlock<Format>;
  constexpr int kGroupSize = Format::kGroupSize;
  const int head_dim = params.head_dim;
  const HeadMatrix q(params.q, params.query_layout, sequence, head, head_dim);
  const HeadMatrix k(params.k, params.key_layout, sequence, head, head_dim);
  const HeadMatrix v(params.v, params.key_layout, sequence, head, head_dim);
  const HeadMatrix output(params.output, params.query_layout, sequence, head, head_dim);
  const HeadMatrix grad_q(params.grad_q, params.query_layout, sequence, head, head_dim);
  const HeadMatrix grad_k(params.grad_k, params.key_layout, sequence, head, head_dim);
  const HeadMatrix grad_v(params.grad_v, params.key_layout, sequence, head, head_dim);
  const HeadMatrix grad_output(params.grad_output, params.query_layout, sequence, head, head_dim);
  const int words_per_row = head_dim / kGroupSize;
  const int padded_key_count = round_up(k.row_count, kTileRows);
  const float log2_scale = get_log2_scale(head_dim);
  const float softmax_scale = 1 / __builtin_sqrtf(head_dim);
  const float* lse = get_lse(params, sequence, head);

  // Five arrays of at most `array_size` words.
  const size_t array_size = size_t(padded_key_count) * head_dim;
  float* grad_k_acc = static_cast<float*>(get_scratch_buffer(kThreadLocalSlot, 5 * sizeof(float) * array_size));
  float* grad_v_acc = grad_k_acc + array_size;
  int32_t* k_column_groups = reinterpret_cast<int32_t*>(grad_v_acc + array_size);
  int32_t* v_column_groups = k_column_groups + array_size;
  int32_t* k_row_groups = v_column_groups + array_size;
  std::memset(grad_k_acc, 0, 2 * sizeof(float) * array_size);  // and grad_v_acc
  Packer::pack_column_groups(k, padded_key_count, head_dim, k_column_groups);
  Packer::pack_column_groups(v, padded_key_count, head_dim, v_column_groups);
  Packer::pack_row_groups(k, 0, padded_key_count, head_dim, k_row_groups);

  alignas(64) int32_t q_panel[kMaxHeadDim * kPanelWidth];
  alignas(64) int32_t q_row_groups[kMaxHeadDim * kPanelWidth];
  alignas(64) int32_t grad_output_panel[kMaxHeadDim * kPanelWidth];
  alignas(64) int32_t grad_output_row_groups[kMaxHeadDim * kPanelWidth];
  alignas(64) float grad_q_acc[kMaxHeadDim * kPanelWidth];
  Block block;
  const VecF32 ones[2] = {splat(1), splat(1)};

  for (int first_query = 0; first_query < q.row_count; first_query += kPanelWidth) {
    Packer::pack_transposed(q, first_query, kPanelWidth, head_dim, q_panel);
    Packer::pack_transposed(grad_output, first_query, kPanelWidth, head_dim, grad_output_panel);
    Packer::pack_row_groups(q, first_query, kPanelWidth, head_dim, q_row_groups);
    Packer::pack_row_groups(grad_output, first_query, kPanelWidth, head_dim, grad_output_row_groups);
    alignas(64) float panel_lse[kPanelWidth] = {};
    alignas(64) float panel_delta[kPanelWidth] = {};
    for (int i = 0; i < min(kPanelWidth, q.row_count - first_query); ++i) {
      panel_lse[i] = lse[int64_t(first_query + i) * params.head_count];
      panel_delta[i] = compute_row_dot(output, grad_output, first_query + i, head_dim);
    }
    std::memset(grad_q_acc, 0, sizeof(float) * head_dim * kPanelWidth);

    for (int first_key = 0; first_key < padded_key_count; first_key += Block::kMaxKeyCount) {
      const int key_count = min(Block::kMaxKeyCount, padded_key_count - first_key);
      const int64_t offset = int64_t(first_key) * words_per_row;
      multiply_panel<Format, 2>(k_column_groups + offset, words_per_row, 1, key_count, words_per_row, q_panel,
                                block.scores);
      multiply_panel<Format, 2>(v_column_groups + offset, words_per_row, 1, key_count, words_per_row, grad_output_panel,
                                block.grad_p);
      block.compute_gradients(key_count, panel_lse, panel_delta, log2_scale, softmax_scale);
      multiply_panel<Format, 2>(k_row_groups + offset, 1, head_dim, head_dim, key_count / kGroupSize,
                                block.grad_s_panel, grad_q_acc, ones);
      accumulate_over_queries<Format>(block.packed_p, key_count, grad_output_row_groups, head_dim,
                                      grad_v_acc + offset * kGroupSize);
      accumulate_over_queries<Format>(block.packed_grad_s, key_count, q_row_groups, head_dim,
                                      grad_k_acc + offset * kGroupSize);
    }
    unpack_transposed(grad_q_acc, ones, grad_q, first_query, kPanelWidth, head_dim);
  }

  for (int64_t row = 0; row < k.row_count; ++row)
    for (int column = 0; column < head_dim; column += kLaneCount) {
      grad_k.store_vector(row, column, load(grad_k_acc + row * head_dim + column));
      grad_v.store_vector(row, column, load(grad_v_acc + row * head_dim + column));
    }
}

void run_attention_backward(const AttentionParams& params) {
  const auto run_task = params.use_bf16 ? compute_head_gradients<Bf16Format> : compute_head_gradients<Fp32Format>;
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < int64_t(params.query_layout.sequence_count) * params.head_count; ++task)
    run_task(params, task / params.head_count, task % params.head_count);
}

}  // namespace
}  // namespace radioformer::cpu

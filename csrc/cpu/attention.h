// softmax(Q Kᵀ / √head_dim) V on packed rows, for a head_dim of 32, 64, 96 or 128.
//
// Scores are stored transposed, with one query in each lane and one key in each row. The softmax then needs no
// reductions across lanes, and the cost is linear in the key count. Keys are processed in blocks that fit L1, with an
// online softmax.
#pragma once
#include "cpu/gemm_microkernel.h"
#include "cpu/kernel_params.h"

namespace radioformer::cpu {
namespace {

constexpr int kMaxHeadDim = 128;
constexpr int kKeyBlockSize = 128;
constexpr int kQueryBlockSize = 128;  // the queries of one task: enough to amortize packing the keys
constexpr float kMaskValue = -1e30f;

INLINE int64_t get_first_row(const VarlenLayout& layout, int sequence) {
  return layout.cu_seqlens ? layout.cu_seqlens[sequence] : int64_t(sequence) * layout.max_seqlen;
}

// One head of one sequence: (row_count, head_dim). Rows past the end load as zeros, and stores to them are dropped.
struct HeadMatrix {
  char* data;
  int64_t byte_stride;
  int row_count;
  bool is_bf16;

  HeadMatrix(HeadTensorView tensor, VarlenLayout layout, int sequence, int head, int head_dim)
      : is_bf16(tensor.is_bf16) {
    const int64_t first_row = get_first_row(layout, sequence);
    const int64_t element_size = is_bf16 ? 2 : 4;
    row_count = layout.cu_seqlens ? layout.cu_seqlens[sequence + 1] - first_row : layout.max_seqlen;
    byte_stride = tensor.row_stride * element_size;
    data = static_cast<char*>(tensor.data) + first_row * byte_stride + head * head_dim * element_size;
  }

  INLINE VecF32 load_vector(int row, int column) const {
    if (row >= row_count) return VecF32{};
    return is_bf16 ? load_bf16(data + row * byte_stride + 2 * column) : load(data + row * byte_stride + 4 * column);
  }

  INLINE void store_vector(int row, int column, VecF32 values) const {
    if (row >= row_count) return;
    if (is_bf16) store_bf16(data + row * byte_stride + 2 * column, values);
    else store(data + row * byte_stride + 4 * column, values);
  }
};

// The `lse` of the first query of a sequence. Those of the next queries are `head_count` elements apart.
INLINE float* get_lse(const AttentionParams& params, int sequence, int head) {
  return params.lse + get_first_row(params.query_layout, sequence) * params.head_count + head;
}

// Packs a HeadMatrix as an operand of `Tile`. A word holds kGroupSize adjacent columns or kGroupSize adjacent rows.
template <class Format>
struct HeadPacker {
  static constexpr int kGroupSize = Format::kGroupSize;

  static INLINE VecI32 load_row_words(const HeadMatrix& matrix, int row, int first_word) {
    if (kGroupSize == 2 && matrix.is_bf16)
      return row < matrix.row_count ? load<VecI32>(matrix.data + row * matrix.byte_stride + 4 * first_word) : VecI32{};
    VecF32 vectors[kGroupSize];
    UNROLL for (int g = 0; g < kGroupSize; ++g) {
      vectors[g] = matrix.load_vector(row, first_word * kGroupSize + g * kLaneCount);
    }
    return Format::pack_consecutive(vectors);
  }

  // packed: (row_count, head_dim / kGroupSize)
  static void pack_column_groups(const HeadMatrix& matrix, int row_count, int head_dim, int32_t* packed) {
    for (int row = 0; row < row_count; ++row)
      for (int word = 0; word < head_dim / kGroupSize; word += kLaneCount) {
        store(packed, load_row_words(matrix, row, word));
        packed += kLaneCount;
      }
  }

  // packed: (row_count / kGroupSize, head_dim)
  static void pack_row_groups(const HeadMatrix& matrix, int first_row, int row_count, int head_dim, int32_t* packed) {
    for (int row = first_row; row < first_row + row_count; row += kGroupSize)
      for (int column = 0; column < head_dim; column += kLaneCount) {
        VecF32 vectors[kGroupSize];
        UNROLL for (int g = 0; g < kGroupSize; ++g) vectors[g] = matrix.load_vector(row + g, column);
        store(packed, Format::pack_interleaved(vectors));
        packed += kLaneCount;
      }
  }

  // packed: (head_dim / kGroupSize, kPanelWidth), with one row of `matrix` in each of the first `row_count` lanes.
  static void pack_transposed(const HeadMatrix& matrix, int first_row, int row_count, int head_dim, int32_t* packed) {
    for (int lane = 0; lane < row_count; lane += kLaneCount)
      for (int word = 0; word < head_dim / kGroupSize; word += kLaneCount) {
        VecI32 tile[kLaneCount];
        UNROLL for (int i = 0; i < kLaneCount; ++i) tile[i] = load_row_words(matrix, first_row + lane + i, word);
        transpose(tile);
        UNROLL for (int i = 0; i < kLaneCount; ++i) store(packed + (word + i) * kPanelWidth + lane, tile[i]);
      }
  }
};

// Multiplies each lane of `panel`, (head_dim, kPanelWidth), by its scale, and stores it as a row of `matrix`.
void unpack_transposed(const float* panel, const VecF32* scales, const HeadMatrix& matrix, int first_row, int row_count,
                       int head_dim) {
  for (int lane = 0; lane < row_count; lane += kLaneCount)
    for (int column = 0; column < head_dim; column += kLaneCount) {
      VecI32 tile[kLaneCount];
      UNROLL for (int i = 0; i < kLaneCount; ++i) {
        tile[i] = VecI32(load(panel + (column + i) * kPanelWidth + lane) * scales[lane / kLaneCount]);
      }
      transpose(tile);
      UNROLL for (int i = 0; i < kLaneCount; ++i) matrix.store_vector(first_row + lane + i, column, VecF32(tile[i]));
    }
}

// output (row_count, kPanelWidth) = left (row_count, depth) × panel (depth, kPanelWidth), plus `output` times `rescale`
// unless that is null. Only the first kVectorCount vectors of each row are computed.
template <class Format, int kVectorCount>
void multiply_panel(const int32_t* left, int left_row_stride, int left_depth_stride, int row_count, int depth,
                    const int32_t* panel, float* output, const VecF32* rescale = nullptr) {
  for (int first_row = 0; first_row < row_count; first_row += kTileRows) {
    Tile<Format, kTileRows, kVectorCount> tile;
    if (rescale) {
      UNROLL for (int i = 0; i < kTileRows; ++i) {
        UNROLL for (int j = 0; j < kVectorCount; ++j) {
          tile.acc[i][j] = load(output + i * kPanelWidth + j * kLaneCount) * rescale[j];
        }
      }
    }
    tile.add_product(left + first_row * left_row_stride, left_row_stride, left_depth_stride, panel, kPanelWidth, depth);
    tile.for_each_vector([&](int i, int j, VecF32 acc) { store(output + i * kPanelWidth + j, acc); });
    output += kTileRows * kPanelWidth;
  }
}

// The factor from q · k to a base-2 logit.
INLINE float get_log2_scale(int head_dim) { return kLog2E / __builtin_sqrtf(head_dim); }

// One step of the online softmax, for one vector of queries and `key_count` keys. `scores` and `probabilities` have
// rows of kPanelWidth. Updates `row_max` and `row_sum`, and returns the factor that rescales the earlier blocks.
template <class Format>
INLINE VecF32 update_softmax(float* scores, int key_count, float scale, VecF32& row_max, VecF32& row_sum,
                             int32_t* probabilities) {
  constexpr int kGroupSize = Format::kGroupSize;
  constexpr bool kLowPrecision = kGroupSize == 2;  // the probabilities are rounded to bf16
  if (key_count % 2) store(scores + key_count * kPanelWidth, splat(kMaskValue));
  VecF32 maxima[2] = {load(scores), load(scores)};
  for (int key = 0; key < key_count; key += 2) {
    UNROLL for (int g = 0; g < 2; ++g) maxima[g] = max(maxima[g], load(scores + (key + g) * kPanelWidth));
  }
  const VecF32 new_max = max(row_max, max(maxima[0], maxima[1]) * scale);
  const VecF32 rescale = exp2(row_max - new_max);
  row_max = new_max;
  VecF32 block_sum = {};
#pragma GCC unroll 4
  for (int key = 0; key < key_count; key += kGroupSize) {
    VecF32 p[kGroupSize];
    UNROLL for (int g = 0; g < kGroupSize; ++g) {
      p[g] = exp2<kLowPrecision>(load(scores + (key + g) * kPanelWidth) * scale - new_max);
    }
    block_sum += kGroupSize == 2 ? p[0] + p[kGroupSize - 1] : p[0];
    store(probabilities + key / kGroupSize * kPanelWidth, Format::pack_interleaved(p));
  }
  row_sum = row_sum * rescale + block_sum;
  return rescale;
}

// The attention of kVectorCount vectors of queries, from `first_query`, to all keys. `lse` may be null.
template <class Format, int kVectorCount>
void attend_query_panel(const AttentionParams& params, const HeadMatrix& q, const HeadMatrix& output, int first_query,
                        int key_count, const int32_t* packed_k, const int32_t* packed_v, float* lse) {
  constexpr int kGroupSize = Format::kGroupSize;
  constexpr int kQueryCount = kVectorCount * kLaneCount;
  const int head_dim = params.head_dim;
  const int words_per_row = head_dim / kGroupSize;
  const float scale = get_log2_scale(head_dim);
  alignas(64) int32_t q_panel[kMaxHeadDim * kPanelWidth];
  alignas(64) int32_t probabilities[kKeyBlockSize / kGroupSize * kPanelWidth];
  alignas(64) float scores[kKeyBlockSize * kPanelWidth];
  alignas(64) float acc[kMaxHeadDim * kPanelWidth];
  HeadPacker<Format>::pack_transposed(q, first_query, kQueryCount, head_dim, q_panel);
  VecF32 row_max[kVectorCount];
  VecF32 row_sum[kVectorCount];
  for (int j = 0; j < kVectorCount; ++j) {
    row_max[j] = splat(kMaskValue);
    row_sum[j] = VecF32{};
  }
  if (key_count == 0) std::memset(acc, 0, sizeof(float) * head_dim * kPanelWidth);

  for (int first_key = 0; first_key < key_count; first_key += kKeyBlockSize) {
    const int block_size = min(kKeyBlockSize, key_count - first_key);
    const int64_t offset = int64_t(first_key) * words_per_row;
    multiply_panel<Format, kVectorCount>(packed_k + offset, words_per_row, 1, block_size, words_per_row, q_panel,
                                         scores);
    VecF32 rescale[kVectorCount];
    for (int j = 0; j < kVectorCount; ++j)
      rescale[j] = update_softmax<Format>(scores + j * kLaneCount, block_size, scale, row_max[j], row_sum[j],
                                          probabilities + j * kLaneCount);
    multiply_panel<Format, kVectorCount>(packed_v + offset, 1, head_dim, head_dim, ceil_div(block_size, kGroupSize),
                                         probabilities, acc, first_key ? rescale : nullptr);
  }

  VecF32 inverse_sum[kVectorCount];
  for (int j = 0; j < kVectorCount; ++j) inverse_sum[j] = 1 / max(row_sum[j], splat(1e-30f));
  unpack_transposed(acc, inverse_sum, output, first_query, kQueryCount, head_dim);
  if (!lse) return;
  for (int i = 0; i < min(kQueryCount, q.row_count - first_query); ++i) {
    const int vector = i / kLaneCount;
    const int lane = i % kLaneCount;
    lse[int64_t(first_query + i) * params.head_count] = row_max[vector][lane] + __builtin_log2f(row_sum[vector][lane]);
  }
}

// One task: kQueryBlockSize queries of one head of one sequence.
template <class Format>
void attend_query_block(const AttentionParams& params, int sequence, int head, int block_index) {
  const int head_dim = params.head_dim;
  const HeadMatrix q(params.q, params.query_layout, sequence, head, head_dim);
  const HeadMatrix k(params.k, params.key_layout, sequence, head, head_dim);
  const HeadMatrix v(params.v, params.key_layout, sequence, head, head_dim);
  const HeadMatrix output(params.output, params.query_layout, sequence, head, head_dim);
  const int begin = block_index * kQueryBlockSize;
  const int end = min(begin + kQueryBlockSize, q.row_count);
  if (begin >= end) return;
  const int padded_key_count = round_up(k.row_count, kTileRows);
  const size_t word_count = size_t(padded_key_count) * head_dim / Format::kGroupSize;
  int32_t* packed_k = static_cast<int32_t*>(get_scratch_buffer(kThreadLocalSlot, 2 * sizeof(int32_t) * word_count));
  int32_t* packed_v = packed_k + word_count;
  HeadPacker<Format>::pack_column_groups(k, padded_key_count, head_dim, packed_k);
  HeadPacker<Format>::pack_row_groups(v, 0, padded_key_count, head_dim, packed_v);
  float* lse = params.lse ? get_lse(params, sequence, head) : nullptr;
  for (int first_query = begin; first_query < end; first_query += kPanelWidth) {
    const auto attend_panel =
        end - first_query > kLaneCount ? attend_query_panel<Format, 2> : attend_query_panel<Format, 1>;
    attend_panel(params, q, output, first_query, k.row_count, packed_k, packed_v, lse);
  }
}

// Every thread of a parallel region must call this. Tasks of variable-length sequences are scheduled dynamically. Equal
// tasks are scheduled in row order, so that a thread reads the queries that it has just projected.
void apply_attention(const AttentionParams& params) {
  const int block_count = ceil_div(params.query_layout.max_seqlen, kQueryBlockSize);
  const int64_t task_count = int64_t(params.query_layout.sequence_count) * params.head_count * block_count;
  const auto attend_block = params.use_bf16 ? attend_query_block<Bf16Format> : attend_query_block<Fp32Format>;
  const auto run_task = [&](int64_t task) {
    attend_block(params, task / params.head_count / block_count, task % params.head_count,
                 task / params.head_count % block_count);
  };
  if (params.query_layout.cu_seqlens || params.key_layout.cu_seqlens) {
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < task_count; ++task) run_task(task);
  } else {
#pragma omp for schedule(static)
    for (int64_t task = 0; task < task_count; ++task) run_task(task);
  }
}

void run_attention(const AttentionParams& params) {
#pragma omp parallel
  apply_attention(params);
}

}  // namespace
}  // namespace radioformer::cpu

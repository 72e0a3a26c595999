// The microkernel of every matrix product, a template over four number formats.
//
// Each format packs `kGroupSize` numbers into a 32-bit word. `accumulate` adds the dot products of one broadcast word
// of the left matrix with a vector of words of the right matrix, so a format that packs more numbers is faster.
//
// With RADIOFORMER_EMULATED, AVX2 instructions compute the int8 and bf16 products of the avx512_bf16 build. The two
// builds then differ only in the order of fp32 sums across lanes, and in subnormal numbers, which AVX-512 flushes.
#pragma once
#include "cpu/simd.h"

namespace radioformer::cpu {
namespace {

#ifdef RADIOFORMER_EMULATED
constexpr bool kIsEmulated = true;
#else
constexpr bool kIsEmulated = false;
#endif

struct Fp32Format {
  using Accumulator = VecF32;
  static constexpr int kGroupSize = 1;
  static INLINE Accumulator accumulate(Accumulator acc, VecI32 a, VecI32 b) { return acc + VecF32(a) * VecF32(b); }
  static INLINE VecI32 pack_consecutive(const VecF32* x) { return VecI32(x[0]); }
  static INLINE VecI32 pack_interleaved(const VecF32* x) { return VecI32(x[0]); }
};

#ifdef __AVX512BF16__
constexpr bool kHasBf16 = true;
struct Bf16Format {
  using Accumulator = VecF32;
  static constexpr int kGroupSize = 2;
  static INLINE Accumulator accumulate(Accumulator acc, VecI32 a, VecI32 b) {
    return _mm512_dpbf16_ps(acc, __m512bh(a), __m512bh(b));
  }
  // These two pack kGroupSize vectors into one: concatenated, or with the numbers of one lane in one word.
  static INLINE VecI32 pack_consecutive(const VecF32* x) { return VecI32(_mm512_cvtne2ps_pbh(x[1], x[0])); }
  static INLINE VecI32 pack_interleaved(const VecF32* x) {
    VecI32 order;
    UNROLL for (int i = 0; i < kLaneCount; ++i) order[i] = i | (i + kLaneCount) << 16;
    return VecI32(_mm512_permutexvar_epi16(__m512i(order), __m512i(pack_consecutive(x))));
  }
};
#elif defined(RADIOFORMER_EMULATED)
constexpr bool kHasBf16 = true;
struct Bf16Format {
  using Accumulator = VecF32;
  static constexpr int kGroupSize = 2;
  // vdpbf16ps: two fused multiply-adds, of the high halves of the words and then of the low halves.
  static INLINE Accumulator accumulate(Accumulator acc, VecI32 a, VecI32 b) {
    acc = _mm256_fmadd_ps(VecF32(a & ~0xffff), VecF32(b & ~0xffff), acc);
    return _mm256_fmadd_ps(VecF32(a << 16), VecF32(b << 16), acc);
  }
  static INLINE VecI32 pack_consecutive(const VecF32* x) {
    const Register packed = _mm256_packus_epi32(Register(round_to_bf16(x[0])), Register(round_to_bf16(x[1])));
    return VecI32(_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
  }
  static INLINE VecI32 pack_interleaved(const VecF32* x) {
    return VecI32(round_to_bf16(x[0]) | round_to_bf16(x[1]) << 16);
  }
};
#else
constexpr bool kHasBf16 = false;
using Bf16Format = Fp32Format;
#endif

#if defined(__AVX512VNNI__)
#define VNNI(name) _mm512_##name##_epi32
#elif defined(__AVXVNNI__)
#define VNNI(name) _mm256_##name##_avx_epi32
#endif

// Activations have 12 bits, so that their products with 16-bit weights can be summed in 32 bits.
struct Int16Format {
  using Accumulator = VecI32;
  static constexpr int kGroupSize = 2;
  static constexpr int kMaxActivation = 4095;
  static INLINE Accumulator accumulate(Accumulator acc, VecI32 a, VecI32 b) {
#ifdef VNNI
    return VecI32(VNNI(dpwssd)(Register(acc), Register(a), Register(b)));
#else
    return acc + VecI32(SIMD(madd_epi16)(Register(a), Register(b)));
#endif
  }
  // Stores two vectors of activations from element `index` of `row`.
  // Packing interleaves their 128-bit parts, and the shuffle undoes that.
  static INLINE void store_quantized(int32_t* row, int index, VecI32 first, VecI32 second) {
    VecI32 order;
    UNROLL for (int i = 0; i < kLaneCount; ++i) {
      order[i] = i % (kLaneCount / 2) / 2 * 4 + i / (kLaneCount / 2) * 2 + i % 2;
    }
    store(row + index / 2, __builtin_shuffle(VecI32(SIMD(packus_epi32)(Register(first), Register(second))), order));
  }
};

#if defined(VNNI) || defined(RADIOFORMER_EMULATED)
constexpr bool kHasInt8 = true;
struct Int8Format {
  using Accumulator = VecI32;
  static constexpr int kGroupSize = 4;
  static constexpr int kMaxActivation = 255;
  static INLINE Accumulator accumulate(Accumulator acc, VecI32 a, VecI32 b) {
#ifdef VNNI
    return VecI32(VNNI(dpbusd)(Register(acc), Register(a), Register(b)));
#else
    // vpmaddubsw would saturate at 16 bits, so the bytes are extended first: a's as unsigned, b's as signed.
    const Register b_even = _mm256_srai_epi16(_mm256_slli_epi16(Register(b), 8), 8);
    const Register even_sums = _mm256_madd_epi16(Register(a & 0x00ff00ff), b_even);
    const Register odd_sums = _mm256_madd_epi16(_mm256_srli_epi16(Register(a), 8), _mm256_srai_epi16(Register(b), 8));
    return acc + VecI32(even_sums) + VecI32(odd_sums);
#endif
  }
  static INLINE void store_quantized(int32_t* row, int index, VecI32 first, VecI32 second) {
    VecI32 order;
    UNROLL for (int i = 0; i < kLaneCount; ++i) order[i] = i % (kLaneCount / 4) * 4 + i / (kLaneCount / 4);
    const Register int16_values = SIMD(packus_epi32)(Register(first), Register(second));
    const VecI32 bytes = __builtin_shuffle(VecI32(SIMD(packus_epi16)(int16_values, int16_values)), order);
    std::memcpy(row + index / 4, &bytes, 2 * kLaneCount);
  }
};
#else
constexpr bool kHasInt8 = false;
using Int8Format = Int16Format;
#endif

// kRowCount × kVectorCount accumulators, held in registers.
template <class Format, int kRowCount, int kVectorCount>
struct Tile {
  typename Format::Accumulator acc[kRowCount][kVectorCount];

  INLINE Tile() {
    UNROLL for (int i = 0; i < kRowCount; ++i) {
      UNROLL for (int j = 0; j < kVectorCount; ++j) acc[i][j] = typename Format::Accumulator{};
    }
  }

  // Adds left × right over `depth` words. Word (i, d) of the left matrix is left[i * left_row_stride + d *
  // left_depth_stride], and row d of the right matrix starts at right[d * right_stride].
  INLINE void add_product(const int32_t* left, int left_row_stride, int left_depth_stride, const int32_t* right,
                          int right_stride, int depth) {
#pragma GCC unroll 2
    for (int d = 0; d < depth; ++d) {
      VecI32 b[kVectorCount];
      UNROLL for (int j = 0; j < kVectorCount; ++j) b[j] = load<VecI32>(right + j * kLaneCount);
      UNROLL for (int i = 0; i < kRowCount; ++i) {
        const VecI32 a = VecI32(SIMD(set1_epi32)(left[i * left_row_stride]));
        UNROLL for (int j = 0; j < kVectorCount; ++j) acc[i][j] = Format::accumulate(acc[i][j], a, b[j]);
      }
      left += left_depth_stride;
      right += right_stride;
    }
  }

  // Calls function(row, first column, accumulator) for each accumulator.
  template <class Function>
  INLINE void for_each_vector(Function function) const {
    UNROLL for (int i = 0; i < kRowCount; ++i) {
      UNROLL for (int j = 0; j < kVectorCount; ++j) function(i, j * kLaneCount, acc[i][j]);
    }
  }
};

}  // namespace
}  // namespace radioformer::cpu

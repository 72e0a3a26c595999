// The vector types of this build, and the operations on them that the kernels need.
//
// Everything under csrc/cpu/ that is compiled per instruction set has internal linkage and uses no standard
// containers. Otherwise the linker could pick an AVX-512 copy of an inline function for the AVX2 build.
#pragma once
#include <immintrin.h>

#include <cstdint>
#include <cstring>

#include "common/macros.h"

#define INLINE inline __attribute__((always_inline))

namespace radioformer::cpu {
namespace {

#ifdef __AVX512F__
#define SIMD(name) _mm512_##name
constexpr int kLaneCount = 16;
constexpr int kTileRows = 8;  // a tile is two vectors wide, so half of the registers are accumulators
using Register = __m512i;
#else
#define SIMD(name) _mm256_##name
constexpr int kLaneCount = 8;
constexpr int kTileRows = 4;
using Register = __m256i;
#endif
constexpr int kPanelWidth = 2 * kLaneCount;  // the columns of a tile
constexpr float kLog2E = 1.44269504f;

using VecF32 = float __attribute__((vector_size(4 * kLaneCount)));
using VecI32 = int32_t __attribute__((vector_size(4 * kLaneCount)));
using VecU32 = uint32_t __attribute__((vector_size(4 * kLaneCount)));
using VecU16 = uint16_t __attribute__((vector_size(2 * kLaneCount)));

template <class T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}
INLINE VecF32 min(VecF32 a, VecF32 b) { return SIMD(min_ps)(a, b); }
INLINE VecF32 max(VecF32 a, VecF32 b) { return SIMD(max_ps)(a, b); }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class T = VecF32>
INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}
template <class T>
INLINE void store(void* destination, T value) {
  std::memcpy(destination, &value, sizeof value);
}

template <int kByteCount>
INLINE __m128i load_low(const void* source) {
  return kByteCount == 8 ? _mm_loadu_si64(source) : load<__m128i>(source);
}

INLINE VecF32 splat(float x) { return SIMD(set1_ps)(x); }
INLINE VecI32 round_to_int(VecF32 x) { return VecI32(SIMD(cvtps_epi32)(x)); }
INLINE VecF32 to_float(VecI32 x) { return __builtin_convertvector(x, VecF32); }
INLINE VecF32 relu(VecF32 x) { return max(x, VecF32{}); }
INLINE VecF32 load_bytes(const uint8_t* source) {
  return to_float(VecI32(SIMD(cvtepu8_epi32)(load_low<kLaneCount>(source))));
}

#ifdef __AVX512F__
using HalfRegister = __m256i;
#else
using HalfRegister = __m128i;
#endif
INLINE VecF32 load_fp16(const uint16_t* source) { return SIMD(cvtph_ps)(load<HalfRegister>(source)); }
INLINE void store_fp16(uint16_t* destination, VecF32 x) {
  store(destination, SIMD(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE VecF32 load_bf16(const void* source) {
  return VecF32(VecI32(SIMD(cvtepu16_epi32)(load<HalfRegister>(source))) << 16);
}
// Rounds x to the nearest bf16, ties to even. The result is in the low 16 bits of each lane.
INLINE VecU32 round_to_bf16(VecF32 x) {
  const VecU32 bits = VecU32(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE void store_bf16(void* destination, VecF32 x) {
#ifdef __AVX512BF16__
  store(destination, _mm512_cvtneps_pbh(x));
#else
  store(destination, __builtin_convertvector(round_to_bf16(x), VecU16));
#endif
}

// Prefetches into L2. The address need not be valid.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Combines the lanes with `op`, a function of two __m128.
template <class Op>
INLINE float reduce_lanes(VecF32 x, Op op) {
#ifdef __AVX512F__
  __m128 y = op(op(_mm512_castps512_ps128(x), _mm512_extractf32x4_ps(x, 1)),
                op(_mm512_extractf32x4_ps(x, 2), _mm512_extractf32x4_ps(x, 3)));
#else
  __m128 y = op(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
#endif
  y = op(y, _mm_movehl_ps(y, y));
  return op(y, _mm_movehdup_ps(y))[0];
}
INLINE float reduce_add(VecF32 x) {
  return reduce_lanes(x, [](__m128 a, __m128 b) { return a + b; });
}
INLINE float reduce_min(VecF32 x) {
  return reduce_lanes(x, [](__m128 a, __m128 b) { return _mm_min_ps(a, b); });
}
INLINE float reduce_max(VecF32 x) {
  return reduce_lanes(x, [](__m128 a, __m128 b) { return _mm_max_ps(a, b); });
}

// Transposes kLaneCount × kLaneCount words in place.
INLINE void transpose(VecI32 (&tile)[kLaneCount]) {
  VecI32 low_indices;
  VecI32 high_indices;
  UNROLL for (int i = 0; i < kLaneCount; ++i) {
    low_indices[i] = i / 2 + i % 2 * kLaneCount;
    high_indices[i] = low_indices[i] + kLaneCount / 2;
  }
  UNROLL for (int pass = 1; pass < kLaneCount; pass *= 2) {
    VecI32 next[kLaneCount];
    UNROLL for (int i = 0; i < kLaneCount / 2; ++i) {
      next[2 * i] = __builtin_shuffle(tile[i], tile[i + kLaneCount / 2], low_indices);
      next[2 * i + 1] = __builtin_shuffle(tile[i], tile[i + kLaneCount / 2], high_indices);
    }
    UNROLL for (int i = 0; i < kLaneCount; ++i) tile[i] = next[i];
  }
}

template <int kTermCount>
INLINE VecF32 evaluate_polynomial(VecF32 x, const float (&coefficients)[kTermCount]) {
  VecF32 y = splat(coefficients[kTermCount - 1]);
  UNROLL for (int i = kTermCount - 2; i >= 0; --i) y = y * x + coefficients[i];
  return y;
}

// The polynomials below are minimax fits.

// 2^x for x < 127, with a relative error of 1e-7, or 8e-5 if kLowPrecision. The result is at least 2^-80, because
// subnormal numbers are slow.
template <bool kLowPrecision = false>
INLINE VecF32 exp2(VecF32 x) {
  x = max(splat(-80), x);
  const VecI32 exponent = round_to_int(x);
  const VecF32 fraction = x - to_float(exponent);
  const VecF32 y = kLowPrecision
                       ? evaluate_polynomial(fraction, {0.9999280728f, 0.6932609869f, 0.2426111271f, 0.05517166453f})
                       : evaluate_polynomial(fraction, {1.000000072f, 0.6931469671f, 0.2402211959f, 0.05550713093f,
                                                        0.009675547380f, 0.001327654748f});
  return VecF32(VecI32(y) + (exponent << 23));
}

// With an absolute error of 2e-4.
INLINE VecF32 gelu(VecF32 x) {
  const VecF32 clamped = min(max(x, splat(-3.9f)), splat(3.9f));
  return x * (0.5f + clamped * evaluate_polynomial(clamped * clamped,
                                                   {0.3978745888f, -6.456899097e-2f, 8.775493587e-3f, -8.159493292e-4f,
                                                    4.831389826e-5f, -1.625713569e-6f, 2.350394024e-8f}));
}

// sin(2π turns), with an absolute error of 6e-6.
INLINE VecF32 sin_turns(VecF32 turns) {
  const VecF32 t = turns - to_float(round_to_int(turns));
  return t * evaluate_polynomial(t * t, {6.283055805f, -41.33121486f, 81.36682403f, -74.47805388f, 32.78149166f});
}

}  // namespace
}  // namespace radioformer::cpu

// The SIMD counterpart of `ScalarOps` in common/scalar_ops.h.
#pragma once
#include "cpu/simd.h"

namespace radioformer::cpu {
namespace {

struct SimdOps {
  using Float = VecF32;
  using Int = VecI32;
  static constexpr int kLaneCount = cpu::kLaneCount;

  INLINE static Float load(const float* source) { return cpu::load(source); }
  INLINE static Int load(const int32_t* source) { return cpu::load<Int>(source); }
  INLINE static void store(float* destination, Float x) { cpu::store(destination, x); }
  INLINE static void store(int32_t* destination, Int x) { cpu::store(destination, x); }
  INLINE static Int iota(int first) {
    Int x;
    UNROLL for (int i = 0; i < kLaneCount; ++i) x[i] = i;
    return x + first;
  }
  INLINE static Float to_float(Int x) { return cpu::to_float(x); }
  INLINE static Int to_int(Float x) { return __builtin_convertvector(x, Int); }
  INLINE static Float sqrt(Float x) { return SIMD(sqrt_ps)(x); }
  INLINE static Float mul_add(Float a, Float b, Float c) { return SIMD(fmadd_ps)(a, b, c); }
  INLINE static Float min(Float a, Float b) { return cpu::min(a, b); }
  INLINE static Float max(Float a, Float b) { return cpu::max(a, b); }
#ifdef __AVX512F__
  INLINE static bool any(Int mask) { return _mm512_movepi32_mask(Register(mask)); }
#else
  INLINE static bool any(Int mask) { return _mm256_movemask_ps(Float(mask)); }
#endif
};

}  // namespace
}  // namespace radioformer::cpu

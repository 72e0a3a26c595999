// Per-element code is a template over an `Ops` type: `ScalarOps` for a CUDA thread or a portable loop, and
// `cpu::SimdOps` for SIMD. The operations are correctly rounded and the compiler may not contract them, so a simulation
// has the same bits on every device. That matters, because a near tie between two paths changes whole shadow regions.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/macros.h"

namespace radioformer {

constexpr float kInfiniteCost = 1e30f;  // finite, so that a few products with it do not overflow

struct ScalarOps {
  using Float = float;
  using Int = int32_t;
  static constexpr int kLaneCount = 1;

  template <class T>
  HOST_DEVICE static T load(const T* source) {
    return *source;
  }
  template <class T>
  HOST_DEVICE static void store(T* destination, T x) {
    *destination = x;
  }
  HOST_DEVICE static Int iota(int first) { return first; }
  HOST_DEVICE static Float to_float(Int x) { return Float(x); }
  HOST_DEVICE static Int to_int(Float x) { return Int(x); }
  HOST_DEVICE static Float sqrt(Float x) { return sqrtf(x); }
  // Rounds twice here and once in `SimdOps`, so the simulator does not use it.
  HOST_DEVICE static Float mul_add(Float a, Float b, Float c) { return a * b + c; }
  HOST_DEVICE static Float min(Float a, Float b) { return a < b ? a : b; }
  HOST_DEVICE static Float max(Float a, Float b) { return a > b ? a : b; }
  HOST_DEVICE static bool any(bool mask) { return mask; }
};

template <class To, class From>
HOST_DEVICE To bit_cast(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

// log10(x) for x > 0, with an absolute error of 1e-6.
template <class Ops>
HOST_DEVICE typename Ops::Float fast_log10(typename Ops::Float x) {
  using Float = typename Ops::Float;
  constexpr int32_t kSqrtHalfBits = 0x3f3504f3;
  const auto bits = bit_cast<typename Ops::Int>(x);
  const auto exponent = (bits - kSqrtHalfBits) >> 23;
  const Float mantissa = bit_cast<Float>(bits - exponent * (1 << 23));  // in [0.707, 1.414)
  const Float t = (mantissa - 1.f) / (mantissa + 1.f);
  const Float t_squared = t * t;
  return 0.30103f * Ops::to_float(exponent) + 0.868589f * t * (1.f + t_squared * (1 / 3.f + t_squared * 0.2f));
}

// exp(-x) for x >= 0, with a relative error of 3e-6. The result is at least 2^-30, so that its powers are not
// subnormal, which is slow.
template <class Ops>
HOST_DEVICE typename Ops::Float fast_exp_negative(typename Ops::Float x) {
  using Float = typename Ops::Float;
  const Float zero = {};
  const Float exponent = Ops::min(x * 1.44269504f, zero + 30.f);  // the result is 2^-exponent
  const auto rounded_exponent = Ops::to_int(exponent + 0.5f);
  const Float fraction = Ops::to_float(rounded_exponent) - exponent;
  Float power = Ops::mul_add(fraction, zero + 0.00957010f, zero + 0.05591786f);
  power = Ops::mul_add(fraction, power, zero + 0.24024745f);
  power = Ops::mul_add(fraction, power, zero + 0.69312181f);
  power = Ops::mul_add(fraction, power, zero + 0.99999926f);
  return bit_cast<Float>(bit_cast<typename Ops::Int>(power) - (rounded_exponent << 23));
}

}  // namespace radioformer

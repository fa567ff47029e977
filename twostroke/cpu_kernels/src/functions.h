// Exponentials and activation functions, on vectors.
#pragma once

#include "simd.h"

// e^x is power * (1 + fraction), for x from -87 to 88. Each function below keeps a NaN.
struct Exponential {
  Floats power, fraction;

  INLINE explicit Exponential(Floats x) {
    const Floats shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f));  // whose low bits are round(x / ln 2)
    const Floats whole = shifted - 0x1.8p23f;
    const Floats rest = fma(whole, splat(2.12194440e-4f), fma(whole, splat(-0.693359375f), x));  // ln 2, in two parts
    Floats series = splat(1.0f / 5040);
    UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f})
      series = fma(series, rest, splat(term));
    power = Floats(WIDE(slli_epi32)(Register(Ints(shifted) + 127), 23));
    fraction = series * rest;
  }
};

// Exactly 0 below -80, so that a masked score has no weight and a tiny one makes no slow subnormal.
INLINE Floats exp(Floats x) {
  const Exponential e(smaller(splat(88.0f), larger(splat(-80.0f), x)));
  return x < -80.0f ? Floats{} : fma(e.power, e.fraction, e.power);
}

INLINE Floats sigmoid(Floats x) { return x < -80.0f ? Floats{} : 1.0f / (1.0f + exp(-x)); }

INLINE Floats tanh(Floats x) {
  const Exponential e(smaller(splat(20.0f), larger(splat(-20.0f), x + x)));
  const Floats minus_one = fma(e.power, e.fraction, e.power - 1.0f);  // e^2x - 1, which stays accurate near 0
  return minus_one / (minus_one + 2.0f);
}

// Turns each x, up to 0, into 2^x, by the polynomial of Cephes' exp2f. A NaN stays. Below -100 it gives exactly 0, so
// that a masked score has no weight and a tiny one makes no slow subnormal. The vectors take turns, to hide latency.
template <int COUNT>
INLINE void raise_2_to(Floats (&x)[COUNT]) {
  constexpr float SHIFT = 0x1.8p23f + 127;
  Floats shifted[COUNT], rest[COUNT], series[COUNT];
  UNROLL for (int i = 0; i < COUNT; ++i) {
    shifted[i] = x[i] + SHIFT;  // whose low bits are round(x), as a biased exponent
    rest[i] = x[i] - (shifted[i] - SHIFT);
    series[i] = splat(1.53533619e-4f);
  }
  UNROLL for (float term : {1.33988744e-3f, 9.61843736e-3f, 5.55033247e-2f, 2.40226479e-1f, 6.93147203e-1f, 1.0f})
    UNROLL for (int i = 0; i < COUNT; ++i) series[i] = fma(series[i], rest[i], splat(term));
  UNROLL for (int i = 0; i < COUNT; ++i)
    x[i] = x[i] < -100.0f ? Floats{} : series[i] * Floats(WIDE(slli_epi32)(Register(shifted[i]), 23));
}

// GELU is max(x, 0) - |x| Φ(-|x|). The logarithm of Φ is a polynomial, fitted so that the answer is within 2e-7.
template <int COUNT>
INLINE void apply_gelu(Floats (&x)[COUNT]) {
  Floats size[COUNT], tail[COUNT];
  UNROLL for (int i = 0; i < COUNT; ++i) {
    size[i] = smaller(splat(12.0f), magnitude(x[i]));  // where the tail is already 0
    tail[i] = splat(2.38614485e-5f);
  }
  UNROLL for (float term : {-6.89339859e-4f, 7.82349906e-3f, -5.30276576e-2f, -0.459041521f, -1.15112184f, -1.0f})
    UNROLL for (int i = 0; i < COUNT; ++i) tail[i] = fma(tail[i], size[i], splat(term));
  raise_2_to(tail);
  UNROLL for (int i = 0; i < COUNT; ++i) x[i] = fma(-magnitude(x[i]), tail[i], larger(Floats{}, x[i]));
}

// GELU's tanh approximation. (1 + tanh u) / 2 is sigmoid 2u.
INLINE Floats gelu_tanh(Floats x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

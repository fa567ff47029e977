// Vectors of the widest kind that the library is compiled for: AVX-512 or AVX2.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "basics.h"

#ifdef __AVX512BW__
constexpr int LANES = 16;
#define WIDE(name) _mm512_##name
using Register = __m512i;
#else
constexpr int LANES = 8;
#define WIDE(name) _mm256_##name
using Register = __m256i;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bytes = int8_t __attribute__((vector_size(4 * LANES)));

// Every product here keeps its sums as rows of two vectors: a panel.
constexpr int PANEL = 2 * LANES;
using Pair = Floats[2];

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

INLINE void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }
INLINE Floats splat(float x) { return WIDE(set1_ps)(x); }
INLINE Ints splat(int32_t x) { return Ints(WIDE(set1_epi32)(x)); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return WIDE(fmadd_ps)(a, b, c); }
INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & INT32_MAX); }

// The first `count` lanes, or all if there are fewer. The others load as 0, and their memory is not touched.
INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= LANES) return load(from);
  Floats vector = {};
  std::memcpy(&vector, from, 4 * count);
  return vector;
}

INLINE void store_some(float* to, Floats vector, int64_t count) {
  if (count >= LANES) store(to, vector);
  else std::memcpy(to, &vector, 4 * count);
}

// Each lane takes the lane of x that its index names, modulo LANES.
INLINE Floats permute(Floats x, Ints indices) {
#ifdef __AVX512BW__
  return _mm512_permutexvar_ps(Register(indices), x);
#else
  return _mm256_permutevar8x32_ps(x, Register(indices));
#endif
}

INLINE void accumulate(Pair& sums, float factor, const Pair& pair) {
  sums[0] = fma(splat(factor), pair[0], sums[0]);
  sums[1] = fma(splat(factor), pair[1], sums[1]);
}

// Where either is NaN, these give the second.
INLINE Floats larger(Floats a, Floats b) { return WIDE(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return WIDE(min_ps)(a, b); }

// The even lanes of a then b, and the odd ones, combined.
template <class Combine>
INLINE Floats fold(Floats a, Floats b, Combine combine) {
#ifdef __AVX512BW__
  const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return combine(_mm512_permutex2var_ps(a, Register(even), b), _mm512_permutex2var_ps(a, Register(even + 1), b));
#else
  const Floats by_halves = combine(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
  return Floats(_mm256_permute4x64_pd(__m256d(by_halves), 0xD8));
#endif
}

INLINE Floats even_lanes(Floats a, Floats b) { return fold(a, b, [](Floats even, Floats) { return even; }); }
INLINE Floats odd_lanes(Floats a, Floats b) { return fold(a, b, [](Floats, Floats odd) { return odd; }); }

INLINE Floats plus(Floats a, Floats b) { return a + b; }

INLINE float total(Floats x) {
  UNROLL for (int count = LANES; count > 1; count /= 2) x = fold(x, x, plus);
  return x[0];
}

// Combines all the lanes. With integers the order does not matter, so it takes the quickest.
template <class Combine>
INLINE int32_t reduce_integers(Register x, Combine combine) {
#ifdef __AVX512BW__
  const __m128i upper = combine(_mm512_extracti32x4_epi32(x, 2), _mm512_extracti32x4_epi32(x, 3));
  __m128i four = combine(combine(_mm512_castsi512_si128(x), _mm512_extracti32x4_epi32(x, 1)), upper);
#else
  __m128i four = combine(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
#endif
  four = combine(four, _mm_shuffle_epi32(four, 0x4E));
  return _mm_cvtsi128_si32(combine(four, _mm_shuffle_epi32(four, 0xB1)));
}

INLINE int total(Ints x) {
  return reduce_integers(Register(x), [](__m128i a, __m128i b) { return _mm_add_epi32(a, b); });
}

// The greatest magnitude among some vectors, or NaN. As integers, magnitudes keep their order and NaN is the greatest.
INLINE float peak(const float* values, int count) {
  Register most = {};
  for (int i = 0; i < count; i += LANES) most = WIDE(max_epi32)(most, Register(magnitude(load(values + i))));
  const int32_t bits = reduce_integers(most, [](__m128i a, __m128i b) { return _mm_max_epi32(a, b); });
  return load<float>(&bits);
}

INLINE void transpose(Floats (&rows)[LANES]) {
  UNROLL for (int count = LANES; count > 1; count /= 2) {
    Floats next[LANES];
    UNROLL for (int i = 0; i < LANES / 2; ++i) {
      next[i] = even_lanes(rows[2 * i], rows[2 * i + 1]);
      next[LANES / 2 + i] = odd_lanes(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < LANES; ++i) rows[i] = next[i];
  }
}

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

#ifdef __AVX512BW__
using HalfRegister = __m256i;
#else
using HalfRegister = __m128i;
#endif

INLINE Floats widen(const float* from) { return load(from); }
INLINE Floats widen(const Float16* from) { return WIDE(cvtph_ps)(load<HalfRegister>(from)); }
INLINE Floats widen(const BFloat16* from) {
  return Floats(WIDE(slli_epi32)(WIDE(cvtepu16_epi32)(load<HalfRegister>(from)), 16));
}

// The lanes, which must fit, as the leading bytes of the result.
INLINE __m128i narrow_to_bytes(Ints x) {
#ifdef __AVX512BW__
  return _mm512_cvtsepi32_epi8(Register(x));
#else
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(Register(x)), _mm256_extracti128_si256(Register(x), 1));
  return _mm_packs_epi16(words, words);
#endif
}

// x, negated wherever `signs` is negative. Where that is 0, the result may be too.
INLINE Bytes with_sign(Bytes x, Bytes signs) {
#ifdef __AVX512BW__
  return Bytes(_mm512_mask_sub_epi8(Register(x), _mm512_movepi8_mask(Register(signs)), Register{}, Register(x)));
#else
  return Bytes(_mm256_sign_epi8(Register(x), Register(signs)));
#endif
}

// 0, 1, 2 and so on.
INLINE Bytes byte_numbers() {
  Bytes numbers = {};
  _Pragma("GCC unroll 64") for (int i = 0; i < 4 * LANES; ++i) numbers[i] = i;
  return numbers;
}

// A bit for each byte.
INLINE uint64_t differing(Bytes a, Bytes b) {
#ifdef __AVX512BW__
  return _mm512_cmpneq_epi8_mask(Register(a), Register(b));
#else
  return uint32_t(_mm256_movemask_epi8(Register(a != b)));
#endif
}

// The inner loops: a tile of rows times one panel of weights, in each format.
// A row's sums are added up in one order however many rows there are, so a batch changes no bit of them.
#pragma once

#include "weights.h"

// Fetches weights that are needed later, a little at each step of a loop.
struct Lookahead {
  const char* next;
  int64_t pace;  // bytes for each cache line that the loop itself reads

  template <int BYTES>
  INLINE void step() {
    UNROLL for (int line = 0; line < BYTES; line += 64) prefetch(next), next += pace * std::min(BYTES, 64) / 64;
  }
};

template <class Stored>
struct FloatProduct {
  static constexpr int TILE = LANES == 16 ? 12 : 6;  // rows: their sums fill the registers
  static constexpr int SPAN = 16, PARTIAL = 16;      // spans in a partial sum: a long running one would lose bits

  // A tile of rows is a run of these, so that each value is at a fixed distance from one pointer.
  struct alignas(64) Piece {
    float values[TILE][SPAN];
  };

  static int64_t pieces(const Weights& weights) { return weights.depth / SPAN; }

  static void place(const Weights& weights, const float* values, Piece* tile, int row) {
    for (int64_t i = 0; i < pieces(weights); ++i) std::memcpy(tile[i].values[row], values + i * SPAN, 4 * SPAN);
  }

  template <int ROWS>
  static void multiply(const Weights& weights, const Piece* piece, const char* panel, Lookahead ahead, Pair* out) {
    const Stored* from = reinterpret_cast<const Stored*>(panel);
    for (const Piece* end = piece + pieces(weights); piece < end;) {
      Floats sums[ROWS][2] = {};
      for (const Piece* stop = piece + std::min<int64_t>(PARTIAL, end - piece); piece < stop; ++piece) {
        _Pragma("GCC unroll 2") for (int k = 0; k < SPAN; ++k, from += PANEL) {
          ahead.step<PANEL * sizeof(Stored)>();
          const Floats left = widen(from), right = widen(from + LANES);
          UNROLL for (int row = 0; row < ROWS; ++row) {
            const Floats x = splat(piece->values[row][k]);
            sums[row][0] = fma(x, left, sums[row][0]), sums[row][1] = fma(x, right, sums[row][1]);
          }
        }
      }
      UNROLL for (int row = 0; row < ROWS; ++row) out[row][0] += sums[row][0], out[row][1] += sums[row][1];
    }
  }
};

// As MatMulNBits at accuracy level 4: each block of each row is rounded to 8 bits, with a scale of its own.
template <int BITS>
struct QuantizedProduct {
  static constexpr int TILE = (LANES == 16 ? 12 : 6) - (HAS_VNNI ? 0 : 2);
  // Without VNNI, 8-bit products could overflow, so the weights lose their offset and give their signs to the rows.
  static constexpr bool MOVES_SIGNS = BITS == 8 && !HAS_VNNI;

  struct alignas(64) Piece {
    int8_t levels[TILE][64];
    struct {
      float scale;
      int32_t start;  // takes back the offset that makes the weights' levels unsigned
    } rows[TILE];
  };

  static int64_t pieces(const Weights& weights) { return weights.depth / weights.block; }

  static void place(const Weights& weights, const float* values, Piece* piece, int row) {
    const int block = weights.block;
    for (const float* end = values + weights.depth; values < end; values += block, ++piece) {
      Ints most = {};  // as integers, magnitudes keep their order and NaN is the greatest, so it reaches the scale
      for (int i = 0; i < block; i += LANES) most = Ints(WIDE(max_epi32)(Register(most), Register(magnitude(load(values + i)))));
      const auto greater = [](Floats a, Floats b) { return Floats(WIDE(max_epi32)(Register(a), Register(b))); };
      const float size = reduce(Floats(most), greater), factor = size > 1e-30f ? 127 / size : 0;
      Floats sum = {};
      for (int i = 0; i < block; i += LANES) {
        const Register levels = WIDE(cvtps_epi32)(load(values + i) * factor);
        __m128i bytes = narrow_to_bytes(Ints(levels));
        if (BITS == 4)  // a word's low halves are its even levels, and its high halves the odd
          bytes = _mm_shuffle_epi8(bytes, _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15));
        std::memcpy(piece->levels[row] + i, &bytes, LANES);
        sum += WIDE(cvtepi32_ps)(levels);
      }
      piece->rows[row] = {size / 127, MOVES_SIGNS ? 0 : _mm_cvtss_si32(_mm_set_ss(total(sum) * -(1 << (BITS - 1))))};
    }
  }

  template <int ROWS>
  static void multiply(const Weights& weights, const Piece* piece, const char* from, Lookahead ahead, Pair* out) {
    const int64_t block = weights.block;
    for (const Piece* end = piece + pieces(weights); piece < end; ++piece) {
      const char* scales = from;
      ahead.step<sizeof(Pair)>(), from += sizeof(Pair);
      Ints sums[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; ++row) sums[row][0] = sums[row][1] = splat(piece->rows[row].start);
      const int8_t *levels = piece->levels[0], *stop = levels + block;
      do {
        const Bytes left = load<Bytes>(from), right = load<Bytes>(from + sizeof(Bytes));
        ahead.step<sizeof(Pair)>(), from += sizeof(Pair);
        if constexpr (BITS == 8) {
          add(sums, levels, left, right);
        } else {
          add(sums, levels, left & 15, right & 15);
          add(sums, levels + 4, Bytes(Ints(left) >> 4) & 15, Bytes(Ints(right) >> 4) & 15);
        }
      } while ((levels += 32 / BITS) < stop);
      asm("" ::: "memory");  // or the compiler, which has no registers left for `out`, copies it to the stack and back
      const Floats scale[] = {load(scales), load(scales + sizeof(Floats))};
      UNROLL for (int row = 0; row < ROWS; ++row)
        UNROLL for (int half = 0; half < 2; ++half) {
          const Floats sum = WIDE(cvtepi32_ps)(Register(sums[row][half]));
          out[row][half] = fma(sum, scale[half] * piece->rows[row].scale, out[row][half]);
        }
    }
  }

 private:
  template <int ROWS>
  static INLINE void add(Ints (&sums)[ROWS][2], const int8_t* levels, Bytes left, Bytes right) {
    const auto product = [](Ints sum, Bytes weights, Bytes x) __attribute__((always_inline)) {
      if (!MOVES_SIGNS) return dot(sum, weights, x);
      const Bytes centred = weights ^ INT8_MIN;
      return dot(sum, Bytes(WIDE(abs_epi8)(Register(centred))), with_sign(x, centred));
    };
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const Bytes x = Bytes(splat(load<int32_t>(levels + row * sizeof Piece::levels[0])));
      sums[row][0] = product(sums[row][0], left, x), sums[row][1] = product(sums[row][1], right, x);
    }
  }
};

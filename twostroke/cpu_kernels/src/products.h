// The inner loops: a tile of rows times one panel of weights, in each format.
// A row's sums are added up in one order however many rows there are, so a batch changes no bit of them.
#pragma once

#include <utility>

#include "row_reader.h"

constexpr int TALLEST_TILE = LANES == 16 ? 12 : 6;  // rows: their sums fill the registers

// A tile's place among those that one thread multiplies by the same panel.
struct Turn {
  int index, count;
};

// Fetches weights that are needed later, a little at each step of a loop.
class Lookahead {
 public:
  // One tile alone fetches just ahead of itself. Several share the fetching of the next panel.
  INLINE Lookahead(const Weights& weights, int64_t panel, Turn turn) {
    const bool is_alone = turn.count == 1;
    const int64_t bytes = weights.panel_bytes();
    next_ = weights.panel(panel) + (is_alone ? DISTANCE : bytes + bytes * turn.index / turn.count);
    other_ = next_ + weights.plane_bytes();
    pace_ = is_alone ? 64 : divide_up(64, turn.count);
  }

  // Asks for the start of a thread's first panel, which no earlier loop has fetched.
  static void begin(const Weights& weights, int64_t panel) {
    for (int64_t offset = 0; offset < DISTANCE; offset += 64)
      for (int plane : {0, 1}) fetch(weights.panel(panel, plane) + offset);
  }

  INLINE void skip(int64_t bytes) {
    next_ += bytes;
    other_ += bytes;
  }

  template <int BYTES>  // that the loop itself reads in this step
  INLINE void step() {
    constexpr int LINES = divide_up(BYTES, 64);
    UNROLL for (int line = 0; line < LINES; ++line) {
      fetch(next_);
      next_ = std::exchange(other_, next_ + pace_ * BYTES / (64 * LINES));
    }
  }

 private:
  // Bytes of each plane that cover the memory's latency. CPUs with the wider vectors read faster.
  static constexpr int64_t DISTANCE = LANES == 16 ? 3072 : 512;

  // The L1 cache cannot wait for as many lines as the longer distance keeps in flight.
  static INLINE void fetch(const char* line) {
    if (LANES == 16) prefetch_to_l2(line);
    else prefetch(line);
  }

  const char *next_, *other_;  // one in each plane, taking turns
  uint64_t pace_;              // bytes for every 64 that the loop reads
};

struct FloatProduct {
  static constexpr int TILE = TALLEST_TILE, SPAN = 16;
  static constexpr int PARTIAL = 16;  // spans in a partial sum: a long running one would lose bits

  // A tile of rows is a run of these, so that each value is at a fixed distance from one pointer.
  struct alignas(64) Piece {
    float values[TILE][SPAN];
  };

  static int64_t pieces(const Weights& weights) { return weights.depth / SPAN; }

  static void place(const Weights& weights, const float* values, Piece* tile, int row) {
    for (int64_t i = 0; i < pieces(weights); ++i) std::memcpy(tile[i].values[row], values + i * SPAN, 4 * SPAN);
  }

  // Adds the products of a tile's first rows to `out`.
  static void multiply(const Weights& weights, int64_t panel, const Piece* tile, int rows, Turn turn, Pair* out) {
    const auto with = [&](const auto& reader) INLINED {
      using Reader = std::decay_t<decltype(reader)>;
      static constexpr auto functions =
          by_height([](auto height) { return &multiply_rows<height, Reader>; }, std::make_index_sequence<TILE>());
      functions[rows - 1](weights, panel, reader, tile, turn, out);
    };
    if (weights.format != Weights::BF16_IN_12 || turn.count < FEWEST_TO_KEEP) return with_reader(weights, panel, with);

    // The first tile, which is full, keeps what it unpacks for the others.
    static thread_local std::vector<Ints> kept;
    if (turn.index) return with(KeepingReader::again(weights, kept.data()));
    kept.resize(std::max<size_t>(kept.size(), weights.depth));
    multiply_rows<TILE>(weights, panel, KeepingReader(weights, panel, kept.data()), tile, turn, out);
  }

 private:
  static constexpr int FEWEST_TO_KEEP = 6;  // tiles. Fewer unpack a 12-bit panel each for itself.

  template <int ROWS, class Reader>
  static void multiply_rows(const Weights& weights, int64_t panel, const Reader& start, const Piece* piece, Turn turn,
                            Pair* out) {
    const Piece* const end = piece + pieces(weights);
    Reader reader = start;
    Lookahead ahead(weights, panel, turn);
    if constexpr (ROWS == 1 && Reader::ROWS == 2 && Reader::BYTES < 128) {
      ahead.skip(PARTIAL * SPAN / Reader::ROWS * Reader::BYTES / 2);
      for (; end - piece >= 2 * PARTIAL; piece += 2 * PARTIAL) add_two_partials(reader, piece, ahead, *out);
    }
    while (piece < end) {
      Floats sums[ROWS][2] = {};
      for (const Piece* stop = piece + std::min<int64_t>(PARTIAL, end - piece); piece < stop; ++piece) {
        _Pragma("GCC unroll 1") for (int k = 0; k < SPAN; k += Reader::ROWS) {
          ahead.step<Reader::BYTES>();
          reader.step([&](int i, const Pair& pair) INLINED {
            UNROLL for (int row = 0; row < ROWS; ++row) accumulate(sums[row], piece->values[row][k + i], pair);
          });
        }
      }
      UNROLL for (int row = 0; row < ROWS; ++row)
        UNROLL for (int half = 0; half < 2; ++half) out[row][half] += sums[row][half];
    }
  }

  // One row has only two sums, and each addition waits for the last. With narrow panels, that is slower than memory.
  // So two partial sums go side by side, each in its usual order.
  template <class Reader>
  static INLINE void add_two_partials(Reader& reader, const Piece* piece, Lookahead& ahead, Pair& out) {
    Reader readers[2] = {reader, reader};
    readers[1].skip(PARTIAL * SPAN);
    Pair sums[2] = {};
    for (const Piece* stop = piece + PARTIAL; piece < stop; ++piece) {
      _Pragma("GCC unroll 1") for (int k = 0; k < SPAN; k += Reader::ROWS) {
        ahead.step<2 * Reader::BYTES>();
        UNROLL for (int which = 0; which < 2; ++which)
          readers[which].step([&](int i, const Pair& pair) INLINED {
            accumulate(sums[which], piece[which * PARTIAL].values[0][k + i], pair);
          });
      }
    }
    UNROLL for (int which = 0; which < 2; ++which)
      UNROLL for (int half = 0; half < 2; ++half) out[half] += sums[which][half];
    reader = readers[1];
  }
};

// How products of bytes are summed, four to a 32-bit lane. Weights' levels are stored unsigned, with an offset.
//   start(levels): from a row's levels, added up lane by lane, the sum to begin with, which takes the offset back
//   add(sums, weights, levels), and finish(sums)
template <int BITS>
struct ByteSums;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

template <int BITS>
struct ByteSums {
  static constexpr int SPARE_ROWS = 0;  // whose registers the arithmetic needs

  static int32_t start(Ints levels) { return -(1 << (BITS - 1)) * total(levels); }
  static INLINE Ints finish(Ints sums) { return sums; }

  // Not the intrinsic, around which GCC 12 copies every sum to another register and back.
  static INLINE Ints add(Ints sums, Bytes weights, Bytes levels) {
#ifdef __AVX512VNNI__
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(levels));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(levels));
#endif
    return sums;
  }
};

#else

INLINE Ints add_halves(Register x) { return Ints(WIDE(madd_epi16)(x, WIDE(set1_epi16)(1))); }

// Two products must fit in 16 bits, so the weights lose their offset and give their signs to the row.
template <>
struct ByteSums<8> {
  static constexpr int SPARE_ROWS = 2;

  static int32_t start(Ints) { return 0; }
  static INLINE Ints finish(Ints sums) { return sums; }

  static INLINE Ints add(Ints sums, Bytes weights, Bytes levels) {
    const Bytes centred = weights ^ INT8_MIN;
    const Register sizes = WIDE(abs_epi8)(Register(centred));
    return sums + add_halves(WIDE(maddubs_epi16)(sizes, Register(with_sign(levels, centred))));
  }
};

// Each half of a lane sums 32 products of at most 8 × 127. That fits in its 16 bits, though it may wrap on the way.
template <>
struct ByteSums<4> {
  static constexpr int SPARE_ROWS = 2;

  static int32_t start(Ints levels) {
    uint16_t halves[2] = {};  // of each 8 levels, the first 4 go to the low half
    for (int lane = 0; lane < LANES; ++lane) halves[lane / 4 % 2] -= 8 * levels[lane];
    return load<int32_t>(halves);
  }

  static INLINE Ints finish(Ints sums) { return add_halves(Register(sums)); }

  static INLINE Ints add(Ints sums, Bytes weights, Bytes levels) {
    return Ints(WIDE(add_epi16)(Register(sums), WIDE(maddubs_epi16)(Register(weights), Register(levels))));
  }
};

#endif

// As MatMulNBits at accuracy level 4: each block of each row is rounded to 8 bits, with a scale of its own.
template <int BITS>
struct QuantizedProduct {
  using Sums = ByteSums<BITS>;
  static constexpr int TILE = TALLEST_TILE - Sums::SPARE_ROWS, LONGEST_BLOCK = 64;

  struct alignas(64) Piece {
    int8_t levels[TILE][LONGEST_BLOCK];
    struct {
      float scale;
      int32_t start;
    } rows[TILE];
  };

  static int64_t pieces(const Weights& weights) { return weights.blocks(); }

  static void place(const Weights& weights, const float* values, Piece* piece, int row) {
    const int block = weights.block;
    for (const float* end = values + weights.depth; values < end; values += block, ++piece) {
      const float size = peak(values, block);  // a NaN reaches the scale
      const float factor = size > 1e-30f ? 127 / size : 0;
      Ints sum = {};
      for (int i = 0; i < block; i += LANES) {
        const Ints levels = std::isfinite(size) ? Ints(WIDE(cvtps_epi32)(load(values + i) * factor)) : Ints{};
        __m128i bytes = narrow_to_bytes(levels);
        if (BITS == 4)  // the low halves of a word's bytes are its even levels, and the high halves the odd
          bytes = _mm_shuffle_epi8(bytes, _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15));
        std::memcpy(piece->levels[row] + i, &bytes, LANES);
        sum += levels;
      }
      piece->rows[row] = {size / 127, Sums::start(sum)};
    }
  }

  static void multiply(const Weights& weights, int64_t panel, const Piece* tile, int rows, Turn turn, Pair* out) {
    static constexpr auto functions =
        by_height([](auto height) { return &multiply_rows<height>; }, std::make_index_sequence<TILE>());
    functions[rows - 1](weights, panel, tile, turn, out);
  }

 private:
  template <int ROWS>
  static void multiply_rows(const Weights& weights, int64_t panel, const Piece* piece, Turn turn, Pair* out) {
    const char* from = weights.panel(panel);
    Lookahead ahead(weights, panel, turn);
    const int64_t block = weights.block, plane = weights.plane_bytes();
    for (const Piece* end = piece + pieces(weights); piece < end; ++piece) {
      const char* scales = from;
      ahead.step<sizeof(Pair)>();
      from += sizeof(Floats);
      Ints sums[ROWS][2];
      UNROLL for (int row = 0; row < ROWS; ++row) sums[row][0] = sums[row][1] = splat(piece->rows[row].start);
      const int8_t *levels = piece->levels[0], *stop = levels + block;
      do {
        const Bytes left = load<Bytes>(from), right = load<Bytes>(from + plane);
        ahead.step<sizeof(Pair)>();
        from += sizeof(Bytes);
        if constexpr (BITS == 8) {
          add(sums, levels, left, right);
        } else {
          add(sums, levels, left & 15, right & 15);
          add(sums, levels + 4, Bytes(Ints(left) >> 4) & 15, Bytes(Ints(right) >> 4) & 15);
        }
        levels += 32 / BITS;
      } while (levels < stop);
      asm("" ::: "memory");  // or the compiler, which has no registers left for `out`, copies it to the stack and back
      const Pair scale = {load(scales), load(scales + plane)};
      UNROLL for (int row = 0; row < ROWS; ++row)
        UNROLL for (int half = 0; half < 2; ++half) {
          const Floats sum = WIDE(cvtepi32_ps)(Register(Sums::finish(sums[row][half])));
          out[row][half] = fma(sum, scale[half] * piece->rows[row].scale, out[row][half]);
        }
    }
  }

  template <int ROWS>
  static INLINE void add(Ints (&sums)[ROWS][2], const int8_t* levels, Bytes left, Bytes right) {
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const Bytes x = Bytes(splat(load<int32_t>(levels + row * LONGEST_BLOCK)));
      sums[row][0] = Sums::add(sums[row][0], left, x);
      sums[row][1] = Sums::add(sums[row][1], right, x);
    }
  }
};

// Calls use(product) with the one for that matrix.
template <class Use>
void with_product(const Weights& weights, const Use& use) {
  if (weights.format == Weights::INT8) use(QuantizedProduct<8>());
  else if (weights.format == Weights::INT4) use(QuantizedProduct<4>());
  else use(FloatProduct());
}

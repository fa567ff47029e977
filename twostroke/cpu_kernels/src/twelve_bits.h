// bf16 values in 12 bits each, exactly. The low byte is kept as it is. The high one, which is the sign and all of the
// exponent but its last bit, becomes a 4-bit code, since nearly all of a matrix lies within 16 powers of two.
// The few values outside them are exceptions, whose high bytes are listed apart.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "simd.h"

// A panel's row in bf16. Each lane holds a value of either half, since a shift and a mask are cheaper than a shuffle.
INLINE Ints join_halves(const Pair& pair) {
  return Ints(WIDE(srli_epi32)(Register(pair[0]), 16)) | (Ints(pair[1]) & ~0xFFFF);
}

INLINE void split_halves(Ints words, Pair& pair) {
  pair[0] = Floats(WIDE(slli_epi32)(Register(words), 16));
  pair[1] = Floats(words & ~0xFFFF);
}

class TwelveBits {
 public:
  // Four rows of a panel: the low bytes of the first two, those of the last two, and the codes of all.
  struct Group {
    static constexpr int ROWS = 4;
    Bytes low[2], codes;
  };

  struct Exception {
    static constexpr int32_t NONE_LEFT = -1;
    int32_t group = NONE_LEFT;
    int8_t place = 0;  // among the group's low bytes
    int8_t high = 0;
  };

  // Chooses the codes that cover the most of a sample of the values.
  template <class Stored>
  TwelveBits(const Stored* values, int64_t count) {
    constexpr uint64_t SAMPLES = 512, SCATTER = 2654435761;
    int counts[128] = {};
    for (uint64_t sample = 0; sample < SAMPLES; ++sample) {
      const Ints bits = Ints(widen(values + sample * SCATTER % (count / LANES) * LANES));
      for (int lane = 0; lane < LANES; ++lane) ++counts[bits[lane] >> 24 & 127];
    }
    int most = 0, lowest = 0;
    for (int first = 0; first + 8 <= 128; ++first) {
      const int covered = std::accumulate(counts + first, counts + first + 8, 0);
      if (covered <= most) continue;
      most = covered;
      lowest = first;
    }
    for (int i = 0; i < 4 * LANES; ++i) table_[i] = (lowest + i % 8) | (i & 8) << 4;
    pays_ = (SAMPLES * LANES - most) * RAREST_EXCEPTION <= SAMPLES * LANES;
  }

  TwelveBits() = default;

  bool pays() const { return pays_; }

  INLINE Group encode(const Ints (&rows)[Group::ROWS], int32_t index, std::vector<Exception>& exceptions) const {
    Group group = {};
    UNROLL for (int part = 0; part < 2; ++part) {
      const Ints first = rows[2 * part], second = rows[2 * part + 1];
      group.low[part] = low_bytes(first, second);
      const Bytes high = low_bytes(first >> 8, second >> 8);
      const Bytes codes = ((high - table_[0]) & 7) | (Bytes(Ints(high) >> 4) & 8);
      group.codes |= Bytes(Ints(codes) << 4 * part);
      for (uint64_t missed = differing(high_bytes(codes), high); missed; missed &= missed - 1) {
        const int place = __builtin_ctzll(missed);
        exceptions.push_back({index, int8_t(place + part * sizeof(Bytes)), high[place]});
      }
    }
    return group;
  }

  // Calls use(row, words) for each row in turn, and moves past the group's exceptions.
  template <class Use>
  INLINE void decode(const Group& group, int32_t index, const Exception*& exception, const Use& use) const {
    Bytes high[2] = {high_bytes(group.codes & 15), high_bytes(Bytes(Ints(group.codes) >> 4) & 15)};
    for (; __builtin_expect(exception->group == index, 0); ++exception)
      UNROLL for (int part = 0; part < 2; ++part) {
        const int8_t place = exception->place - part * sizeof(Bytes);
        high[part] = byte_numbers() == place ? Bytes{} + exception->high : high[part];
      }
    UNROLL for (int part = 0; part < 2; ++part) {
      use(2 * part, Ints(WIDE(unpacklo_epi8)(Register(group.low[part]), Register(high[part]))));
      use(2 * part + 1, Ints(WIDE(unpackhi_epi8)(Register(group.low[part]), Register(high[part]))));
    }
  }

 private:
  static constexpr int RAREST_EXCEPTION = 512;  // one in this many values. Each is a mispredicted branch.

  // Of each 16-bit word, in the order that unpacking undoes.
  static INLINE Bytes low_bytes(Ints first, Ints second) {
    return Bytes(WIDE(packus_epi16)(Register(first & 0x00FF00FF), Register(second & 0x00FF00FF)));
  }

  INLINE Bytes high_bytes(Bytes codes) const { return Bytes(WIDE(shuffle_epi8)(Register(table_), Register(codes))); }

  Bytes table_ = {};  // each code's high byte
  bool pays_ = false;
};

// Reads the rows of a panel of floats back out of their packed form.
#pragma once

#include <utility>

#include "weights.h"

// Goes down a panel of floats. Each step calls use(row, pair) for the next ROWS rows, and reads BYTES.
template <class Packed>
class RowReader {
 public:
  static constexpr int ROWS = 2, BYTES = ROWS * PANEL * sizeof(Packed);

  RowReader(const char* even_rows, int64_t plane_bytes) : from_(even_rows), plane_(plane_bytes) {}
  RowReader(const Weights& weights, int64_t panel) : RowReader(weights.panel(panel), weights.plane_bytes()) {}

  INLINE void skip(int64_t rows) { from_ += rows / ROWS * BYTES / 2; }

  template <class Use>
  INLINE void step(const Use& use) {
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const Packed* values = reinterpret_cast<const Packed*>(from_ + row * plane_);
      Pair pair;
      if constexpr (std::is_same_v<Packed, BFloat16>) {
        split_halves(load<Ints>(values), pair);
      } else {
        pair[0] = widen(values);
        pair[1] = widen(values + LANES);
      }
      use(row, pair);
    }
    skip(ROWS);
  }

 private:
  const char* from_;
  int64_t plane_;
};

template <>
class RowReader<TwelveBits> {
 public:
  using Group = TwelveBits::Group;
  static constexpr int ROWS = Group::ROWS, BYTES = sizeof(Group);

  RowReader(const Weights& weights, int64_t panel)
      : code_(weights.code()), next_(reinterpret_cast<const Group*>(weights.panel(panel, 0))),
        other_(reinterpret_cast<const Group*>(weights.panel(panel, 1))), exception_(weights.exceptions(panel)) {
    prefetch(exception_ + 16);
  }

  template <class Use>
  INLINE void step(const Use& use) {
    step_in_bf16([&](int row, Ints words) INLINED {
      Pair pair;
      split_halves(words, pair);
      use(row, pair);
    });
  }

  template <class Use>
  INLINE void step_in_bf16(const Use& use) {
    code_.decode(*next_, group_++, exception_, use);
    next_ = std::exchange(other_, next_ + 1);
  }

 private:
  const TwelveBits& code_;
  const Group *next_, *other_;  // one in each plane, taking turns
  const TwelveBits::Exception* exception_;
  int32_t group_ = 0;
};

// Reads a 12-bit panel, and keeps it as a bf16 one in `depth` vectors.
class KeepingReader {
 public:
  static constexpr int ROWS = RowReader<TwelveBits>::ROWS, BYTES = RowReader<TwelveBits>::BYTES;

  KeepingReader(const Weights& weights, int64_t panel, Ints* kept)
      : reader_(weights, panel), to_(kept), plane_(weights.depth / 2) {}

  static RowReader<BFloat16> again(const Weights& weights, const Ints* kept) {
    return RowReader<BFloat16>(reinterpret_cast<const char*>(kept), weights.depth / 2 * sizeof(Ints));
  }

  template <class Use>
  INLINE void step(const Use& use) {
    reader_.step_in_bf16([&](int row, Ints words) INLINED {
      to_[row % 2 * plane_ + row / 2] = words;
      Pair pair;
      split_halves(words, pair);
      use(row, pair);
    });
    to_ += ROWS / 2;
  }

 private:
  RowReader<TwelveBits> reader_;
  Ints* to_;
  int64_t plane_;
};

// Calls use(reader) with a reader of that panel of floats.
template <class Use>
INLINE void with_reader(const Weights& weights, int64_t panel, const Use& use) {
  if (weights.format == Weights::BF16_IN_12) use(RowReader<TwelveBits>(weights, panel));
  else if (weights.format == Weights::BF16) use(RowReader<BFloat16>(weights, panel));
  else if (weights.format == Weights::FP16) use(RowReader<Float16>(weights, panel));
  else use(RowReader<float>(weights, panel));
}

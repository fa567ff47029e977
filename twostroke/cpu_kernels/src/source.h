// A matrix as it lies in the weights file, read in squares whose vectors lie across the columns.
#pragma once

#include <algorithm>

#include "session.h"
#include "simd.h"

using Square = Floats[LANES];

template <class Stored>
class Source {
 public:
  const int64_t depth, columns;
  const bool by_column;  // whether it is stored as [columns, depth]

  Source(Session& session, int64_t offset, int64_t depth, int64_t columns, bool by_column)
      : depth(depth), columns(columns), by_column(by_column),
        memory_(map_file(session.weights_file, offset, depth * columns * sizeof(Stored), session.pool)) {}

  const Stored* values() const { return reinterpret_cast<const Stored*>(memory_.get()); }

  // From row k and that column on. Places outside the matrix repeat its last row or column.
  INLINE void read(int64_t k, int64_t column, Square& square) const {
    if (!by_column) return read_stored(k, depth, column, columns, square);
    read_stored(column, columns, k, depth, square);
    transpose(square);
  }

 private:
  INLINE void read_stored(int64_t row, int64_t height, int64_t start, int64_t width, Square& square) const {
    if (row + LANES > height || start + LANES > width) return read_edge(row, height, start, width, square);
    const Stored* from = values() + row * width + start;
    const int64_t later = by_column ? 256 / sizeof(Stored) : LANES * width;  // the squares' order goes down the rows
    UNROLL for (int i = 0; i < LANES; ++i) {
      prefetch(from + i * width + later);
      square[i] = widen(from + i * width);
    }
  }

  void read_edge(int64_t row, int64_t height, int64_t start, int64_t width, Square& square) const {
    for (int i = 0; i < LANES; ++i) {
      const Stored* from = values() + std::min(row + i, height - 1) * width;
      Stored gathered[LANES];
      for (int lane = 0; lane < LANES; ++lane) gathered[lane] = from[std::min(start + lane, width - 1)];
      square[i] = widen(gathered);
    }
  }

  const Memory memory_;
};

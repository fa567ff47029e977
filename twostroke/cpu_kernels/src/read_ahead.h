// While one thread goes from one job to the next, the others would leave the memory idle. So they fetch the weights
// that they will need next into their caches. A wrong guess, or an address that is gone, costs only the fetching.
#pragma once

#include <algorithm>
#include <cstdint>

#include "basics.h"

// Where a matrix lies: in two planes, each of which has a part of every panel.
struct Layout {
  const char* start = nullptr;
  int32_t panels = 0, panel_bytes = 0;
};

// A product's matrix, and the one that came after it the last time.
struct Succession {
  Layout own, next;
};

class ReadAhead {
 public:
  ReadAhead() = default;

  // The start of that thread's share of the panels.
  ReadAhead(const Layout& layout, int64_t thread, int64_t threads) {
    plane_ = int64_t{layout.panels} * layout.panel_bytes;
    next_ = layout.start + layout.panels * thread / threads * layout.panel_bytes;
    left_ = std::min(MOST_BYTES, plane_ / threads);
  }

  // Fetches a few lines. False if there are none left.
  bool step() {
    if (left_ <= 0) return false;
    for (int line = 0; line < LINES; ++line, next_ += 64, left_ -= 64)
      for (int64_t plane : {0, 1}) prefetch_to_l2(next_ + plane * plane_);
    return true;
  }

 private:
  static constexpr int64_t MOST_BYTES = 128 << 10;  // of each plane: together, half of a small L2 cache
  static constexpr int LINES = 4;

  const char* next_ = nullptr;
  int64_t plane_ = 0, left_ = 0;
};

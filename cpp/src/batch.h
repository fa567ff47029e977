// The graphs' index inputs for one forward pass. docs/bundle.md describes them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "backend.h"

namespace twostroke {

inline int pages_for(int64_t tokens, int page_size) { return (tokens + page_size - 1) / page_size; }

struct Indices {
  std::span<const int32_t> values;
  std::vector<int64_t> shape;
};

// The new tokens of several sequences, packed end to end.
struct Batch {
  std::vector<int32_t> input_ids;       // [tokens]
  std::vector<int32_t> position_ids;    // [tokens]
  std::vector<int32_t> query_offsets;   // [sequences + 1]
  std::vector<int32_t> cached_lengths;  // [sequences]
  std::vector<int32_t> logit_indices;   // [rows] the last token of each chunk with a choice, or token 0 if none has one
  std::vector<int32_t> page_table;      // [sequences, pages] padded with page 0. Windowed layers use it too.
  std::vector<int32_t> read_slots;      // [sequences]
  std::vector<int32_t> write_slots;     // [sequences]

  Indices input(std::string_view name) const;  // by the graphs' name for it
};

// Gives each sequence of a group a run of pages, and two slots for its recurrent state, which it writes in turn.
class Layout {
 public:
  Layout() = default;
  Layout(std::span<const int> lengths, int page_size);

  int pages() const { return first_pages_.back(); }
  int slots() const { return 2 * std::ssize(read_slots_); }

  // Each batch that it gives must be run, since the next one reads the slots that this one writes.
  Batch pack(std::span<const Chunk> chunks);

 private:
  int page_size_ = 1;
  std::vector<int> first_pages_ = {0};  // [sequences + 1]
  std::vector<int> read_slots_;         // [sequences]
};

}  // namespace twostroke

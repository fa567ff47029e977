#include "batch.h"

#include <algorithm>

#include "errors.h"

namespace twostroke {
namespace {

Indices flat(const std::vector<int32_t>& values) { return {values, {std::ssize(values)}}; }

}  // namespace

Indices Batch::input(std::string_view name) const {
  if (name == "input_ids") return flat(input_ids);
  if (name == "position_ids") return flat(position_ids);
  if (name == "query_offsets") return flat(query_offsets);
  if (name == "cached_lengths") return flat(cached_lengths);
  if (name == "logit_indices") return flat(logit_indices);
  if (name == "read_slots") return flat(read_slots);
  if (name == "write_slots") return flat(write_slots);
  if (name == "page_table" || name == "window_page_table") {
    const int64_t sequences = std::ssize(cached_lengths);
    return {page_table, {sequences, std::ssize(page_table) / sequences}};
  }
  fail("the graph has an input that no export writes, ", name, ". Export the model again.");
}

Layout::Layout(std::span<const int> lengths, int page_size) : page_size_(page_size) {
  for (const int length : lengths) {
    first_pages_.push_back(pages() + pages_for(length, page_size));
    read_slots_.push_back(slots());
  }
}

Batch Layout::pack(std::span<const Chunk> chunks) {
  const auto pages_of = [&](const Chunk& chunk) { return pages_for(chunk.cached + chunk.tokens.size(), page_size_); };
  int width = 0;
  for (const Chunk& chunk : chunks) width = std::max(width, pages_of(chunk));

  Batch batch;
  batch.query_offsets.push_back(0);
  for (const Chunk& chunk : chunks) {
    int position = chunk.cached;
    for (const Token token : chunk.tokens) {
      batch.input_ids.push_back(token);
      batch.position_ids.push_back(position++);
    }
    batch.query_offsets.push_back(batch.input_ids.size());
    batch.cached_lengths.push_back(chunk.cached);
    if (chunk.choice) batch.logit_indices.push_back(batch.input_ids.size() - 1);

    const int used = pages_of(chunk);
    for (int page = 0; page < width; ++page) {
      batch.page_table.push_back(page < used ? first_pages_[chunk.sequence] + page : 0);
    }

    int& slot = read_slots_[chunk.sequence];
    batch.read_slots.push_back(slot);
    slot ^= 1;  // the other of its two
    batch.write_slots.push_back(slot);
  }
  if (batch.logit_indices.empty()) batch.logit_indices.push_back(0);
  return batch;
}

}  // namespace twostroke

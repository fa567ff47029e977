#include "tensorrt/inputs.h"

#include <algorithm>
#include <array>

#include "errors.h"

namespace twostroke::tensorrt {
namespace {

constexpr std::array IN_BLOCK = {"input_ids",      "position_ids", "logit_indices", "query_offsets",
                                 "cached_lengths", "read_slots",   "write_slots"};
constexpr size_t ALIGNMENT = 256 / sizeof(int32_t);  // of TensorRT's addresses

void check_range(const char* subject, int64_t value, int64_t most) {
  if (value < 0 || value > most) fail("a batch has a ", subject, " outside 0 to ", grouped(most), ".");
}

}  // namespace

Inputs::Inputs(const Device& device, const Manifest& manifest, const Profiles& profiles, int max_batch)
    : vocab_size_(manifest.vocab_size), max_length_(manifest.max_length), max_batch_(max_batch),
      max_tokens_(profiles.max_tokens), table_width_(profiles.table_width),
      has_window_(std::ranges::any_of(manifest.state, [](const StateTensor& each) { return each.window.has_value(); })),
      stride_((max_tokens_ / ALIGNMENT + 1) * ALIGNMENT), block_(device, IN_BLOCK.size() * stride_),
      page_table_(device, size_t(max_batch) * table_width_), window_page_table_(device, page_table_.host().size()) {}

void Inputs::upload(const PlacedBatch& batch) {
  check(batch);
  for (size_t index = 0; index < IN_BLOCK.size(); ++index) {
    std::ranges::copy(batch.input(IN_BLOCK[index]).values, &block_.host()[index * stride_]);
  }
  block_.upload(0, block_.host().size());

  const int sequences = std::ssize(batch.cached_lengths);
  upload_table(page_table_, batch.page_table, sequences);
  if (has_window_) upload_table(window_page_table_, batch.window_page_table, sequences);
}

void Inputs::add_bindings(const PlacedBatch& batch, Bindings& bindings) const {
  const auto int32 = nvinfer1::DataType::kINT32;
  for (size_t index = 0; index < IN_BLOCK.size(); ++index) {
    bindings[IN_BLOCK[index]] = {block_.address() + index * stride_, int32, batch.input(IN_BLOCK[index]).shape};
  }
  const std::vector<int64_t> table_shape = {std::ssize(batch.cached_lengths), table_width_};
  bindings["page_table"] = {page_table_.address(), int32, table_shape};
  bindings["window_page_table"] = {window_page_table_.address(), int32, table_shape};
}

// The GPU would read or write out of bounds, and say nothing.
void Inputs::check(const PlacedBatch& batch) const {
  const int64_t tokens = std::ssize(batch.input_ids);
  const int64_t sequences = std::ssize(batch.cached_lengths);
  check_range("count of tokens", tokens, max_tokens_);
  check_range("count of rows", std::ssize(batch.logit_indices), tokens);
  check_range("count of sequences", sequences, std::min<int64_t>(max_batch_, tokens));
  check_range("page table's width", std::ssize(batch.page_table) / sequences, table_width_);
  for (const int32_t token : batch.input_ids) check_range("token id", token, vocab_size_ - 1);
  for (const int32_t position : batch.position_ids) check_range("position", position, max_length_ - 1);
  for (const int32_t index : batch.logit_indices) check_range("logit index", index, tokens - 1);
}

void Inputs::upload_table(Mirror<int32_t>& table, std::span<const int32_t> pages, int sequences) {
  const size_t width = pages.size() / sequences;
  for (int row = 0; row < sequences; ++row) table.update(size_t(row) * table_width_, pages.subspan(row * width, width));
}

void add_fillers(PlacedBatch& batch, int sequences) {
  const size_t width = batch.page_table.size() / batch.cached_lengths.size();
  while (std::ssize(batch.cached_lengths) < sequences) {
    batch.logit_indices.push_back(batch.input_ids.size());
    batch.input_ids.push_back(0);
    batch.position_ids.push_back(0);
    batch.query_offsets.push_back(batch.input_ids.size());
    batch.cached_lengths.push_back(0);
    batch.read_slots.push_back(FILLER);
    batch.write_slots.push_back(FILLER);
  }
  batch.page_table.resize(sequences * width, FILLER);
  batch.window_page_table.resize(sequences * width, FILLER);
}

}  // namespace twostroke::tensorrt

#include "tensorrt/state.h"

#include <algorithm>

#include "errors.h"

namespace twostroke::tensorrt {
namespace {

nvinfer1::DataType type_of(const StateTensor& tensor) {
  if (tensor.dtype == "fp32") return nvinfer1::DataType::kFLOAT;
  return tensor.dtype == "fp16" ? nvinfer1::DataType::kHALF : nvinfer1::DataType::kBF16;
}

}  // namespace

State::State(const Device& device, const Manifest& manifest, const Profiles& profiles)
    : device_(device), tensors_(manifest.state), page_size_(manifest.page_size.value_or(1)),
      max_pages_(profiles.max_pages) {
  int64_t window = 0;
  for (const StateTensor& tensor : tensors_) window = std::max<int64_t>(window, tensor.window.value_or(0));
  ring_pages_ = pages_for(window + profiles.max_tokens, page_size_) + 1;  // the run may begin inside a page
}

int State::fitting(std::span<const int> lengths) const {
  const size_t affordable = affordable_bytes();
  for (int count = std::ssize(lengths); count > 0; --count) {
    const Sizes sizes = sizes_for(lengths.first(count));
    if (sizes.pages <= max_pages_ && bytes_of(sizes) <= affordable) return count;
  }
  fail("the GPU has no memory for the cache of ", grouped(lengths.front()), " tokens. Ask for fewer, or free some.");
}

bool State::start(std::span<const int> lengths) {
  layout_ = Layout(lengths, page_size_);
  lengths_.assign(lengths.begin(), lengths.end());
  first_window_pages_.clear();
  int first = FILLER + 1;
  for (const int length : lengths) {
    first_window_pages_.push_back(first);
    first += window_pages_for(length);
  }

  // A move costs the CUDA graphs, so while there is room no pool shrinks, and the pool of pages doubles.
  const Sizes needed = sizes_for(lengths);
  Sizes grown{sizes_.pages, std::max(needed.window_pages, sizes_.window_pages), std::max(needed.slots, sizes_.slots)};
  if (needed.pages > sizes_.pages) grown.pages = std::clamp<int64_t>(2 * sizes_.pages, needed.pages, max_pages_);
  if (grown == sizes_) return false;
  const Sizes chosen = bytes_of(grown) <= affordable_bytes() ? grown : needed;
  memory_.clear();
  sizes_ = {};  // so that the next group allocates again if this one cannot
  for (const StateTensor& tensor : tensors_) memory_.push_back(device_.allocate(bytes_of(tensor, chosen)));
  sizes_ = chosen;
  return true;
}

PlacedBatch State::pack(std::span<const Chunk> chunks) {
  for (const Chunk& chunk : chunks) {
    if (chunk.cached + std::ssize(chunk.tokens) > lengths_.at(chunk.sequence)) fail("a sequence outgrew its pages.");
  }
  PlacedBatch batch{layout_.pack(chunks), {}};
  for (std::vector<int32_t>* numbers : {&batch.page_table, &batch.read_slots, &batch.write_slots}) {
    for (int32_t& number : *numbers) number += FILLER + 1;
  }
  const int width = batch.page_table.size() / chunks.size();
  for (const Chunk& chunk : chunks) {
    const int first = first_window_pages_[chunk.sequence];
    const int count = window_pages_for(lengths_[chunk.sequence]);
    for (int page = 0; page < width; ++page) batch.window_page_table.push_back(first + page % count);
  }
  return batch;
}

// Past and present are at one address, so that the plugins update the state in place.
void State::add_bindings(Bindings& bindings) const {
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const StateTensor& tensor = tensors_[index];
    bindings[tensor.input] = {memory_[index].get(), type_of(tensor), shape_of(tensor, sizes_)};
    bindings[tensor.output] = {memory_[index].get(), type_of(tensor), {}};
  }
}

int State::window_pages_for(int length) const { return std::min(pages_for(length, page_size_), ring_pages_); }

State::Sizes State::sizes_for(std::span<const int> lengths) const {
  const Layout layout(lengths, page_size_);
  Sizes sizes{.pages = 1 + layout.pages(), .window_pages = 1, .slots = 1 + layout.slots()};
  for (const int length : lengths) sizes.window_pages += window_pages_for(length);
  return sizes;
}

std::vector<int64_t> State::shape_of(const StateTensor& tensor, const Sizes& sizes) const {
  std::vector<int64_t> shape = {sizes.slots};
  if (tensor.is_paged) shape = {tensor.window ? sizes.window_pages : sizes.pages, page_size_};
  shape.insert(shape.end(), tensor.entry.begin(), tensor.entry.end());
  return shape;
}

size_t State::bytes_of(const StateTensor& tensor, const Sizes& sizes) const {
  return product(shape_of(tensor, sizes)) * (tensor.dtype == "fp32" ? 4 : 2);
}

size_t State::bytes_of(const Sizes& sizes) const {
  size_t bytes = 0;
  for (const StateTensor& tensor : tensors_) bytes += bytes_of(tensor, sizes);
  return bytes;
}

// A tenth is left for TensorRT, which wants some for each CUDA graph.
size_t State::affordable_bytes() const {
  const size_t held = bytes_of(sizes_);
  return std::max(held, (held + device_.free_bytes()) / 10 * 9);
}

}  // namespace twostroke::tensorrt

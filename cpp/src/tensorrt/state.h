// The state's memory on the GPU, and the place of each sequence of a group in it.
#pragma once

#include <span>
#include <vector>

#include "batch.h"
#include "bundle.h"
#include "tensorrt/device.h"
#include "tensorrt/engines.h"

namespace twostroke::tensorrt {

// The page and the slot of the rows that round a batch up to its CUDA graph's size. The sequences' come after it.
constexpr int32_t FILLER = 0;

// A forward pass, with the pools' own numbers for its pages and slots.
struct PlacedBatch : Batch {
  std::vector<int32_t> window_page_table;  // of the page table's shape
};

// There are three pools: pages, the pages of layers with a sliding window, and slots. A sequence goes round its
// window's pages, so that they do not grow with its length.
class State {
 public:
  State(const Device& device, const Manifest& manifest, const Profiles& profiles);

  // How many of these sequences have room, from the first. It raises if that is none.
  int fitting(std::span<const int> lengths) const;

  // Forgets the last group, and places these, which fit. True if the tensors have moved.
  bool start(std::span<const int> lengths);

  PlacedBatch pack(std::span<const Chunk> chunks);
  void add_bindings(Bindings& bindings) const;

 private:
  struct Sizes {
    int64_t pages = 0;
    int64_t window_pages = 0;
    int64_t slots = 0;

    bool operator==(const Sizes&) const = default;
  };

  int window_pages_for(int length) const;
  Sizes sizes_for(std::span<const int> lengths) const;
  std::vector<int64_t> shape_of(const StateTensor& tensor, const Sizes& sizes) const;
  size_t bytes_of(const StateTensor& tensor, const Sizes& sizes) const;
  size_t bytes_of(const Sizes& sizes) const;
  size_t affordable_bytes() const;

  const Device& device_;
  const std::vector<StateTensor> tensors_;
  const int page_size_;
  const int max_pages_;
  int ring_pages_ = 0;  // all that a window and one step's tokens can reach

  Sizes sizes_;
  std::vector<Memory> memory_;  // for each tensor
  Layout layout_;
  std::vector<int> lengths_;             // [sequences]
  std::vector<int> first_window_pages_;  // [sequences]
};

}  // namespace twostroke::tensorrt

// A step's index inputs, at addresses on the GPU that never change.
#pragma once

#include <span>

#include "tensorrt/device.h"
#include "tensorrt/engines.h"
#include "tensorrt/state.h"

namespace twostroke::tensorrt {

// One block goes up at every step. The page tables go up only where they change.
class Inputs {
 public:
  Inputs(const Device& device, const Manifest& manifest, const Profiles& profiles, int max_batch);

  void upload(const PlacedBatch& batch);
  void add_bindings(const PlacedBatch& batch, Bindings& bindings) const;

 private:
  void check(const PlacedBatch& batch) const;
  void upload_table(Mirror<int32_t>& table, std::span<const int32_t> pages, int sequences);

  const int vocab_size_;
  const int max_length_;
  const int max_batch_;
  const int max_tokens_;
  const int table_width_;
  const bool has_window_;
  const size_t stride_;  // from one input to the next in the block
  Mirror<int32_t> block_;
  Mirror<int32_t> page_table_;         // [max_batch, table_width]
  Mirror<int32_t> window_page_table_;  // likewise
};

// Adds sequences up to that many, which each decode token 0 into the filler page and slot.
void add_fillers(PlacedBatch& batch, int sequences);

}  // namespace twostroke::tensorrt

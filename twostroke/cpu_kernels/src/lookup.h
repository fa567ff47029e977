// An embedding that is tied to a product: its rows are that matrix's columns, read back out of the panels.
#pragma once

#include "row_reader.h"

class Lookup {
 public:
  explicit Lookup(const Node& node) : weights_(Weights::of(node)) {
    require(!weights_->gated, "a gated matrix is no embedding");
  }

  // As Gather on the stored tensor, and then a Cast to fp32. A quantized one's row is [blocks, bytes] of levels.
  void compute(const Run& run) const {
    const Weights& weights = *weights_;
    const Tensor<void> ids = run.input<void>(0);
    require(ids.type == INT32 || ids.type == INT64, "an input has the wrong type");
    const int64_t width = weights.format == Weights::INT4 ? weights.depth / 2 : weights.depth;
    std::vector<int64_t> shape(ids.shape, ids.shape + ids.rank);
    const int64_t blocks = weights.block ? weights.blocks() : 1;
    if (weights.block) shape.push_back(blocks);
    shape.push_back(width / blocks);
    float* out = run.output(0, shape.data(), shape.size());

    for (int64_t i = 0; i < ids.size; ++i, out += width) {
      const int64_t id =
          ids.type == INT32 ? static_cast<const int32_t*>(ids.data)[i] : static_cast<const int64_t*>(ids.data)[i];
      require(-weights.columns <= id && id < weights.columns, "an index is outside the embedding");
      const int64_t column = id < 0 ? id + weights.columns : id;
      const int64_t panel = column / PANEL;
      const int half = column % PANEL / LANES, lane = column % LANES;
      if (weights.block) read_levels(weights.panel(panel, half), lane, blocks, width / blocks, out);
      else with_reader(weights, panel, [&](auto reader) { read_floats(reader, half, lane, out); });
    }
  }

 private:
  template <class Reader>
  void read_floats(Reader reader, int half, int lane, float* out) const {
    for (int64_t k = 0; k < weights_->depth; k += Reader::ROWS)
      reader.step([&](int row, const Pair& pair) { out[k + row] = pair[half][lane]; });
  }

  static void read_levels(const char* from, int lane, int64_t blocks, int64_t bytes, float* out) {
    for (int64_t block = 0; block < blocks; ++block) {
      from += sizeof(Floats);  // the scales
      for (int64_t word = 0; word < bytes / 4; ++word, from += sizeof(Bytes))
        for (int byte = 0; byte < 4; ++byte) *out++ = uint8_t(from[4 * lane + byte]);
    }
  }

  const std::shared_ptr<const Weights> weights_;
};

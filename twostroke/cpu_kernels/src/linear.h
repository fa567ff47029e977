// after(before(norm(rows)) × weights + bias), in one pass over the weights.
#pragma once

#include <array>
#include <utility>

#include "formula.h"
#include "products.h"

class Linear {
 public:
  explicit Linear(const Node& node)
      : owner_(Weights::shared(node)), weights_(*owner_), before_(node.integers("before")),
        after_(node.integers("after")), norm_(node.integer("norm")), bias_(node.integer("bias")),
        epsilon_(node.real("epsilon")), threads_(node.threads()) {}

  void compute(const Run& run) const {
    switch (weights_.format) {
      case Weights::FP32: return compute<FloatProduct<float>>(run);
      case Weights::FP16: return compute<FloatProduct<Float16>>(run);
      case Weights::BF16: return compute<FloatProduct<BFloat16>>(run);
      case Weights::INT8: return compute<QuantizedProduct<8>>(run);
      case Weights::INT4: return compute<QuantizedProduct<4>>(run);
    }
  }

 private:
  enum Norm { NONE, RMS, LAYER };
  static constexpr int64_t GROUP_BYTES = 1 << 19;  // of rows that go through all the panels together, in the L2 cache
  static constexpr int64_t FEWEST_TILES = 8;       // in such a group, since each group reads the weights again
  // Bytes of each plane that cover the memory's latency. CPUs with the wider vectors read faster.
  static constexpr int64_t LOOKAHEAD = LANES == 16 ? 2048 : 512;

  template <class Product>
  void compute(const Run& run) const {
    static constexpr int TILE = Product::TILE;
    static constexpr int64_t STACK = Formula::LONGEST / TILE;  // tiles that share one run of the formula
    static constexpr auto multiply = by_rows<Product>(std::make_index_sequence<TILE>());
    using Piece = typename Product::Piece;

    const Tensor<float> x = run.input(0), bias = bias_ ? run.input(bias_) : Tensor<float>{};
    const int64_t depth = weights_.depth, rows = x.size / depth, width = weights_.columns / (1 + weights_.gated);
    require(x.rank && x.width() == depth && (!bias_ || bias.size == weights_.columns), "a product's shapes do not fit");
    Scratch<int64_t, 64> shape(x.rank);
    std::copy_n(x.shape, x.rank, &shape[0])[-1] = width;
    float* out = run.output(0, &shape[0], x.rank);
    if (!rows) return;
    Formula::Inputs before, after;
    before_.bind(run, rows, depth, before), after_.bind(run, rows, width, after);

    const int64_t tiles = divide_up(rows, TILE), pieces = Product::pieces(weights_), panels = weights_.panels();
    const int64_t parts = std::min<int64_t>(tiles, threads_);
    Scratch<Piece> placed(tiles * pieces);
    Scratch<float> scratch(parts * depth);
    run.parallel(threads_, parts, [&](int64_t part) {
      for (int64_t row = tiles * part / parts * TILE; row < std::min(tiles * (part + 1) / parts * TILE, rows); ++row) {
        const float* values = prepare(x.data + row * depth, row, before, &scratch[part * depth]);
        Product::place(weights_, values, &placed[row / TILE * pieces], row % TILE);
      }
    });

    const int64_t groups = divide_up(tiles, std::max<int64_t>(GROUP_BYTES / (pieces * sizeof(Piece)), FEWEST_TILES));
    run.parallel(threads_, groups * panels, [&](int64_t task) {
      const int64_t panel = task % panels, group = task / panels;
      const int64_t first = tiles * group / groups, count = tiles * (group + 1) / groups - first;
      const int64_t column[] = {weights_.column(panel, 0), weights_.column(panel, 1)};
      const int lanes[] = {weights_.lanes(panel, 0), weights_.lanes(panel, 1)};
      const int halves = weights_.gated || !lanes[1] ? 1 : 2;  // of the output
      Pair start = {};
      for (int half : {0, 1})
        if (bias_ && lanes[half]) std::memcpy(&start[half], bias.data + column[half], 4 * lanes[half]);

      const char* weights = weights_.panel(panel);
      for (int64_t i = 0; i < count;) {
        const int64_t row = (first + i) * TILE;
        const int height = std::min<int64_t>(TILE * std::min(STACK, count - i), rows - row);
        for (int half = 0; half < halves; ++half) {
          after_.fetch(after, {row, column[half], height, false});
          for (int j = 0; j < height; ++j) prefetch(out + (row + j) * width + column[half]);
        }
        Pair sums[TILE * STACK];
        for (int j = 0; j < height; ++j) sums[j][0] = start[0], sums[j][1] = start[1];
        for (int j = 0; j < height; j += TILE, ++i) {
          // One tile fetches just ahead of itself. Several share the fetching of the next panel.
          const char* later = weights + (count == 1 ? LOOKAHEAD : weights_.panel_bytes() * (count + i) / count);
          const Lookahead ahead = {later, later + weights_.plane_bytes(), divide_up(64, count)};
          multiply[std::min(TILE, height - j) - 1](weights_, &placed[(first + i) * pieces], weights, ahead, sums + j);
        }

        const auto strip = [&](int half) { return Strip{reinterpret_cast<const float*>(&sums[0][half]), PANEL}; };
        for (int half = 0; half < halves; ++half)
          after_.apply(after, strip(half), strip(1), {row, column[half], height, false, lanes[half]},
                       out + row * width + column[half], width);
      }
    });
  }

  template <class Product, size_t... INDEX>
  static constexpr auto by_rows(std::index_sequence<INDEX...>) {
    return std::array{&Product::template multiply<INDEX + 1>...};
  }

  // The row as the product takes it: in `scratch`, if anything changes it.
  const float* prepare(const float* values, int64_t row, const Formula::Inputs& inputs, float* scratch) const {
    const int64_t depth = weights_.depth;
    if (norm_ != NONE) {
      Floats sum = {}, squares = {};
      if (norm_ == LAYER)
        for (int64_t i = 0; i < depth; i += LANES) sum += load(values + i);
      const float mean = total(sum) / depth;
      for (int64_t i = 0; i < depth; i += LANES)
        squares = fma(load(values + i) - mean, load(values + i) - mean, squares);
      const float factor = 1 / std::sqrt(total(squares) / depth + epsilon_);
      for (int64_t i = 0; i < depth; i += LANES) store(scratch + i, (load(values + i) - mean) * factor);
      values = scratch;
    }
    if (before_.empty()) return values;
    for (int64_t i = 0; i < depth; i += Formula::LONGEST * LANES) {
      const Strip strip = {values + i, LANES};
      const int count = std::min<int64_t>(Formula::LONGEST, (depth - i) / LANES);
      before_.apply(inputs, strip, strip, {row, i, count, true}, scratch + i, LANES);
    }
    return scratch;
  }

  const std::shared_ptr<const Weights> owner_;
  const Weights& weights_;
  const Formula before_, after_;
  const int64_t norm_, bias_;  // the bias is that input, unless this is 0
  const float epsilon_;
  const int threads_;
};

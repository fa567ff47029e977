// after(before(norm(rows)) × weights + bias), in one pass over the weights.
#pragma once

#include "formula.h"
#include "norm.h"
#include "products.h"

class Linear {
 public:
  explicit Linear(const Node& node)
      : owner_(Weights::shared(node)), weights_(*owner_), before_(node.integers("before")),
        after_(node.integers("after")), norm_(node.integer("norm")), bias_(node.integer("bias")),
        epsilon_(node.real("epsilon")), threads_(node.threads()), succession_{weights_.layout(), {}} {}

  void compute(const Run& run) const {
    with_product(weights_, [&](auto product) { compute<decltype(product)>(run); });
  }

 private:
  enum Norm { NONE, RMS, LAYER };
  static constexpr int64_t GROUP_BYTES = 1 << 19;  // of rows that go through all the panels together, in the L2 cache
  static constexpr int64_t FEWEST_TILES = 8;       // in such a group, since each group reads the weights again

  // Of input, that each thread makes ready for itself. That is sooner than waiting for a share from every other.
  static constexpr int64_t MOST_REPEATED_BYTES = 64 << 10;

  // One run's tensors.
  struct Operands {
    int64_t rows, width;  // of the output
    const float *x, *bias;
    float* out;
    Formula::Inputs before, after;
  };

  template <class Product>
  void compute(const Run& run) const {
    using Piece = typename Product::Piece;
    Operands operands;
    bind(run, operands);
    const int64_t rows = operands.rows;
    if (!rows) return;
    const int64_t tiles = divide_up(rows, Product::TILE);
    const int64_t pieces = Product::pieces(weights_);
    const int64_t panels = weights_.panels();

    if (rows == 1 || 4 * rows * weights_.depth <= MOST_REPEATED_BYTES) {
      const auto body = [&](Tasks& tasks) {
        Lookahead::begin(weights_, tasks.first());
        Scratch<Piece, 128 << 10> placed(tiles * pieces);
        Scratch<float, 64 << 10> scratch(weights_.depth);
        for (int64_t row = 0; row < rows; ++row) place<Product>(operands, row, &scratch[0], &placed[0]);
        tasks.each([&](int64_t panel) { multiply<Product>(operands, &placed[0], 0, tiles, panel); });
      };
      return run.pool.share(threads_, panels, body, &succession_);
    }

    Scratch<Piece> placed(tiles * pieces);
    run.pool.share(threads_, rows, [&](Tasks& tasks) {
      Scratch<float, 64 << 10> scratch(weights_.depth);
      tasks.each([&](int64_t row) { place<Product>(operands, row, &scratch[0], &placed[0]); });
    });
    const int64_t groups = divide_up(tiles, std::max<int64_t>(GROUP_BYTES / (pieces * sizeof(Piece)), FEWEST_TILES));
    const auto work = [&](int64_t task) {
      const int64_t group = task / panels;
      const int64_t first = tiles * group / groups;
      multiply<Product>(operands, &placed[0], first, tiles * (group + 1) / groups - first, task % panels);
    };
    run.pool.share(threads_, groups * panels, [&](Tasks& tasks) { tasks.each(work); }, &succession_);
  }

  void bind(const Run& run, Operands& operands) const {
    const Tensor<float> x = run.input(0);
    const Tensor<float> bias = bias_ ? run.input(bias_) : Tensor<float>{};
    require(x.rank && x.width() == weights_.depth && (!bias_ || bias.size == weights_.columns),
            "a product's shapes do not fit");
    operands.rows = x.size / weights_.depth;
    operands.width = weights_.columns / (1 + weights_.gated);
    operands.x = x.data;
    operands.bias = bias.data;
    Scratch<int64_t, 64> shape(x.rank);
    std::copy_n(x.shape, x.rank, &shape[0])[-1] = operands.width;
    operands.out = run.output(0, &shape[0], x.rank);
    if (!operands.rows) return;
    before_.bind(run, operands.rows, weights_.depth, operands.before);
    after_.bind(run, operands.rows, operands.width, operands.after);
  }

  template <class Product>
  void place(const Operands& operands, int64_t row, float* scratch, typename Product::Piece* tiles) const {
    const float* values = prepare(operands.x + row * weights_.depth, row, operands.before, scratch);
    Product::place(weights_, values, tiles + row / Product::TILE * Product::pieces(weights_), row % Product::TILE);
  }

  // `count` tiles, from the `first`, times one panel.
  template <class Product>
  void multiply(const Operands& operands, const typename Product::Piece* tiles, int64_t first, int count,
                int64_t panel) const {
    static constexpr int TILE = Product::TILE;
    static constexpr int STACK = Formula::LONGEST / TILE;  // tiles that share one run of the formula
    const int64_t width = operands.width;
    const int64_t pieces = Product::pieces(weights_);
    const int64_t column[] = {weights_.column(panel, 0), weights_.column(panel, 1)};
    const int lanes[] = {weights_.lanes(panel, 0), weights_.lanes(panel, 1)};
    const int halves = weights_.gated || !lanes[1] ? 1 : 2;  // of the output
    Pair start = {};
    UNROLL for (int half = 0; half < 2; ++half)
      if (bias_ && lanes[half]) start[half] = load_some(operands.bias + column[half], lanes[half]);

    for (int i = 0; i < count;) {
      const int64_t row = (first + i) * TILE;
      const int height = std::min<int64_t>(TILE * std::min(STACK, count - i), operands.rows - row);
      float* out = operands.out + row * width;
      for (int half = 0; half < halves; ++half) {
        after_.fetch(operands.after, {row, column[half], height, false});
        for (int j = 0; j < height; ++j) prefetch_to_write(out + j * width + column[half]);
      }
      Pair sums[TILE * STACK];
      for (int j = 0; j < height; ++j) sums[j][0] = start[0], sums[j][1] = start[1];
      for (int j = 0; j < height; j += TILE, ++i) {
        const int rows = std::min(TILE, height - j);
        Product::multiply(weights_, panel, tiles + (first + i) * pieces, rows, Turn{i, count}, sums + j);
      }

      const auto strip = [&](int half) { return Strip{reinterpret_cast<const float*>(&sums[0][half]), PANEL}; };
      for (int half = 0; half < halves; ++half)
        after_.apply(operands.after, strip(half), strip(1), {row, column[half], height, false, lanes[half]},
                     out + column[half], width);
    }
  }

  // The row as the product takes it: in `scratch`, if anything changes it.
  const float* prepare(const float* values, int64_t row, const Formula::Inputs& inputs, float* scratch) const {
    const int64_t depth = weights_.depth;
    if (norm_ != NONE) {
      normalize(values, depth, norm_ == LAYER, epsilon_, [&](int64_t i, Floats normal) { store(scratch + i, normal); });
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
  mutable Succession succession_;  // which only the pool's present caller touches
};

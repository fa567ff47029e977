// after(before(norm(rows)) × weights + bias), in one pass over the weights.
#pragma once

#include "formula.h"
#include "norm.h"
#include "products.h"

class Linear {
 public:
  explicit Linear(const Node& node)
      : owner_(Weights::of(node)), weights_(*owner_), before_(node.integers("before")),
        after_(node.integers("after")), norm_(node.integer("norm")), bias_(node.integer("bias")),
        epsilon_(node.real("epsilon")), succession_{weights_.layout(), {}} {}

  void compute(const Run& run) const {
    with_product(weights_, [&](auto product) { compute<decltype(product)>(run); });
  }

 private:
  enum Norm { NONE, RMS, LAYER };

  // A group of rows goes through all the panels together. It fits the L2 cache, unless it would then be so small that
  // reading the weights again for each group costs more.
  static constexpr int64_t GROUP_BYTES = 1 << 19, FEWEST_TILES = 8;

  // Up to this much input, each thread prepares every row for itself, which is quicker than waiting for the others.
  static constexpr int64_t MOST_REPEATED_BYTES = 64 << 10;

  // With this many rows for each thread, each takes its own through all the panels, and no row passes between cores.
  static constexpr int64_t FEWEST_OWN_ROWS = 60;

  struct Rows {
    int64_t first, count;
  };

  // One run's tensors.
  struct Operands {
    int64_t rows, width;  // of the output
    const float *x, *bias;
    float* out;
    Formula::Inputs before, after;
  };

  template <class Product>
  void compute(const Run& run) const {
    Operands operands;
    bind(run, operands);
    const int64_t rows = operands.rows;
    if (!rows) return;
    const int64_t tile_bytes = Product::pieces(weights_) * sizeof(typename Product::Piece);
    const int64_t groups = divide_up(rows, Product::TILE * std::max(GROUP_BYTES / tile_bytes, FEWEST_TILES));

    if (rows == 1 || 4 * rows * weights_.depth <= MOST_REPEATED_BYTES) return with_own_tiles<Product>(run, operands, 1);
    const int threads = run.pool.count();
    if (rows < FEWEST_OWN_ROWS * threads) return with_shared_tiles<Product>(run, operands, groups);
    with_own_tiles<Product>(run, operands, divide_up(groups, threads) * threads);
  }

  // A task is a group of rows and a panel. Each thread makes the tiles of the groups that it gets.
  template <class Product>
  void with_own_tiles(const Run& run, const Operands& operands, int64_t groups) const {
    const int64_t panels = weights_.panels();
    const int64_t most_tiles = divide_up(divide_up(operands.rows, groups), Product::TILE);
    const auto body = [&](Tasks& tasks) {
      Lookahead::begin(weights_, tasks.first() % panels);
      Scratch<typename Product::Piece, 128 << 10> tiles(most_tiles * Product::pieces(weights_));
      Scratch<float, 64 << 10> scratch(weights_.depth);
      Rows rows = {};
      int64_t first_task = -panels;  // of the group that is in `tiles`
      tasks.each([&](int64_t task) {
        if (task < first_task || task >= first_task + panels) {
          const int64_t group = task / panels;
          first_task = group * panels;
          rows.first = operands.rows * group / groups;
          rows.count = operands.rows * (group + 1) / groups - rows.first;
          for (int64_t i = 0; i < rows.count; ++i) place<Product>(operands, rows.first + i, &scratch[0], &tiles[0], i);
        }
        multiply<Product>(operands, &tiles[0], rows, task - first_task);
      });
    };
    run.pool.share(groups * panels, body, &succession_);
  }

  // The same, but the threads first make all the tiles together.
  template <class Product>
  void with_shared_tiles(const Run& run, const Operands& operands, int64_t groups) const {
    const int64_t panels = weights_.panels();
    const int64_t pieces = Product::pieces(weights_);
    const int64_t count = divide_up(operands.rows, Product::TILE);
    Scratch<typename Product::Piece> tiles(count * pieces);
    run.pool.share(operands.rows, [&](Tasks& tasks) {
      Scratch<float, 64 << 10> scratch(weights_.depth);
      tasks.each([&](int64_t row) { place<Product>(operands, row, &scratch[0], &tiles[0], row); });
    });
    const auto work = [&](int64_t task) {
      const int64_t group = task / panels;
      const int64_t tile = count * group / groups;
      const int64_t first = tile * Product::TILE;
      const int64_t end = std::min(count * (group + 1) / groups * Product::TILE, operands.rows);
      multiply<Product>(operands, &tiles[tile * pieces], {first, end - first}, task % panels);
    };
    run.pool.parallel(groups * panels, work, &succession_);
  }

  void bind(const Run& run, Operands& operands) const {
    const Tensor<float> x = run.input(0);
    const Tensor<float> bias = bias_ ? run.input(bias_) : Tensor<float>{};
    require(x.rank && x.width() == weights_.depth && (!bias_ || bias.size == weights_.columns),
            "a product's shapes do not fit");
    operands.rows = x.size / weights_.depth;
    operands.width = weights_.gated ? weights_.columns / 2 : weights_.columns;
    operands.x = x.data;
    operands.bias = bias.data;
    Scratch<int64_t, 64> shape(x.rank);
    std::copy_n(x.shape, x.rank, &shape[0]);
    shape[x.rank - 1] = operands.width;
    operands.out = run.output(0, &shape[0], x.rank);
    if (!operands.rows) return;
    before_.bind(run, operands.rows, weights_.depth, operands.before);
    after_.bind(run, operands.rows, operands.width, operands.after);
  }

  // Makes a row of the input the tiles' row `at`.
  template <class Product>
  void place(const Operands& operands, int64_t row, float* scratch, typename Product::Piece* tiles, int64_t at) const {
    const float* values = prepare(operands.x + row * weights_.depth, row, operands.before, scratch);
    Product::place(weights_, values, tiles + at / Product::TILE * Product::pieces(weights_), at % Product::TILE);
  }

  // Those rows, which are in `tiles`, times one panel.
  template <class Product>
  void multiply(const Operands& operands, const typename Product::Piece* tiles, Rows rows, int64_t panel) const {
    static constexpr int TILE = Product::TILE;
    static constexpr int STACK = Formula::LONGEST / TILE;  // tiles that share one run of the formula
    const int count = divide_up(rows.count, TILE);
    const int64_t width = operands.width;
    const int64_t pieces = Product::pieces(weights_);
    const int64_t column[] = {weights_.column(panel, 0), weights_.column(panel, 1)};
    const int lanes[] = {weights_.lanes(panel, 0), weights_.lanes(panel, 1)};
    const int halves = weights_.gated || !lanes[1] ? 1 : 2;  // of the output
    Pair start = {};
    UNROLL for (int half = 0; half < 2; ++half)
      if (bias_ && lanes[half]) start[half] = load_some(operands.bias + column[half], lanes[half]);

    for (int i = 0; i < count;) {
      const int64_t row = rows.first + i * TILE;
      const int height = std::min<int64_t>(TILE * STACK, rows.count - i * TILE);
      float* out = operands.out + row * width;
      for (int half = 0; half < halves; ++half) {
        after_.fetch(operands.after, {row, column[half], height, false});
        for (int j = 0; j < height; ++j) prefetch_to_write(out + j * width + column[half]);
      }
      Pair sums[TILE * STACK];
      for (int j = 0; j < height; ++j) {
        sums[j][0] = start[0];
        sums[j][1] = start[1];
      }
      for (int j = 0; j < height; j += TILE, ++i)
        Product::multiply(weights_, panel, tiles + i * pieces, std::min(TILE, height - j), Turn{i, count}, sums + j);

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
    before_.apply_to_row(inputs, row, depth, values, scratch);
    return scratch;
  }

  const std::shared_ptr<const Weights> owner_;
  const Weights& weights_;
  const Formula before_, after_;
  const int64_t norm_, bias_;  // the bias is that input, unless this is 0
  const float epsilon_;
  mutable Succession succession_;  // which only the pool's present caller touches
};

// A bank of experts, as onnxruntime's MoE and QMoE with one expert for each row. Only the chosen experts are read.
#pragma once

#include "functions.h"
#include "products.h"

class Experts {
 public:
  explicit Experts(const Node& node)
      : activation_(node.integer("activation")), width_(node.integer("width")), inner_(node.integer("inner")),
        alpha_(node.real("alpha")), beta_(node.real("beta")), limit_(node.real("limit")),
        is_biased_(node.integer("biased")) {
    const int64_t experts = node.integer("experts");
    require(experts > 0 && experts <= 1 << 16 && activation_ >= SWIGLU && activation_ <= RELU2,
            "a bank of experts has a form that no kernel takes");
    const int64_t outputs = activation_ == RELU2 ? inner_ : 2 * inner_;
    const std::shared_ptr<Session> session = node.session();
    for (int64_t expert = 0; expert < experts; ++expert) {
      gate_up_.emplace_back(stored(node, "gate_up_", expert, width_, outputs), *session);
      down_.emplace_back(stored(node, "down_", expert, inner_, width_), *session);
    }
  }

  void compute(const Run& run) const {
    with_product(down_[0], [&](auto product) { compute<decltype(product)>(run); });
  }

 private:
  enum Input { ROWS, ROUTE, GATE_UP_BIAS, DOWN_BIAS };
  enum Activation { SWIGLU, GEGLU, RELU2 };  // as experts.py has them
  static constexpr int64_t GROUP_TILES = 8;

  // One expert's matrix. The names of its product's attributes start with `product`.
  static StoredMatrix stored(const Node& node, const char* product, int64_t expert, int64_t depth, int64_t columns) {
    const auto offset = [&](const std::string& name) {
      const int64_t stride = node.integer(product + name + "_stride");
      require(stride > 0 && stride < int64_t{1} << 46, "a weight is outside the weights file");
      return node.integer(product + name) + expert * stride;
    };
    StoredMatrix matrix = {node.integer("type"), depth, columns, offset("offset")};
    matrix.block = node.integer("block");
    if (matrix.block) {
      matrix.bits = node.integer("bits");
      matrix.scales_offset = offset("scales_offset");
    }
    return matrix;
  }

  // Rows that chose one expert: order[first] and the next ones.
  struct Tile {
    int64_t expert, first, count;
  };

  struct Plan {
    std::vector<int64_t> order;
    std::vector<Tile> tiles;
    std::vector<int64_t> groups;  // where each run of one expert's tiles starts, and where the last ends
  };

  static Plan plan_for(const Tensor<float>& route, int64_t tile_rows) {
    const int64_t experts = route.width();
    std::vector<std::vector<int64_t>> by_expert(experts);
    for (int64_t row = 0; row < route.size / experts; ++row) {
      const float* scores = route.data + row * experts;
      by_expert[std::max_element(scores, scores + experts) - scores].push_back(row);
    }
    Plan plan;
    for (int64_t expert = 0; expert < experts; ++expert) {
      const int64_t first = plan.order.size();
      const int64_t count = by_expert[expert].size();
      for (int64_t done = 0; done < count; done += tile_rows) {
        if (done % (GROUP_TILES * tile_rows) == 0) plan.groups.push_back(plan.tiles.size());
        plan.tiles.push_back({expert, first + done, std::min(tile_rows, count - done)});
      }
      plan.order.insert(plan.order.end(), by_expert[expert].begin(), by_expert[expert].end());
    }
    plan.groups.push_back(plan.tiles.size());
    return plan;
  }

  template <class Product>
  void compute(const Run& run) const {
    const Tensor<float> x = run.input(ROWS);
    const Tensor<float> route = run.input(ROUTE);
    const Tensor<float> gate_up_bias = is_biased_ ? run.input(GATE_UP_BIAS) : Tensor<float>{};
    const Tensor<float> down_bias = is_biased_ ? run.input(DOWN_BIAS) : Tensor<float>{};
    const int64_t experts = down_.size();
    const int64_t rows = x.size / width_;
    require(x.rank && x.width() == width_ && route.width() == experts && route.size == rows * experts,
            "a bank of experts' shapes do not fit");
    require(!is_biased_ || (gate_up_bias.size == experts * gate_up_[0].columns && down_bias.size == experts * width_),
            "a bank of experts' biases do not fit");
    float* out = run.output(0, x.shape, x.rank);
    const Plan plan = plan_for(route, Product::TILE);

    Scratch<float> activations(rows * inner_);
    float* between = &activations[0];
    const auto activate = [&](int64_t row, int64_t panel, const Pair& sums) {
      if (activation_ != RELU2) return store(between + row * inner_ + panel * LANES, gated(sums));
      const Pair positive = {larger(Floats{}, sums[0]), larger(Floats{}, sums[1])};
      store_panel(between + row * inner_, inner_, panel, {positive[0] * positive[0], positive[1] * positive[1]});
    };
    multiply<Product>(run, plan, x.data, gate_up_, gate_up_bias.data, activate);
    const auto finish = [&](int64_t row, int64_t panel, const Pair& sums) {
      store_panel(out + row * width_, width_, panel, sums);
    };
    multiply<Product>(run, plan, between, down_, down_bias.data, finish);
  }

  // Calls finish(row, panel, sums) for each row and each panel of its expert's matrix.
  template <class Product, class Finish>
  void multiply(const Run& run, const Plan& plan, const float* input, const std::vector<Weights>& matrices,
                const float* biases, const Finish& finish) const {
    const Weights& any = matrices[0];
    const int64_t pieces = Product::pieces(any);
    const int64_t panels = any.panels();
    Scratch<typename Product::Piece> placed(plan.tiles.size() * pieces);
    run.pool.parallel(plan.tiles.size(), [&](int64_t index) {
      const Tile& tile = plan.tiles[index];
      for (int row = 0; row < tile.count; ++row)
        Product::place(any, input + plan.order[tile.first + row] * any.depth, &placed[index * pieces], row);
    });

    run.pool.parallel((plan.groups.size() - 1) * panels, [&](int64_t task) {
      const int64_t panel = task % panels;
      const int64_t first = plan.groups[task / panels];
      const int count = plan.groups[task / panels + 1] - first;
      const int64_t expert = plan.tiles[first].expert;
      const Weights& weights = matrices[expert];
      Pair bias = {};
      for (int half : {0, 1})
        if (biases && weights.lanes(panel, half))
          bias[half] = load(biases + expert * weights.columns + weights.column(panel, half));

      for (int i = 0; i < count; ++i) {
        const Tile& tile = plan.tiles[first + i];
        Pair sums[Product::TILE];
        for (int row = 0; row < tile.count; ++row) std::memcpy(sums[row], bias, sizeof bias);
        Product::multiply(weights, panel, &placed[(first + i) * pieces], tile.count, Turn{i, count}, sums);
        for (int row = 0; row < tile.count; ++row) finish(plan.order[tile.first + row], panel, sums[row]);
      }
    });
  }

  // A width is a multiple of 16, so half a panel is all inside it or all outside.
  static void store_panel(float* row, int64_t width, int64_t panel, const Pair& values) {
    store(row + panel * PANEL, values[0]);
    if (panel * PANEL + LANES < width) store(row + panel * PANEL + LANES, values[1]);
  }

  // The gate's columns and the up projection's alternate. NaN passes the limits.
  Floats gated(const Pair& sums) const {
    Floats gate = even_lanes(sums[0], sums[1]);
    Floats up = odd_lanes(sums[0], sums[1]);
    if (activation_ == GEGLU) return gelu_tanh(gate) * up;
    gate = smaller(splat(limit_), gate);
    up = larger(splat(-limit_), smaller(splat(limit_), up));
    return gate * sigmoid(alpha_ * gate) * (up + beta_);
  }

  const int64_t activation_, width_, inner_;
  const float alpha_, beta_, limit_;
  const bool is_biased_;
  std::vector<Weights> gate_up_, down_;
};

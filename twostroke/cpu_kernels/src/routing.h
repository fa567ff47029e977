// What lies on either side of a bank of experts: choosing each token's experts, and adding up what they give.
#pragma once

#include "formula.h"

constexpr int64_t ROUTED_TOGETHER = 4;  // tokens in a task. Fewer are not worth another thread.

// From [tokens, experts] scores and [tokens, width] rows to the [tokens, choices] weights of each token's best experts,
// and to Experts' inputs: the token's row once for each choice, and a row that is 1 at that choice and 0 elsewhere.
class Route {
 public:
  explicit Route(const Node& node)
      : choices_(node.integer("choices")), softmax_first_(node.integer("softmax_first")),
        scaling_(node.integer("scaling")) {}

  void compute(const Run& run) const {
    const Tensor<float> scores = run.input(0);
    const Tensor<float> x = run.input(1);
    require(scores.rank == 2 && x.rank == 2 && scores.shape[0] == x.shape[0], "each token must have a row of scores");
    const int64_t tokens = x.shape[0];
    const int64_t width = x.width();
    const int64_t experts = scores.width();
    require(0 < choices_ && choices_ <= experts && experts <= MOST_EXPERTS, "no kernel takes so many experts");
    const int64_t shapes[][2] = {{tokens, choices_}, {tokens * choices_, width}, {tokens * choices_, experts}};
    float* const weights = run.output(0, shapes[0], 2);
    float* const rows = run.output(1, shapes[1], 2);
    float* const route = run.output(2, shapes[2], 2);

    run.pool.in_strips(tokens, ROUTED_TOGETHER, [&](int64_t token) {
      const int64_t first = token * choices_;
      choose(scores.data + token * experts, experts, weights + first, route + first * experts);
      for (int64_t row = first; row < first + choices_; ++row)
        std::copy_n(x.data + token * width, width, rows + row * width);
    });
  }

 private:
  enum Scaling { NONE, BY_THEIR_SUM, SOFTMAX };  // of the chosen scores
  static constexpr int64_t MOST_EXPERTS = 4096;

  // As TopK: the best first, and of equal scores the one with the lower index. A NaN is chosen, and so passed on.
  void choose(const float* given, int64_t experts, float* weights, float* route) const {
    float scores[MOST_EXPERTS];
    bool is_taken[MOST_EXPERTS];
    std::copy_n(given, experts, scores);
    std::fill_n(is_taken, experts, false);
    std::fill_n(route, choices_ * experts, 0.0f);
    if (softmax_first_) softmax(scores, experts);
    for (int64_t choice = 0; choice < choices_; ++choice) {
      int64_t best = -1;
      for (int64_t expert = 0; expert < experts; ++expert)
        if (!is_taken[expert] && (best < 0 || scores[expert] > scores[best] || std::isnan(scores[expert])))
          best = expert;
      is_taken[best] = true;
      weights[choice] = scores[best];
      route[choice * experts + best] = 1;
    }
    if (scaling_ == SOFTMAX) softmax(weights, choices_);
    if (scaling_ == BY_THEIR_SUM) divide_by_sum(weights, choices_);
  }

  static void softmax(float* values, int64_t count) {
    const float top = *std::max_element(values, values + count);
    for (int64_t i = 0; i < count; i += LANES)
      store_some(values + i, exp(load_some(values + i, count - i) - top), count - i);
    divide_by_sum(values, count);
  }

  static void divide_by_sum(float* values, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += values[i];
    for (int64_t i = 0; i < count; ++i) values[i] /= sum;
  }

  const int64_t choices_;
  const bool softmax_first_;
  const int64_t scaling_;
};

// after(each token's sum of its [tokens * choices, width] rows, times their [tokens, choices] weights).
class WeightedSum {
 public:
  explicit WeightedSum(const Node& node) : after_(node.integers("after")) {}

  void compute(const Run& run) const {
    const Tensor<float> x = run.input(0);
    const Tensor<float> weights = run.input(1);
    const int64_t width = x.width();
    require(weights.rank == 2 && width % 16 == 0 && x.size == weights.size * width, "each row must have a weight");
    const int64_t tokens = weights.shape[0];
    const int64_t choices = weights.shape[1];
    const int64_t shape[] = {tokens, width};
    float* const out = run.output(0, shape, 2);
    if (!tokens) return;
    Formula::Inputs inputs;
    after_.bind(run, tokens, width, inputs);

    run.pool.in_strips(tokens, ROUTED_TOGETHER, [&](int64_t token) {
      float* const to = out + token * width;
      for (int64_t column = 0; column < width; column += LANES) {
        Floats sum = {};
        for (int64_t row = token * choices; row < (token + 1) * choices; ++row)
          sum = fma(splat(weights.data[row]), load(x.data + row * width + column), sum);
        store(to + column, sum);
      }
      if (!after_.empty()) after_.apply_to_row(inputs, token, width, to, to);
    });
  }

 private:
  const Formula after_;
};

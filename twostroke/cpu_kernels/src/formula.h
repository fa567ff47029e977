// The elementwise nodes on either side of a product, run on its values while they are in the cache.
#pragma once

#include "functions.h"
#include "node.h"

// Vectors that are `stride` floats apart.
struct Strip {
  const float* data;
  int64_t stride;

  Floats operator[](int index) const { return load(data + index * stride); }
};

// Steps of (operation, first value, second value). Values are numbered: the arguments, then each step's result.
class Formula {
 public:
  enum Operation { INPUT, ADD, SUB, MUL, DIV, RELU, SIGMOID, TANH, GELU, GELU_TANH };  // as __init__.py has them
  static constexpr int ARGUMENTS = 2, MOST_STEPS = 24, LONGEST = 12;

  explicit Formula(const std::vector<int64_t>& numbers) {
    require(numbers.size() % 3 == 0 && numbers.size() <= 3 * MOST_STEPS, "a formula is too long");
    for (size_t i = 0; i < numbers.size(); i += 3) {
      const uint64_t operation = numbers[i], first = numbers[i + 1], second = numbers[i + 2];
      require(operation <= GELU_TANH && (operation == INPUT || std::max(first, second) < ARGUMENTS + steps_.size()),
              "a formula reads a value that it does not have");
      steps_.push_back({Operation(operation), uint32_t(first), uint32_t(second)});
    }
  }

  // The node's inputs that the formula reads, for one run. Each is a scalar, one row, or a row for each of `rows`.
  struct Inputs {
    struct {
      const float* data;  // null for a scalar
      int64_t row_stride;
      Floats scalar;
    } by_step[MOST_STEPS];
  };

  void bind(const Run& run, int64_t rows, int64_t width, Inputs& inputs) const {
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (steps_[i].operation != INPUT) continue;
      const Tensor<float> x = run.input(steps_[i].first);
      require(x.size == 1 || (x.width() == width && (x.size == width || x.size == rows * width)),
              "an input does not fit the product's shape");
      if (x.size == 1) inputs.by_step[i] = {nullptr, 0, splat(*x.data)};
      else inputs.by_step[i] = {x.data, x.size == width ? 0 : width, Floats{}};
    }
  }

  // Where a strip of up to LONGEST vectors lies. It runs down the rows, or along one.
  struct Place {
    int64_t row, column;
    int count;
    bool along_row;
    int lanes = LANES;  // that are within the width
  };

  void apply(const Inputs& inputs, Strip first, Strip second, Place at, float* out, int64_t out_stride) const {
    Floats results[MOST_STEPS][LONGEST];
    Strip values[ARGUMENTS + MOST_STEPS];
    values[0] = first;
    values[1] = second;
    for (size_t i = 0; i < steps_.size(); ++i) {
      Strip& value = values[ARGUMENTS + i];
      value = {reinterpret_cast<const float*>(results[i]), LANES};
      if (steps_[i].operation != INPUT) {
        compute(steps_[i].operation, values[steps_[i].first], values[steps_[i].second], at.count, results[i]);
      } else if (const auto& input = inputs.by_step[i]; !input.data) {
        value = {reinterpret_cast<const float*>(&input.scalar), 0};
      } else {
        const float* start = input.data + at.row * input.row_stride + at.column;
        const Strip source = {start, at.along_row ? LANES : input.row_stride};
        if (at.lanes == LANES) value = source;
        else
          for (int j = 0; j < at.count; ++j) results[i][j] = load_some(start + j * source.stride, at.lanes);
      }
    }
    const Strip result = steps_.empty() ? first : values[ARGUMENTS + steps_.size() - 1];
    for (int j = 0; j < at.count; ++j, out += out_stride)  // store_some would put every vector on the stack first
      if (at.lanes == LANES) store(out, result[j]);
      else std::memcpy(out, result.data + j * result.stride, 4 * at.lanes);
  }

  // To a whole row, whose width is a multiple of LANES. `out` may be `values`.
  void apply_to_row(const Inputs& inputs, int64_t row, int64_t width, const float* values, float* out) const {
    for (int64_t column = 0; column < width; column += LONGEST * LANES) {
      const Strip strip = {values + column, LANES};
      const int count = std::min<int64_t>(LONGEST, (width - column) / LANES);
      apply(inputs, strip, strip, {row, column, count, true}, out + column, LANES);
    }
  }

  // Asks for a strip's inputs early. Down the rows, no two are near each other, so the CPU would not foresee them.
  void fetch(const Inputs& inputs, Place at) const {
    for (size_t i = 0; i < steps_.size(); ++i)
      if (const auto& input = inputs.by_step[i]; steps_[i].operation == INPUT && input.data)
        for (int j = 0; j < (input.row_stride ? at.count : 1); ++j)
          prefetch(input.data + (at.row + j) * input.row_stride + at.column);
  }

  bool empty() const { return steps_.empty(); }

 private:
  static void compute(Operation operation, Strip a, Strip b, int count, Floats* __restrict out) {
    const auto each = [&](auto function) INLINED {
      if (count == LONGEST) {
        UNROLL for (int i = 0; i < LONGEST; ++i) out[i] = function(a[i], b[i]);
      } else {
        for (int i = 0; i < count; ++i) out[i] = function(a[i], b[i]);
      }
    };
    switch (operation) {
      case ADD: return each([](Floats x, Floats y) { return x + y; });
      case SUB: return each([](Floats x, Floats y) { return x - y; });
      case MUL: return each([](Floats x, Floats y) { return x * y; });
      case DIV: return each([](Floats x, Floats y) { return x / y; });
      case RELU: return each([](Floats x, Floats) { return larger(Floats{}, x); });
      case SIGMOID: return each([](Floats x, Floats) { return sigmoid(x); });
      case TANH: return each([](Floats x, Floats) { return tanh(x); });
      case GELU: return gelu(a, count, out);
      case GELU_TANH: return each([](Floats x, Floats) { return gelu_tanh(x); });
      case INPUT: return;
    }
  }

  // A few vectors at a time, since each is one long chain of operations. The last repeats to make up their number.
  static void gelu(Strip x, int count, Floats* out) {
    constexpr int TOGETHER = LANES == 16 ? 6 : 3;
    static_assert(LONGEST % TOGETHER == 0);
    for (int start = 0; start < count; start += TOGETHER) {
      Floats vectors[TOGETHER];
      UNROLL for (int i = 0; i < TOGETHER; ++i) vectors[i] = x[std::min(start + i, count - 1)];
      apply_gelu(vectors);
      UNROLL for (int i = 0; i < TOGETHER; ++i) out[start + i] = vectors[i];
    }
  }

  struct Step {
    Operation operation;
    uint32_t first, second;
  };
  std::vector<Step> steps_;
};

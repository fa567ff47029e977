// after(norm(x)), for a norm that no product takes: one whose result is read twice, one after a product, or one for
// each head. It may read only some columns of x, which spares a Split.
#pragma once

#include "formula.h"

// Scales a row to a mean square of 1, after taking its mean away if it is to be centred. `use` gets each vector.
template <class Use>
INLINE void normalize(const float* row, int64_t width, bool is_centred, float epsilon, const Use& use) {
  Floats sum = {}, squares = {};
  if (is_centred)
    for (int64_t i = 0; i < width; i += LANES) sum += load(row + i);
  const float mean = total(sum) / width;
  for (int64_t i = 0; i < width; i += LANES) squares = fma(load(row + i) - mean, load(row + i) - mean, squares);
  const float factor = 1 / std::sqrt(total(squares) / width + epsilon);
  for (int64_t i = 0; i < width; i += LANES) use(i, (load(row + i) - mean) * factor);
}

class Normalization {
 public:
  explicit Normalization(const Node& node)
      : vectors_(node.integer("vectors")), size_(node.integer("size")), start_(node.integer("start")),
        width_(node.integer("width")), is_centred_(node.integer("centred")), epsilon_(node.real("epsilon")),
        shape_(node.integers("shape")), after_(node.integers("after")) {
    require(size_ > 0 && size_ % 16 == 0 && start_ >= 0 && width_ > 0 && width_ % size_ == 0,
            "a norm has a size that no kernel takes");
  }

  void compute(const Run& run) const {
    const Tensor<float> x = run.input(0);
    const float* const scale = vector(run, 1);
    const float* const bias = vector(run, 2);
    const int64_t stride = x.width();
    require(start_ <= stride - width_, "a norm's columns are outside its input");
    const int64_t heads = width_ / size_;
    const int64_t rows = x.size / stride * heads;  // of `size_` numbers
    float* const out = output(run, x, rows * size_);
    if (!rows) return;
    Formula::Inputs inputs;
    after_.bind(run, rows, size_, inputs);

    run.pool.in_strips(rows, divide_up(STRIP, size_), [&](int64_t row) {
      float* const to = out + row * size_;
      write_row(x.data + row / heads * stride + start_ + row % heads * size_, scale, bias, to);
      if (!after_.empty()) after_.apply_to_row(inputs, row, size_, to, to);
    });
  }

 private:
  static constexpr int64_t STRIP = 8192;  // numbers in a task, made up to whole rows

  // Null if the node does not have it.
  const float* vector(const Run& run, int input) const {
    if (input > vectors_) return nullptr;
    const Tensor<float> tensor = run.input(input);
    require(tensor.size == size_, "a norm's shapes do not fit");
    return tensor.data;
  }

  // Of the shape that the node gives, in which -1 stands for what is left. If it gives none, of the input's.
  float* output(const Run& run, const Tensor<float>& x, int64_t size) const {
    if (shape_.empty()) {
      require(size == x.size, "a norm of some columns must have a shape");
      return run.output(0, x.shape, x.rank);
    }
    const int64_t fixed = -size_of(shape_.data(), shape_.size());
    require(std::count(shape_.begin(), shape_.end(), -1) == 1 && fixed > 0 && size % fixed == 0,
            "a norm's shape does not fit its input");
    Scratch<int64_t, 64> shape(shape_.size());
    std::replace_copy(shape_.begin(), shape_.end(), &shape[0], int64_t{-1}, size / fixed);
    return run.output(0, &shape[0], shape_.size());
  }

  void write_row(const float* values, const float* scale, const float* bias, float* out) const {
    if (!scale) {
      std::copy_n(values, size_, out);
      return;
    }
    normalize(values, size_, is_centred_, epsilon_, [&](int64_t i, Floats normal) {
      store(out + i, fma(normal, load(scale + i), bias ? load(bias + i) : Floats{}));
    });
  }

  const int64_t vectors_;  // 1 for a scale, and 2 for a bias too. With none it only copies.
  const int64_t size_;
  const int64_t start_, width_;  // the columns that it reads
  const bool is_centred_;
  const float epsilon_;
  const std::vector<int64_t> shape_;
  const Formula after_;
};

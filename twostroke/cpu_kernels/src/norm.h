// A layer norm or an RMS norm that no product can take in, as when a residual reads it too.
#pragma once

#include "ort.h"
#include "simd.h"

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
      : is_centred_(node.integer("centred")), epsilon_(node.real("epsilon")), threads_(node.threads()) {}

  void compute(const Run& run) const {
    const Tensor<float> x = run.input(0), scale = run.input(1);
    const Tensor<float> bias = run.input_count() > 2 ? run.input(2) : Tensor<float>{};
    const int64_t width = x.width();
    require(width && width % 16 == 0 && scale.size == width && (!bias.data || bias.size == width),
            "a norm's shapes do not fit");
    float* const out = run.output(0, x.shape, x.rank);
    const int64_t strip = divide_up(STRIP, width) * width;
    run.parallel(threads_, divide_up(x.size, strip), [&](int64_t task) {
      for (int64_t row = task * strip; row < std::min((task + 1) * strip, x.size); row += width)
        normalize(x.data + row, width, is_centred_, epsilon_, [&](int64_t i, Floats normal) {
          store(out + row + i, fma(normal, load(scale.data + i), bias.data ? load(bias.data + i) : Floats{}));
        });
    });
  }

 private:
  static constexpr int64_t STRIP = 8192;  // numbers in a task, made up to whole rows

  const bool is_centred_;
  const float epsilon_;
  const int threads_;
};

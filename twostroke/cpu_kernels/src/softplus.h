// log(1 + e^x), which sets a recurrent layer's decay. The last bit of onnxruntime's depends on where x lies in its
// tensor, and so on the chunk and the batch.
#pragma once

#include "functions.h"
#include "node.h"

class Softplus {
 public:
  explicit Softplus(const Node&) {}

  void compute(const Run& run) const {
    const Tensor<float> x = run.input(0);
    float* const out = run.output(0, x.shape, x.rank);
    run.pool.in_strips(divide_up(x.size, LANES), STRIP, [&](int64_t vector) {
      const int64_t i = vector * LANES;
      store_some(out + i, softplus(load_some(x.data + i, x.size - i)), x.size - i);
    });
  }

 private:
  static constexpr int64_t STRIP = 4096 / LANES;  // vectors in a task

  // max(x, 0) + log(1 + t), where t = e^-|x|. That logarithm is 2 atanh(t / (2 + t)), whose series converges quickly.
  static INLINE Floats softplus(Floats x) {
    const Floats t = exp(-magnitude(x));
    const Floats ratio = t / (2.0f + t);
    Floats series = {};
    for (float odd : {15, 13, 11, 9, 7, 5, 3, 1}) series = fma(series, ratio * ratio, splat(2 / odd));
    return fma(series, ratio, larger(Floats{}, x));
  }
};

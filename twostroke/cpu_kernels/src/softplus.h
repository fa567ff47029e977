// log(1 + e^x), which sets a recurrent layer's decay. The last bit of onnxruntime's depends on where x lies in its
// tensor, and so on the chunk and the batch.
#pragma once

#include "ort.h"
#include "simd.h"

class Softplus {
 public:
  explicit Softplus(const Node& node) : threads_(node.threads()) {}

  void compute(const Run& run) const {
    const Tensor<float> x = run.input(0);
    float* const out = run.output(0, x.shape, x.rank);
    run.parallel(threads_, divide_up(x.size, STRIP), [&](int64_t strip) {
      const int64_t end = std::min(x.size, (strip + 1) * STRIP);
      for (int64_t i = strip * STRIP; i < end; i += LANES)
        store_some(out + i, softplus(load_some(x.data + i, end - i)), end - i);
    });
  }

 private:
  static constexpr int64_t STRIP = 4096;  // numbers in a task

  // max(x, 0) + log(1 + t), where t = e^-|x|. That logarithm is 2 atanh(t / (2 + t)), whose series converges quickly.
  static INLINE Floats softplus(Floats x) {
    const Floats t = exp(-magnitude(x));
    const Floats ratio = t / (2.0f + t);
    Floats series = {};
    for (float odd : {15, 13, 11, 9, 7, 5, 3, 1}) series = fma(series, ratio * ratio, splat(2 / odd));
    return fma(series, ratio, larger(Floats{}, x));
  }

  const int threads_;
};

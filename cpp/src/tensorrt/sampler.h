// Chooses tokens on the GPU, where the logits are.
#pragma once

#include <span>

#include "sampling.h"
#include "tensorrt/device.h"
#include "tensorrt/kernels.h"

namespace twostroke::tensorrt {

class Sampler {
 public:
  Sampler(const Device& device, const Kernels& kernels, int max_batch, int vocab_size);

  static bool takes(const Choice& choice);

  // Uploads the choices for the first rows. Any other row, or one whose choice it does not take, is left to greed.
  void upload(std::span<const Choice* const> choices);

  // A CUDA graph can capture this. It adds the biases to the logits, in place.
  void enqueue(float* logits, int rows);

  // They are there once the stream has been waited for.
  std::span<const Token> download(int rows);

 private:
  TwostrokeChoice upload_row(int row, const Choice& choice);
  void require(int code) const;

  const Device& device_;
  const Kernels& kernels_;
  const int max_batch_;
  const int vocab_size_;
  const size_t seen_words_;  // in a row
  Mirror<TwostrokeChoice> choices_;
  Mirror<uint32_t> seen_;  // [max_batch, seen_words] a bit for each token of the history
  Mirror<int32_t> bias_counts_;
  Mirror<TwostrokeAddend> addends_;  // [max_batch, MAX_BIASED]
  Mirror<Token> tokens_;
  const Memory workspace_;
};

}  // namespace twostroke::tensorrt

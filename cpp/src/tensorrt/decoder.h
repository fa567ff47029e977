// Runs a group's steps on the engines. A decode step is an upload, one CUDA graph and a download.
#pragma once

#include <functional>
#include <map>
#include <span>

#include "tensorrt/engines.h"
#include "tensorrt/inputs.h"
#include "tensorrt/kernels.h"
#include "tensorrt/sampler.h"
#include "tensorrt/state.h"

namespace twostroke::tensorrt {

// What a model has loaded, for as long as it is open.
struct Loaded {
  const Device& device;
  const Manifest manifest;
  const Profiles profiles;
  const Kernels kernels;
  const std::function<void(const std::string&)> warn;
  Engines engines;
};

// Once a call has raised, nothing is known about what is on the GPU, so it can only be destroyed.
class Decoder {
 public:
  // `max_rows` is the most rows of logits in a step, and at least `max_batch`.
  Decoder(Loaded& loaded, int max_batch, int max_rows);
  ~Decoder();

  // As a Backend's.
  int start(std::span<const int> lengths);
  Tokens run(std::span<const Chunk> chunks);

  // For the check: a step with these positions, which chooses nothing, and gives logits for these of its tokens.
  void run_forced(std::span<const Chunk> chunks, std::span<const int32_t> position_ids,
                  std::span<const int32_t> logit_indices);

  // A row of the last step's, with any biases that the GPU added.
  std::span<float> download_logits(int row);

 private:
  struct DecodeGraph {
    Context context;
    std::function<void()> replay;
  };

  void launch(PlacedBatch batch, std::span<const Choice* const> choices);
  void launch_decode(const PlacedBatch& batch);
  void enqueue(Context& context, int sampled_rows);
  Bindings bindings(const PlacedBatch& batch) const;

  Loaded& loaded_;
  const int max_batch_;
  const size_t vocab_size_;
  State state_;
  Inputs inputs_;
  Sampler sampler_;
  Mirror<float> logits_;  // [max_rows, vocab]
  Context prefill_;
  std::map<int, DecodeGraph> graphs_;  // by batch size
};

}  // namespace twostroke::tensorrt

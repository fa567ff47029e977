// What the loop asks of onnxruntime or TensorRT. There is no scheduler: sequences start together, in a group that fits.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "bundle.h"
#include "sampling.h"
#include "twostroke/twostroke.h"

namespace twostroke {

// One sequence's share of a forward pass.
struct Chunk {
  int sequence;                   // its place in the group
  int cached;                     // tokens already in the cache
  std::span<const Token> tokens;  // at least one
  const Choice* choice;           // for the token after these. Null if more of the prompt follows.
};

struct Limits {
  int max_batch = 8;      // sequences in a group
  int max_length = 0;     // tokens in a sequence
  int step_tokens = 512;  // in one forward pass, unless it has one for each sequence
};

// It owns the state's memory. It needs neither the bundle nor its files once it is open.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Limits limits() const = 0;

  // Forgets the last group, even one that failed half way. Takes as many of these sequences as there is room for,
  // from the first, and returns how many: at least one. Each will put at most that many tokens into the cache.
  virtual int start(std::span<const int> lengths) = 0;

  // Adds the chunks' tokens to the cache, and gives what `choose` would for each chunk that has a choice, in order.
  // The chunks are in the order of their sequences. A pass holds either prompts' chunks or decoding sequences'. Once
  // decoding has begun, every sequence is in every pass until it ends.
  virtual Tokens run(std::span<const Chunk> chunks) = 0;
};

// The options have been checked against the manifest, and `threads` is set. `before_fork` waits for the load's other
// thread, whose locks a child could never take.
std::unique_ptr<Backend> open_onnxruntime(const Bundle& bundle, const LoadOptions& options,
                                          const std::function<void()>& before_fork);
std::unique_ptr<Backend> open_tensorrt(const Bundle& bundle, const LoadOptions& options, int gpu);

}  // namespace twostroke

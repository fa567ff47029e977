// Token choice on the host: the twin of twostroke/runtime/sampling.py, token for token.
#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "twostroke/twostroke.h"

namespace twostroke {

// In place of a token.
constexpr Token NOT_FINITE = -1;
constexpr Token NO_TOKEN_LEFT = -2;

// How to choose one token. It holds no state, so a token does not depend on its neighbours in a batch.
struct Choice {
  std::span<const Token> history;
  uint64_t seed = 0;
  int64_t counter = 0;
  double temperature = 0;  // 0 for greedy
  int top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
  Tokens banned;
  Tokens forced;
  std::map<Token, float> biases;  // added to the logits before anything else
};

// A token or one of the codes above, from [vocab] logits, which are overwritten.
Token choose(std::span<float> logits, const Choice& choice);

// Output number `counter` of SplitMix64, in [0, 1).
double uniform(uint64_t seed, int64_t counter);

}  // namespace twostroke

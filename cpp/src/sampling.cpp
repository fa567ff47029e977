#include "sampling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#ifdef __x86_64__
#define WITH_FMA_IF_THERE_IS_ONE __attribute__((target_clones("fma", "default")))
#else
#define WITH_FMA_IF_THERE_IS_ONE
#endif

namespace twostroke {
namespace {

constexpr float INFINITE = std::numeric_limits<float>::infinity();

void constrain(std::span<float> logits, const Choice& choice) {
  for (const auto& [token, bias] : choice.biases) logits[token] += bias;
  if (choice.repetition_penalty != 1) {
    const float penalty = choice.repetition_penalty;
    std::vector<bool> is_penalised(logits.size());
    for (const Token token : choice.history) {
      if (is_penalised[token]) continue;
      is_penalised[token] = true;
      logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
    }
  }
  if (!choice.forced.empty()) std::ranges::fill(logits, -INFINITE);
  for (const Token token : choice.forced) logits[token] = 0;
  for (const Token token : choice.banned) logits[token] = -INFINITE;
}

Token best_token(std::span<const float> scores) {
  Token best = NO_TOKEN_LEFT;
  float best_score = -INFINITE;
  for (Token token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] <= best_score) [[likely]] continue;
    if (!std::isfinite(scores[token])) return NOT_FINITE;
    best = token;
    best_score = scores[token];
  }
  return best;
}

// The k best, and any that tie with the last of them, ascending.
Tokens best_tokens(std::span<const float> scores, int k) {
  std::vector<float> best(k);
  std::ranges::partial_sort_copy(scores, best, std::greater());
  const float least = best.back();
  Tokens tokens;
  for (Token token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] >= least) tokens.push_back(token);
  }
  return tokens;
}

// e^x for x <= 0, rounded as numpy's float32 exp rounds it on x86-64, whose coefficients these are. Among a whole
// vocabulary, other last bits would change about one seeded token in a thousand.
[[gnu::always_inline]] inline float exponential(float x) {
  constexpr float LEAST = -87;              // below it, e^x is subnormal, and too small to be drawn
  constexpr float ROUNDER = 0x1.8p23f;      // a sum with it has no fraction
  constexpr float LOG2_E = 1.44269504089f;
  const float clamped = std::max(x, LEAST);
  const float doublings = std::fma(clamped, LOG2_E, ROUNDER) - ROUNDER;
  float rest = std::fma(doublings, -6.93145752e-1f, clamped);  // ln 2, in two parts
  rest = std::fma(doublings, -1.42860677e-6f, rest);

  float numerator = 5.082762527590693718e-4f;
  for (const float next : {6.757896990527504603e-3f, 5.114512081637298353e-2f, 2.473615434895520811e-1f,
                           7.257664613233124478e-1f, 1.0f}) {
    numerator = std::fma(numerator, rest, next);
  }
  float denominator = 2.159509375685829852e-2f;
  for (const float next : {-2.742335390411667453e-1f, 1.0f}) denominator = std::fma(denominator, rest, next);

  const float power_of_two = std::bit_cast<float>((static_cast<int32_t>(doublings) + 127) << 23);
  const float power = numerator / denominator * power_of_two;
  return x < LEAST ? 0 : power;
}

// Unnormalised probabilities, of which the largest is 1.
WITH_FMA_IF_THERE_IS_ONE void to_weights(std::span<float> scores, float best_score, float temperature) {
  for (float& score : scores) score = exponential((score - best_score) / temperature);
}

// Zeroes the lightest weights, up to a share of 1 - p, and never the last. Of equal ones, the first goes first.
void keep_top_p(std::span<float> weights, double p) {
  // A weight's leading bits order it roughly, so only the bin in which the share runs out has to be sorted.
  constexpr auto bin_of = [](float weight) { return std::bit_cast<uint32_t>(weight) >> 20; };
  constexpr uint32_t LAST_BIN = bin_of(1);
  std::array<double, LAST_BIN + 1> sums{};
  for (const float weight : weights) sums[bin_of(weight)] += weight;

  double droppable = (1 - p) * std::accumulate(sums.begin(), sums.end(), 0.0);
  uint32_t edge = 0;
  while (edge < LAST_BIN && sums[edge] <= droppable) droppable -= sums[edge++];

  std::vector<float*> undecided;
  for (float& weight : weights) {
    if (bin_of(weight) == edge) undecided.push_back(&weight);
    weight = bin_of(weight) < edge ? 0 : weight;
  }
  std::ranges::stable_sort(undecided, std::less(), [](const float* weight) { return *weight; });
  undecided.pop_back();
  for (float* weight : undecided) {
    if (*weight > droppable) break;
    droppable -= *weight;
    *weight = 0;
  }
}

void keep_at_least(std::span<float> weights, float least) {
  for (float& weight : weights) weight = weight < least ? 0 : weight;
}

// Inverts the distribution function.
int draw(std::span<const float> weights, double share) {
  constexpr double BELOW_ONE = 1 - 0x1p-50;
  const double point = std::min(share, BELOW_ONE) * std::accumulate(weights.begin(), weights.end(), 0.0);
  int index = 0;
  for (double running = weights[0]; running <= point; running += weights[index]) ++index;
  return index;
}

int sample(std::span<float> scores, float best_score, const Choice& choice) {
  to_weights(scores, best_score, choice.temperature);
  if (choice.top_p < 1) keep_top_p(scores, choice.top_p);
  if (choice.min_p > 0) keep_at_least(scores, choice.min_p);
  return draw(scores, uniform(choice.seed, choice.counter));
}

}  // namespace

Token choose(std::span<float> logits, const Choice& choice) {
  constrain(logits, choice);
  const Token best = best_token(logits);
  if (best < 0 || choice.temperature == 0) return best;
  if (choice.top_k == 0 || choice.top_k >= std::ssize(logits)) return sample(logits, logits[best], choice);

  const Tokens tokens = best_tokens(logits, choice.top_k);
  std::vector<float> scores;
  for (const Token token : tokens) scores.push_back(logits[token]);
  return tokens[sample(scores, logits[best], choice)];
}

double uniform(uint64_t seed, int64_t counter) {
  uint64_t state = seed + static_cast<uint64_t>(counter + 1) * 0x9E3779B97F4A7C15;
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  state = (state ^ state >> 27) * 0x94D049BB133111EB;
  return ((state ^ state >> 31) >> 11) * 0x1p-53;
}

}  // namespace twostroke

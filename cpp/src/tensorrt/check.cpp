#include "tensorrt/check.h"

#include <algorithm>
#include <cmath>

#include "errors.h"

namespace twostroke::tensorrt {
namespace {

constexpr double MASKED = -65504;  // a logit this low stands for "never", and says nothing about a row's scale
constexpr int DRAWS = 8;

[[noreturn]] void refuse(const Loaded& loaded, const std::string& fault) {
  fail("tensorrt on ", loaded.device.name(), " ", fault,
       ", so it is not used. Build the engines again, or see what `twostroke parity --engines` finds.");
}

[[noreturn]] void refuse_plan() { fail("the check in engines.json does not fit the bundle. Build the engines again."); }

// A row of logits that a step gives.
struct Row {
  int sequence;
  int token;
  std::span<const float> expected;
  double tolerance;
};

struct ForcedStep {
  std::vector<Chunk> chunks;
  std::vector<int32_t> position_ids;
  std::vector<int32_t> logit_indices;
  std::vector<Row> rows;
};

ForcedStep prepare(const std::vector<Span>& spans, const std::vector<Case>& cases, const CheckPlan& plan,
                   size_t vocab_size) {
  if (spans.empty()) refuse_plan();
  ForcedStep step;
  for (const auto [sequence, start, stop] : spans) {
    if (sequence < 0 || sequence >= std::ssize(cases)) refuse_plan();
    const Case& own = cases[sequence];
    if (start < 0 || start >= stop || stop > std::ssize(own.token_ids)) refuse_plan();
    const std::vector<double>& tolerances = plan.tolerances[sequence];
    if (tolerances.size() != own.logit_indices.size()) refuse_plan();

    for (size_t row = 0; row < own.logit_indices.size(); ++row) {
      const int token = own.logit_indices[row];
      if (token < start || token >= stop) continue;
      step.logit_indices.push_back(step.position_ids.size() + token - start);
      const auto expected = std::span(own.logits).subspan(row * vocab_size, vocab_size);
      step.rows.push_back({sequence, token, expected, tolerances[row]});
    }
    for (int token = start; token < stop; ++token) step.position_ids.push_back(own.position_ids[token]);
    const auto tokens = std::span(own.token_ids).subspan(start, stop - start);
    step.chunks.push_back({sequence % plan.max_batch, start, tokens, nullptr});
  }
  return step;
}

// Its largest magnitude, leaving out values that only mask.
double scale_of(std::span<const float> logits) {
  double scale = 0;
  for (const double logit : logits) {
    if (logit > MASKED && std::isfinite(logit)) scale = std::max(scale, std::abs(logit));
  }
  return scale;
}

// The row's mean error, as a share of its scale.
double compare(const Loaded& loaded, const CheckPlan& plan, const Row& row, std::span<const float> found) {
  const double scale = scale_of(row.expected);
  double sum = 0;
  for (size_t index = 0; index < found.size(); ++index) {
    const double expected = row.expected[index];
    if (found[index] == expected) continue;
    const double error = std::abs(found[index] - expected);
    const double allowed = row.tolerance * scale + plan.mask_tolerance * std::abs(expected);
    if (!std::isfinite(error) || error > allowed) {
      refuse(loaded, join("does not give torch's answers (at token ", row.token, " of the reference's sequence ",
                          row.sequence, ", logit ", index, " is ", found[index], ", and torch's is ", expected, ")"));
    }
    sum += error;
  }
  return sum / found.size() / (scale ? scale : 1);
}

}  // namespace

void check_logits(Loaded& loaded, const CheckPlan& plan, const std::vector<Case>& cases) {
  if (plan.max_batch > loaded.profiles.max_batch || plan.tolerances.size() != cases.size()) refuse_plan();
  std::vector<ForcedStep> steps;
  std::vector<int> lengths(plan.max_batch, 1);
  int max_rows = plan.max_batch;
  size_t rows = 0;
  for (const std::vector<Span>& spans : plan.steps) {
    const ForcedStep& step = steps.emplace_back(prepare(spans, cases, plan, loaded.manifest.vocab_size));
    for (const Chunk& chunk : step.chunks) {
      lengths[chunk.sequence] = std::max<int>(lengths[chunk.sequence], chunk.cached + chunk.tokens.size());
    }
    max_rows = std::max<int>(max_rows, step.rows.size());
    rows += step.rows.size();
  }
  if (!rows) refuse_plan();

  Decoder decoder(loaded, plan.max_batch, max_rows);
  if (decoder.start(lengths) < plan.max_batch) {
    fail("the check needs memory for ", plan.max_batch, " sequences' states. Free some of the GPU's.");
  }
  double mean_error = 0;
  for (const ForcedStep& step : steps) {
    decoder.run_forced(step.chunks, step.position_ids, step.logit_indices);
    for (size_t row = 0; row < step.rows.size(); ++row) {
      mean_error += compare(loaded, plan, step.rows[row], decoder.download_logits(row)) / rows;
    }
  }
  if (plan.mean_tolerance && mean_error > *plan.mean_tolerance) {
    refuse(loaded, join("does not give torch's answers (its mean error is ", mean_error, " of the logits' scale, and ",
                        *plan.mean_tolerance, " is allowed)"));
  }
}

void check_token_choice(Loaded& loaded) {
  Decoder decoder(loaded, 1, 1);
  const Tokens prompt = {0};
  const auto agrees = [&](const Choice& choice) {
    decoder.start(std::vector{1});
    const Chunk chunk{0, 0, prompt, &choice};
    const Token token = decoder.run({&chunk, 1}).front();
    return token == choose(decoder.download_logits(0), choice);
  };

  bool is_right = agrees(Choice());
  const std::span<const float> logits = decoder.download_logits(0);
  const Tokens best = {Token(std::ranges::max_element(logits) - logits.begin())};
  Choice penalised;
  penalised.history = best;
  penalised.repetition_penalty = 9;
  Choice banning;
  banning.banned = best;
  Choice biased;
  biased.biases = {{best.front() ? 0 : 1, 1e4f}};
  for (const Choice& choice : {penalised, banning, biased}) is_right &= agrees(choice);

  // The two round differently, so a draw at the very edge of a token's share may differ, but hardly two.
  Choice sampled;
  sampled.temperature = 2;
  sampled.top_k = 40;
  sampled.top_p = 0.6;
  int differing = 0;
  for (sampled.seed = 0; sampled.seed < DRAWS; ++sampled.seed) differing += !agrees(sampled);
  if (!is_right || differing > 1) refuse(loaded, "chooses other tokens than the host does");
}

}  // namespace twostroke::tensorrt

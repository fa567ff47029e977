#include "tensorrt/sampler.h"

#include <algorithm>
#include <vector>

#include "errors.h"

namespace twostroke::tensorrt {
namespace {

constexpr size_t MAX_BIASED = 4096;  // tokens of one row
constexpr int32_t UNUSED = -1;

static_assert(TWOSTROKE_NOT_FINITE == NOT_FINITE && TWOSTROKE_NO_TOKEN_LEFT == NO_TOKEN_LEFT);

}  // namespace

Sampler::Sampler(const Device& device, const Kernels& kernels, int max_batch, int vocab_size)
    : device_(device), kernels_(kernels), max_batch_(max_batch), vocab_size_(vocab_size),
      seen_words_((vocab_size + 31) / 32), choices_(device, max_batch), seen_(device, max_batch * seen_words_),
      bias_counts_(device, max_batch), addends_(device, max_batch * MAX_BIASED), tokens_(device, max_batch),
      workspace_(device.allocate(kernels.sample_workspace(max_batch, vocab_size))) {}

bool Sampler::takes(const Choice& choice) {
  return choice.banned.size() <= TWOSTROKE_MAX_BANNED && choice.biases.size() <= MAX_BIASED && choice.forced.empty();
}

void Sampler::upload(std::span<const Choice* const> choices) {
  const Choice greedy;
  std::vector<TwostrokeChoice> settings;
  std::vector<int32_t> bias_counts;
  for (int row = 0; row < max_batch_; ++row) {
    const bool is_taken = row < std::ssize(choices) && takes(*choices[row]);
    const Choice& choice = is_taken ? *choices[row] : greedy;
    settings.push_back(upload_row(row, choice));
    bias_counts.push_back(choice.biases.size());
  }
  choices_.update(0, settings);
  bias_counts_.update(0, bias_counts);
}

// Uploads the row's tables, and gives its settings.
TwostrokeChoice Sampler::upload_row(int row, const Choice& choice) {
  std::vector<TwostrokeAddend> addends;
  for (const auto& [token, bias] : choice.biases) addends.push_back({token, bias});
  addends_.update(row * MAX_BIASED, addends);

  const bool has_penalty = choice.repetition_penalty != 1;
  if (has_penalty) {
    const std::span<uint32_t> bits = seen_.host().subspan(row * seen_words_, seen_words_);
    std::ranges::fill(bits, 0);
    for (const Token token : choice.history) bits[token / 32] |= 1u << token % 32;
    seen_.upload(row * seen_words_, seen_words_);
  }

  TwostrokeChoice settings{};
  if (choice.temperature > 0) {  // so that a greedy row stays as it is, and is not uploaded again
    settings.seed = choice.seed;
    settings.counter = choice.counter;
  }
  settings.top_k = std::min(choice.top_k, vocab_size_);
  settings.temperature = choice.temperature;
  settings.top_p = choice.top_p;
  settings.min_p = choice.min_p;
  settings.repetition_penalty = choice.repetition_penalty;
  settings.seen_row = has_penalty ? row : UNUSED;
  std::ranges::fill(settings.banned, UNUSED);
  std::ranges::copy(choice.banned, settings.banned);
  return settings;
}

void Sampler::enqueue(float* logits, int rows) {
  const TwostrokeBias bias{.logits = logits,
                           .counts = bias_counts_.address(),
                           .addends = addends_.address(),
                           .rows = rows,
                           .vocab = vocab_size_,
                           .capacity = MAX_BIASED};
  require(kernels_.bias(&bias, device_.stream()));
  const TwostrokeSample sample{.logits = logits,
                               .choices = choices_.address(),
                               .seen = seen_.address(),
                               .tokens = tokens_.address(),
                               .workspace = workspace_.get(),
                               .rows = rows,
                               .vocab = vocab_size_};
  require(kernels_.sample(&sample, device_.stream()));
}

std::span<const Token> Sampler::download(int rows) {
  if (rows) tokens_.download(0, rows);
  return tokens_.host().first(rows);
}

void Sampler::require(int code) const {
  if (code) fail("the GPU could not choose a token: ", kernels_.error(code), ".");
}

}  // namespace twostroke::tensorrt

#include "generation.h"

#include <algorithm>

#include "errors.h"

namespace twostroke {
namespace {

void append(Tokens& tokens, const Tokens& more) { tokens.insert(tokens.end(), more.begin(), more.end()); }

// The tokens that would repeat a run of `size` tokens.
Tokens completing_ngrams(std::span<const Token> history, size_t size) {
  Tokens tokens;
  for (size_t start = 0; start + size <= history.size(); ++start) {
    const auto run = history.subspan(start, size);
    if (std::ranges::equal(run.first(size - 1), history.last(size - 1))) tokens.push_back(run.back());
  }
  return tokens;
}

void check_is_token(Token token) {
  if (token == NO_TOKEN_LEFT) {
    fail("the options leave no token to choose. Suppress fewer, or lower repetition_penalty.");
  }
  if (token < 0) {
    fail("the model gave NaN or infinite logits. Run `twostroke parity` to see whether the bundle is damaged; ",
         "if it is fp16, export it as bf16 or fp32.");
  }
}

std::vector<Chunk> prompt_chunks(std::span<Generation> group, int budget) {
  std::vector<Chunk> chunks;
  for (int sequence = 0; sequence < std::ssize(group) && budget > 0; ++sequence) {
    if (!group[sequence].is_in_prompt()) continue;
    chunks.push_back(group[sequence].next_chunk(sequence, budget));
    budget -= chunks.back().tokens.size();
  }
  return chunks;
}

std::vector<Chunk> decode_chunks(std::span<Generation> group) {
  std::vector<Chunk> chunks;
  for (int sequence = 0; sequence < std::ssize(group); ++sequence) {
    if (!group[sequence].is_finished()) chunks.push_back(group[sequence].next_chunk(sequence, 1));
  }
  return chunks;
}

void run_group(std::span<Generation> group, Backend& backend, const OnEvent& on_event) {
  while (true) {
    std::vector<Chunk> chunks = prompt_chunks(group, backend.limits().step_tokens);
    if (chunks.empty()) chunks = decode_chunks(group);
    if (chunks.empty()) return;

    const Tokens tokens = backend.run(chunks);
    size_t row = 0;
    for (const Chunk& chunk : chunks) {
      if (!chunk.choice) continue;
      const Event event = group[chunk.sequence].accept(tokens.at(row++));
      if (on_event) on_event(event);
    }
  }
}

}  // namespace

Generation::Generation(std::size_t index, Tokens prompt, int new_tokens, const Settings& settings, uint64_t seed,
                       std::unique_ptr<TextStream> text)
    : index_(index),
      settings_(settings),
      seed_(seed),
      prompt_length_(prompt.size()),
      final_length_(prompt_length_ + new_tokens),
      tokens_(std::move(prompt)),
      stream_(std::move(text)) {}

Chunk Generation::next_chunk(int sequence, int most_tokens) {
  const int count = std::min<int>(most_tokens, tokens_.size() - cached_);
  Chunk chunk{sequence, cached_, std::span(tokens_).subspan(cached_, count), nullptr};
  cached_ += count;
  if (!is_in_prompt()) {
    choice_ = next_choice();
    chunk.choice = &choice_;
  }
  return chunk;
}

Event Generation::accept(Token token) {
  check_is_token(token);
  tokens_.push_back(token);
  const bool is_end_token = std::ranges::count(settings_.eos_token_id, token) > 0;
  const bool is_at_limit = std::ssize(tokens_) == final_length_;
  const std::string piece = stream_ ? stream_->push(token, is_end_token || is_at_limit) : "";
  text_ += piece;
  if (is_end_token || (stream_ && stream_->stopped())) {
    finish_reason_ = FinishReason::stop;
  } else if (is_at_limit) {
    finish_reason_ = FinishReason::length;
  }
  return {index_, index_ / settings_.num_return_sequences, token, piece, finish_reason_};
}

Result Generation::result() const {
  return {.text = stream_ ? std::optional(text_) : std::nullopt,
          .token_ids = Tokens(tokens_.begin() + prompt_length_, tokens_.end()),
          .finish_reason = finish_reason_.value(),
          .prompt_tokens = prompt_length_};
}

Choice Generation::next_choice() const {
  const Tokens forced = forced_tokens();
  return {.history = tokens_,
          .seed = seed_,
          .counter = std::ssize(tokens_) - prompt_length_,
          .temperature = settings_.do_sample ? std::max(settings_.temperature, 1e-30) : 0,
          .top_k = settings_.top_k,
          .top_p = settings_.top_p,
          .min_p = settings_.min_p,
          .repetition_penalty = settings_.repetition_penalty,
          .banned = banned_tokens(!forced.empty()),
          .forced = forced,
          .biases = biases()};
}

Tokens Generation::forced_tokens() const {
  const int length = tokens_.size();
  if (!settings_.forced_eos_token_id.empty() && length == final_length_ - 1) return settings_.forced_eos_token_id;
  if (settings_.forced_bos_token_id && length == 1) return {*settings_.forced_bos_token_id};
  return {};
}

Tokens Generation::banned_tokens(bool is_forced) const {
  const int length = tokens_.size();
  const bool is_too_short =
      settings_.min_new_tokens ? length - prompt_length_ < *settings_.min_new_tokens : length < settings_.min_length;
  const int first_free_length = std::max(prompt_length_, settings_.forced_bos_token_id ? 2 : 1);

  Tokens banned = settings_.suppress_tokens;
  if (is_too_short && !is_forced) append(banned, settings_.eos_token_id);
  if (settings_.no_repeat_ngram_size && !is_forced) {
    append(banned, completing_ngrams(tokens_, settings_.no_repeat_ngram_size));
  }
  if (length == first_free_length) append(banned, settings_.begin_suppress_tokens);
  return banned;
}

// As in OpenAI's API, the penalties count the generated tokens and not the prompt's.
std::map<Token, float> Generation::biases() const {
  std::map<Token, double> biases = settings_.logit_bias;
  if (settings_.presence_penalty != 0 || settings_.frequency_penalty != 0) {
    std::map<Token, int> counts;
    for (const Token token : std::span(tokens_).subspan(prompt_length_)) ++counts[token];
    for (const auto& [token, count] : counts) {
      biases[token] -= settings_.presence_penalty + count * settings_.frequency_penalty;
    }
  }
  return {biases.begin(), biases.end()};
}

void run_all(std::span<Generation> generations, Backend& backend, const OnEvent& on_event) {
  while (!generations.empty()) {
    const size_t seats = std::min<size_t>(generations.size(), backend.limits().max_batch);
    std::vector<int> lengths;
    for (const Generation& generation : generations.first(seats)) lengths.push_back(generation.most_cached());
    const int started = backend.start(lengths);
    run_group(generations.first(started), backend, on_event);
    generations = generations.subspan(started);
  }
}

}  // namespace twostroke

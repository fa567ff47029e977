// New tokens after one prompt, until an end token, a stop string or the length limit.
#pragma once

#include <memory>
#include <span>

#include "backend.h"
#include "settings.h"
#include "text/codec.h"

namespace twostroke {

class Generation {
 public:
  // `text` is null if there is no tokenizer. The settings must outlive it.
  Generation(std::size_t index, Tokens prompt, int new_tokens, const Settings& settings, uint64_t seed,
             std::unique_ptr<TextStream> text);

  int most_cached() const { return final_length_ - 1; }  // the last new token is never fed back
  bool is_in_prompt() const { return cached_ < prompt_length_; }
  bool is_finished() const { return finish_reason_.has_value(); }

  // Its next tokens that the cache lacks, which now count as cached. The chunk is valid until `accept`.
  Chunk next_chunk(int sequence, int most_tokens);
  Event accept(Token token);
  Result result() const;

 private:
  Choice next_choice() const;
  Tokens forced_tokens() const;
  Tokens banned_tokens(bool is_forced) const;
  std::map<Token, float> biases() const;

  const std::size_t index_;
  const Settings& settings_;
  const uint64_t seed_;
  const int prompt_length_;
  const int final_length_;
  Tokens tokens_;  // the prompt's, and then the new ones
  int cached_ = 0;
  Choice choice_;
  std::unique_ptr<TextStream> stream_;
  std::string text_;
  std::optional<FinishReason> finish_reason_;
};

// Runs them all to their ends, a group at a time.
void run_all(std::span<Generation> generations, Backend& backend, const OnEvent& on_event);

}  // namespace twostroke

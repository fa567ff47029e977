// Generation options: the caller's, over the bundle's generation_config.json, over transformers' defaults.
// The twin of twostroke/runtime/options.py.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "bundle.h"
#include "twostroke/twostroke.h"

namespace twostroke {

// One call's options, merged and checked.
struct Settings {
  std::optional<int> max_new_tokens;
  std::optional<int> min_new_tokens;
  std::optional<int> max_length;
  int min_length;
  bool fill_context;

  bool do_sample;
  std::optional<uint64_t> seed;
  double temperature;
  int top_k;
  double top_p;
  double min_p;
  int num_return_sequences;

  double repetition_penalty;
  double presence_penalty;
  double frequency_penalty;
  int no_repeat_ngram_size;
  std::map<Token, double> logit_bias;
  Tokens suppress_tokens;
  Tokens begin_suppress_tokens;

  std::optional<Token> bos_token_id;
  Tokens eos_token_id;
  std::optional<Token> forced_bos_token_id;
  Tokens forced_eos_token_id;
  std::vector<std::string> stop;
  bool skip_special_tokens;
};

class Defaults {
 public:
  explicit Defaults(const Bundle& bundle);
  ~Defaults();

  Settings resolve(const Options& given) const;

 private:
  const std::unique_ptr<const nlohmann::json> fields_;
  const int vocab_size_;
};

// How many tokens to generate at most. A default shrinks to the room left; the caller's own figure does not.
int count_new_tokens(const Settings& settings, const Options& given, int prompt_length, int room);

}  // namespace twostroke

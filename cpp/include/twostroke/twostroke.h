// Generates from a bundle that `twostroke export` wrote, with no Python. docs/cpp.md is the manual.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#define TWOSTROKE_API __attribute__((visibility("default")))

namespace twostroke {

using Token = int32_t;
using Tokens = std::vector<Token>;
using Prompt = std::variant<std::string, Tokens>;  // text is UTF-8

// Its message names the cause and the way out.
class TWOSTROKE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

TWOSTROKE_API void print_warning(const std::string& message);  // to standard error

struct LoadOptions {
  // A folder from `twostroke build -o`. It holds native code: name only a folder that you trust.
  std::optional<std::filesystem::path> engines;
  std::optional<std::string> device;  // "cuda:N" or "cpu". The default follows the bundle's target.
  std::optional<int> max_batch;       // sequences that run at one time. The default is 8, or that of a GPU's engines.
  std::optional<int> max_length;      // tokens in a sequence, prompt included. The default is the model's own limit.
  std::optional<int> threads;         // the default is the number of cores that this process may use
  std::function<void(const std::string&)> warn = print_warning;
};

// The names and meanings are those of the Python API. One that is not set follows the bundle's
// generation_config.json, and then transformers' default.
struct Options {
  std::optional<int> max_new_tokens;
  std::optional<int> min_new_tokens;
  std::optional<int> max_length;
  std::optional<int> min_length;
  std::optional<bool> fill_context;

  std::optional<bool> do_sample;
  std::optional<uint64_t> seed;
  std::optional<double> temperature;
  std::optional<int> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<int> num_return_sequences;
  std::optional<int> num_beams;  // only 1, to turn a bundle's default off

  std::optional<double> repetition_penalty;
  std::optional<double> presence_penalty;
  std::optional<double> frequency_penalty;
  std::optional<int> no_repeat_ngram_size;
  std::optional<std::map<Token, double>> logit_bias;
  std::optional<Tokens> suppress_tokens;
  std::optional<Tokens> begin_suppress_tokens;

  std::optional<Token> bos_token_id;  // what an empty prompt starts from
  std::optional<Tokens> eos_token_id;
  std::optional<Token> forced_bos_token_id;
  std::optional<Tokens> forced_eos_token_id;
  std::optional<std::vector<std::string>> stop;
  std::optional<bool> skip_special_tokens;
};

enum class FinishReason { stop, length };

struct Result {
  std::optional<std::string> text;  // absent if the bundle has no tokenizer that can be used
  Tokens token_ids;                 // the new ones, with the end token if one was produced
  FinishReason finish_reason = FinishReason::length;
  int prompt_tokens = 0;
};

// One new token.
struct Event {
  std::size_t index = 0;   // of its result
  std::size_t prompt = 0;  // of its prompt
  Token token_id = 0;
  std::string text;  // what this token makes final, in whole characters. A result's pieces join to its text.
  std::optional<FinishReason> finish_reason;  // on a result's last event
};

// It runs on the caller's thread, and must not call the model. To cancel, throw from it: the model stays usable.
using OnEvent = std::function<void(const Event&)>;

// Every failure is an Error, or std::bad_alloc. Calls from several threads take turns.
class TWOSTROKE_API Model {
 public:
  explicit Model(const std::filesystem::path& bundle, const LoadOptions& options = {});
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  // A result for each prompt, in order. With num_return_sequences, each prompt has that many in a row.
  std::vector<Result> generate(const std::vector<Prompt>& prompts, const Options& options = {},
                               const OnEvent& on_event = {});

 private:
  class Loaded;
  std::unique_ptr<Loaded> loaded_;
};

}  // namespace twostroke

#include "settings.h"

#include <algorithm>
#include <limits>
#include <set>

#include "errors.h"
#include "json.h"

namespace twostroke {
namespace {

constexpr int DEFAULT_NEW_TOKENS = 20;  // transformers'

// Settings that cannot change a decoder's tokens: bookkeeping, caching, exact speculation, and those of beams alone.
const std::set<std::string_view> INERT = {
    "transformers_version", "_from_model_config", "pad_token_id", "decoder_start_token_id", "output_attentions",
    "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate", "use_cache",
    "cache_implementation", "cache_config", "cache_salt", "max_cache_len", "prefill_chunk_size", "low_memory",
    "compile_config", "disable_compile", "continuous_batching_config", "is_assistant", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind",
    "target_lookbehind", "speculation_type", "use_mtp", "max_matching_ngram_size", "prompt_lookup_num_tokens",
    "length_penalty", "early_stopping", "renormalize_logits"};

// Settings that are not implemented, each with the value that turns it off. False is 0.
const std::map<std::string_view, double> OFF = {
    {"num_beam_groups", 1}, {"encoder_repetition_penalty", 1}, {"guidance_scale", 1}, {"typical_p", 1},
    {"diversity_penalty", 0}, {"penalty_alpha", 0}, {"epsilon_cutoff", 0}, {"eta_cutoff", 0},
    {"encoder_no_repeat_ngram_size", 0}, {"token_healing", 0}, {"remove_invalid_values", 0}, {"logprobs", 0},
    {"top_logprobs", 0}};
const std::set<std::string_view> OFF_WHEN_GREEDY = {"typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"};

struct Range {
  double least;
  double most;
  const char* in_words;
};

constexpr double MOST_INT = std::numeric_limits<int>::max();
constexpr Range NATURAL{0, MOST_INT, "a whole number from 0 to 2,147,483,647"};
constexpr Range COUNT{1, MOST_INT, "a whole number from 1 to 2,147,483,647"};
constexpr Range SAMPLES{1, 4096, "a whole number from 1 to 4,096"};
constexpr Range SEED{0, 0x1p64, "a whole number from 0 to 2^64 - 1"};
constexpr Range SHARE{0, 1, "a number from 0 to 1"};
constexpr Range SHIFT{-1e6, 1e6, "a number from -1,000,000 to 1,000,000"};
constexpr Range TEMPERATURE{0, 1e30, "a number from 0 to 1e30"};
constexpr Range POSITIVE{std::numeric_limits<double>::denorm_min(), std::numeric_limits<double>::max(),
                         "a number above 0"};

// One option's value, whether the caller gave it or the bundle did, so that both are checked alike.
struct Value {
  std::string name;
  Json json;  // null if neither did
  bool is_given;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... fault) const {
    fail(name, '=', brief(json), is_given ? " " : ", from the model's generation_config.json, ", fault...);
  }

  template <class Number>
  Number checked(const Json& item, const Range& range) const {
    const bool has_type = std::is_integral_v<Number> ? item.is_number_integer() : item.is_number();
    const bool is_valid = has_type && item.get<double>() >= range.least && item.get<double>() <= range.most;
    if (!is_valid) refuse("is not valid: expected ", range.in_words, ".");
    return item.get<Number>();
  }

  template <class Number>
  std::optional<Number> number(const Range& range) const {
    if (json.is_null()) return std::nullopt;
    return checked<Number>(json, range);
  }

  bool truth(bool otherwise) const {
    if (json.is_null()) return otherwise;
    if (!json.is_boolean()) refuse("is not valid: expected true or false.");
    return json;
  }

  // One item stands for a list of it.
  Json items() const {
    if (json.is_null()) return Json::array();
    return json.is_array() ? json : Json::array({json});
  }

  std::vector<std::string> texts() const {
    std::vector<std::string> texts;
    for (const Json& item : items()) {
      if (!item.is_string() || item == "") refuse("is not valid: expected text that is not empty.");
      texts.push_back(item);
    }
    return texts;
  }

  [[noreturn]] void refuse_token(int vocab_size) const {
    refuse("is out of range: token ids run from 0 to ", grouped(vocab_size - 1), ".");
  }

  // A bundle's token past the vocabulary is just never produced, as in transformers, unless it would be forced.
  Tokens tokens(int vocab_size) const {
    Tokens tokens;
    for (const Json& item : items()) {
      const Token token = checked<Token>(item, NATURAL);
      if (token < vocab_size) {
        tokens.push_back(token);
      } else if (is_given || name.starts_with("forced")) {
        refuse_token(vocab_size);
      }
    }
    return tokens;
  }

  std::optional<Token> token(int vocab_size) const {
    const std::optional<Token> token = number<Token>(NATURAL);
    if (token >= vocab_size) refuse_token(vocab_size);
    return token;
  }

  std::map<Token, double> biases(int vocab_size) const {
    if (!json.is_null() && !json.is_object()) refuse("is not valid: expected an object, as in {\"13\": -100}.");
    std::map<Token, double> biases;
    for (const auto& item : json.items()) {
      const Token token = checked<Token>(Json::parse(item.key(), nullptr, /*allow_exceptions=*/false), NATURAL);
      if (token >= vocab_size) refuse_token(vocab_size);
      biases[token] = checked<double>(item.value(), SHIFT);
    }
    return biases;
  }
};

template <class T>
Json to_json(const T& value) {
  return value;
}

Json to_json(const std::map<Token, double>& biases) {
  Json object = Json::object();
  for (const auto& [token, bias] : biases) object[std::to_string(token)] = bias;
  return object;
}

// The bundle's defaults that have not been taken yet.
class Unread {
 public:
  Unread(const Json& fields, const Options& given) : fields_(fields) {
    if (fields_.contains("stop_strings")) fields_["stop"] = fields_["stop_strings"];
    fields_.erase("stop_strings");
    fields_.erase("bos_token_id");  // an empty prompt is an error unless the caller names a start token
    if (given.max_length) fields_.erase("max_new_tokens");
    if (given.min_length) fields_.erase("min_new_tokens");
  }

  template <class T>
  Value take(const char* name, const std::optional<T>& given) {
    Value value{name, given ? to_json(*given) : fields_.value(name, Json()), given.has_value()};
    fields_.erase(name);
    return value;
  }

  // Refuses any that could change the tokens.
  void check(bool do_sample) const {
    for (const auto& field : fields_.items()) {
      const Value value{field.key(), field.value(), false};
      const bool is_quantized_cache = value.name == "cache_implementation" && value.json == "quantized";
      if (value.json.is_null() || is_off(value)) continue;
      if (INERT.contains(value.name) && !is_quantized_cache) continue;
      if (OFF_WHEN_GREEDY.contains(value.name) && !do_sample) continue;
      value.refuse("is not supported. Remove it from the bundle's file to generate without it.");
    }
  }

 private:
  static bool is_off(const Value& value) {
    const auto off = OFF.find(value.name);
    if (off == OFF.end()) return false;
    return value.json.is_boolean() ? value.json == (off->second != 0) : value.json == off->second;
  }

  Json fields_;
};

}  // namespace

Defaults::Defaults(const Bundle& bundle)
    : fields_(std::make_unique<Json>(read_json(bundle.file("generation_config.json")))),
      vocab_size_(bundle.manifest().vocab_size) {
  if (!fields_->is_object()) bundle.file("generation_config.json").refuse("it is not a JSON object");
}

Defaults::~Defaults() = default;

Settings Defaults::resolve(const Options& given) const {
  Unread unread(*fields_, given);
#define OPTION(name) unread.take(#name, given.name)
  const Settings settings{
      .max_new_tokens = OPTION(max_new_tokens).number<int>(COUNT),
      .min_new_tokens = OPTION(min_new_tokens).number<int>(NATURAL),
      .max_length = OPTION(max_length).number<int>(COUNT),
      .min_length = OPTION(min_length).number<int>(NATURAL).value_or(0),
      .fill_context = OPTION(fill_context).truth(false),
      .do_sample = OPTION(do_sample).truth(false),
      .seed = OPTION(seed).number<uint64_t>(SEED),
      .temperature = OPTION(temperature).number<double>(TEMPERATURE).value_or(1),
      .top_k = OPTION(top_k).number<int>(NATURAL).value_or(50),
      .top_p = OPTION(top_p).number<double>(SHARE).value_or(1),
      .min_p = OPTION(min_p).number<double>(SHARE).value_or(0),
      .num_return_sequences = OPTION(num_return_sequences).number<int>(SAMPLES).value_or(1),
      .repetition_penalty = OPTION(repetition_penalty).number<double>(POSITIVE).value_or(1),
      .presence_penalty = OPTION(presence_penalty).number<double>(SHIFT).value_or(0),
      .frequency_penalty = OPTION(frequency_penalty).number<double>(SHIFT).value_or(0),
      .no_repeat_ngram_size = OPTION(no_repeat_ngram_size).number<int>(NATURAL).value_or(0),
      .logit_bias = OPTION(logit_bias).biases(vocab_size_),
      .suppress_tokens = OPTION(suppress_tokens).tokens(vocab_size_),
      .begin_suppress_tokens = OPTION(begin_suppress_tokens).tokens(vocab_size_),
      .bos_token_id = OPTION(bos_token_id).token(vocab_size_),
      .eos_token_id = OPTION(eos_token_id).tokens(vocab_size_),
      .forced_bos_token_id = OPTION(forced_bos_token_id).token(vocab_size_),
      .forced_eos_token_id = OPTION(forced_eos_token_id).tokens(vocab_size_),
      .stop = OPTION(stop).texts(),
      .skip_special_tokens = OPTION(skip_special_tokens).truth(true),
  };
  const Value beams = OPTION(num_beams);
#undef OPTION

  if (beams.number<int>(COUNT) > 1) beams.refuse("is not supported in C++. Set num_beams to 1, or use Python.");
  unread.check(settings.do_sample);
  if (settings.num_return_sequences > 1 && !settings.do_sample) fail("num_return_sequences needs do_sample.");
  if (settings.do_sample && settings.temperature == 0) {
    fail("temperature must be above 0 for sampling. For greedy decoding, turn do_sample off.");
  }
  return settings;
}

int count_new_tokens(const Settings& settings, const Options& given, int prompt_length, int room) {
  const int least_new = settings.min_new_tokens.value_or(0);
  const int least_by_length = settings.min_length - prompt_length;
  const bool is_given = given.max_new_tokens || given.max_length;

  int count = std::max({DEFAULT_NEW_TOKENS, least_new, least_by_length});
  if (settings.fill_context && !is_given) {
    count = room;
  } else if (settings.max_new_tokens) {
    count = *settings.max_new_tokens;
  } else if (settings.max_length) {
    count = *settings.max_length - prompt_length;
    if (count < 1) {
      fail("the prompt has ", grouped(prompt_length), " tokens, and max_length is ", grouped(*settings.max_length),
           ". Set max_new_tokens.");
    }
  }
  if (!is_given) count = std::max(std::min(count, room), 1);

  const std::string too_many = join(" asks for more than the ", grouped(count), " new tokens that are allowed.");
  if (given.min_new_tokens && least_new > count) fail("min_new_tokens=", least_new, too_many);
  if (given.min_length && least_by_length > count) fail("min_length=", settings.min_length, too_many);
  return count;
}

}  // namespace twostroke

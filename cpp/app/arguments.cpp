#include "arguments.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "numbers.h"

using twostroke::parse_number;
using twostroke::Token;

namespace {

struct Flag {
  std::string name;
  const char* value;  // what the help calls it. Null if it takes none.
  std::string help;
  std::function<void(const char*)> read;  // throws UsageError with what was expected
};

// What `twostroke generate` takes, and this program does not.
constexpr const char* PYTHON_ONLY[] = {"backend",        "cache-salt",         "draft-model",
                                       "early-stopping", "json-schema",        "length-penalty",
                                       "logprobs",       "top-logprobs",       "num-assistant-tokens",
                                       "prompt-lookup-num-tokens", "renormalize-logits"};

void read_value(const char* text, std::string& value) { value = text; }
void read_value(const char* text, std::filesystem::path& value) { value = text; }

template <class Number>
  requires std::is_arithmetic_v<Number>
void read_value(const char* text, Number& value) {
  const std::optional<Number> number = parse_number<Number>(text);
  if (!number || !std::isfinite(*number)) throw UsageError(std::is_integral_v<Number> ? "a whole number" : "a number");
  value = *number;
}

template <class Item>
void read_value(const char* text, std::vector<Item>& items) {
  read_value(text, items.emplace_back());
}

void read_value(const char* text, std::map<Token, double>& biases) {
  const auto object = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  const UsageError error(R"(token ids and numbers, as in {"13": -100})");
  if (!object.is_object()) throw error;
  biases.clear();
  for (const auto& item : object.items()) {
    const std::optional<Token> token = parse_number<Token>(item.key());
    if (!token || !item.value().is_number()) throw error;
    biases[*token] = item.value();
  }
}

template <class T>
Flag flag(const char* name, const char* value, std::optional<T>& field, const char* help) {
  return {name, value, help, [&field](const char* text) { read_value(text, field ? *field : field.emplace()); }};
}

template <class Field>
Flag toggle(const char* name, Field& field, bool state, const char* help) {
  return {name, nullptr, help, [&field, state](const char*) { field = state; }};
}

std::vector<Flag> flags_of(Arguments& arguments) {
  twostroke::LoadOptions& load = arguments.load;
  twostroke::Options& options = arguments.options;
  return {
      toggle("help", arguments.help, true, "show this"),
      flag("engines", "DIR", load.engines, "use these kernels or engines, from `twostroke build -o`"),
      flag("prompts-file", "FILE", arguments.prompts_file, "UTF-8, one prompt a line; as JSON in a *.jsonl"),
      toggle("token-ids", arguments.token_ids, true, "read and print token ids, as in \"464 2068\""),
      toggle("json", arguments.json, true, "print JSON, and nothing else, on standard output"),
      flag("max-batch", "N", load.max_batch, "prompts at one time; default: 8"),
      flag("threads", "N", load.threads, "default: the cores that this process may use"),
      flag("device", "cuda:N", load.device, "the GPU for a tensorrt bundle; default: the first"),

      flag("max-new-tokens", "N", options.max_new_tokens, "the most tokens to generate"),
      flag("min-new-tokens", "N", options.min_new_tokens, "ban the end tokens for this many tokens"),
      flag("max-length", "N", options.max_length, "as max-new-tokens, counting the prompt too"),
      flag("min-length", "N", options.min_length, "as min-new-tokens, counting the prompt too"),
      toggle("fill-context", options.fill_context, true, "by default, go on until the context is full"),
      toggle("no-fill-context", options.fill_context, false, ""),

      toggle("do-sample", options.do_sample, true, "sample, instead of taking the best token"),
      toggle("no-do-sample", options.do_sample, false, ""),
      flag("seed", "N", options.seed, "make sampling repeatable"),
      flag("temperature", "X", options.temperature, "divide the logits by this"),
      flag("top-k", "N", options.top_k, "sample among the k best tokens; 0 for all"),
      flag("top-p", "X", options.top_p, "sample among the best tokens that hold this probability"),
      flag("min-p", "X", options.min_p, "drop tokens under this share of the best one's probability"),
      flag("num-return-sequences", "N", options.num_return_sequences, "samples for each prompt"),
      flag("num-beams", "1", options.num_beams, "turn off a bundle's default of beam search"),

      flag("repetition-penalty", "X", options.repetition_penalty, "over 1, discourage tokens already seen"),
      flag("presence-penalty", "X", options.presence_penalty, "take this from the logit of each token generated"),
      flag("frequency-penalty", "X", options.frequency_penalty, "take this from it for each time it was generated"),
      flag("no-repeat-ngram-size", "N", options.no_repeat_ngram_size, "never repeat a run of this many tokens"),
      flag("logit-bias", "JSON", options.logit_bias, R"(add to tokens' logits, as in {"13": -100})"),
      flag("suppress-tokens", "N", options.suppress_tokens, "a token that is never chosen; may be repeated"),
      flag("begin-suppress-tokens", "N", options.begin_suppress_tokens, "one never chosen first; may be repeated"),

      flag("bos-token-id", "N", options.bos_token_id, "the token that an empty prompt starts from"),
      flag("eos-token-id", "N", options.eos_token_id, "a token that ends generation; may be repeated"),
      flag("forced-bos-token-id", "N", options.forced_bos_token_id, "the token after a one-token prompt"),
      flag("forced-eos-token-id", "N", options.forced_eos_token_id, "the last token, at the length limit"),
      flag("stop", "TEXT", options.stop, "end at this string, and leave it out of the text; may be repeated"),
      toggle("skip-special-tokens", options.skip_special_tokens, true, "leave special tokens out of the text"),
      toggle("no-skip-special-tokens", options.skip_special_tokens, false, ""),
  };
}

// As in Python, "- a list item" is a prompt.
bool is_flag(const std::string& word) {
  const std::string name = word.substr(0, word.find('='));
  return name.size() > 1 && name.starts_with('-') && name.find(' ') == name.npos;
}

const Flag& find_flag(const std::vector<Flag>& flags, const std::string& name) {
  for (const Flag& flag : flags) {
    if (name == "--" + flag.name) return flag;
  }
  for (const std::string python_only : PYTHON_ONLY) {
    if (name == "--" + python_only) throw UsageError(name + " is not supported in C++. Use `twostroke generate`.");
  }
  throw UsageError("there is no flag " + name + ". See --help, or put -- before a prompt that starts with a dash.");
}

void read_flag(const Flag& flag, const char* text) {
  try {
    flag.read(text);
  } catch (const UsageError& expected) {
    throw UsageError("--" + flag.name + " takes " + expected.what() + ", not '" + text + "'.");
  }
}

}  // namespace

Arguments parse_arguments(int argc, char** argv) {
  Arguments arguments;
  const std::vector<Flag> flags = flags_of(arguments);
  std::vector<std::string> words;
  bool takes_flags = true;
  for (int index = 1; index < argc; ++index) {
    const std::string word = argv[index];
    if (!takes_flags || !is_flag(word)) {
      words.push_back(word);
    } else if (word == "--") {
      takes_flags = false;
    } else {
      const size_t equals = word.find('=');
      const Flag& flag = find_flag(flags, word == "-h" ? "--help" : word.substr(0, equals));
      const char* value = equals == word.npos ? nullptr : word.c_str() + equals + 1;
      if (!flag.value && value) throw UsageError("--" + flag.name + " takes no value.");
      if (flag.value && !value) {
        value = argv[++index];
        if (!value || std::string_view(value).starts_with("--")) throw UsageError(word + " needs a value.");
      }
      read_flag(flag, value);
    }
  }

  if (arguments.help) return arguments;
  if (words.empty()) throw UsageError("there is no bundle. Usage: twostroke-generate BUNDLE [PROMPT ...]. See --help.");
  arguments.bundle = words.front();
  arguments.prompts.assign(words.begin() + 1, words.end());
  return arguments;
}

std::string help_text() {
  std::string text =
      "usage: twostroke-generate BUNDLE [PROMPT ...] [FLAG ...]\n\n"
      "Continues prompts. The generation options' defaults are the bundle's generation_config.json.\n\n";
  Arguments unused;
  for (const Flag& flag : flags_of(unused)) {
    constexpr size_t HELP_COLUMN = 30;
    std::string line = "  --" + flag.name;
    if (flag.value) line += std::string(" ") + flag.value;
    if (!flag.help.empty()) line.resize(HELP_COLUMN, ' ');
    text += line + flag.help + "\n";
  }
  return text;
}

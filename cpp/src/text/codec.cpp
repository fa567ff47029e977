#include "text/codec.h"

#include "errors.h"
#include "text/cases.h"
#include "text/stream.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

namespace twostroke {
namespace {

constexpr char TOKENIZER_FILE[] = "tokenizer.json";
constexpr char CASES_FILE[] = "text_cases.json";

// A huge text would take much time and memory, so a long one is first measured a chunk at a time.
constexpr size_t CHUNK = 32'768;    // bytes
constexpr int64_t CUT_ERROR = 128;  // tokens: more than a cut adds to a count, even inside a word

// A cut is made before a space if there is one, where it seldom changes the sum of the tokens.
std::string_view first_chunk(std::string_view text) {
  if (text.size() <= CHUNK) return text;
  const size_t space = text.substr(0, CHUNK).rfind(' ');
  size_t end = space != text.npos && space >= CHUNK / 2 ? space : CHUNK;
  while (text::continues_a_character(text[end])) --end;
  return text.substr(0, end);
}

class TokenizerCodec : public Codec {
 public:
  TokenizerCodec(std::string_view json, const TextSettings& settings)
      : tokenizer_(json, settings.split_special_tokens), settings_(settings) {
    for (const auto& [id, token] : tokenizer_.added_tokens()) {
      if (token.is_special) special_tokens_[id] = text::to_utf32(token.content);
    }
  }

  std::optional<Tokens> encode(std::string_view text, int limit) const override {
    check_readable(text);
    if (surely_exceeds(text, limit)) return std::nullopt;
    return tokenizer_.encode(text);
  }

  std::unique_ptr<TextStream> stream(std::span<const Token> prompt, const std::vector<std::string>& stop_strings,
                                     bool skip_special_tokens) const override {
    const text::SkippedTokens& skipped = skip_special_tokens ? special_tokens_ : no_tokens_;
    return text::open_stream(tokenizer_, skipped, prompt, stop_strings, settings_.clean_up_spaces);
  }

 private:
  void check_readable(std::string_view text) const {
    if (const std::optional<size_t> place = text::first_invalid_byte(text)) {
      fail("the text is not valid UTF-8, at byte ", grouped(*place), ". Convert it to UTF-8.");
    }
    for (const std::string& token : settings_.refused_tokens) {
      if (text.find(token) == text.npos) continue;
      fail(settings_.tokenizer_class, " has code of its own for a text with ", token,
           ", which is not supported. Tokenize that text with transformers, and pass the token ids.");
    }
  }

  bool surely_exceeds(std::string_view text, int limit) const {
    if (text.size() <= CHUNK) return false;
    int64_t least = 0;
    while (!text.empty() && least <= limit) {
      const std::string_view chunk = first_chunk(text);
      least += std::max<int64_t>(std::ssize(tokenizer_.encode(chunk)) - CUT_ERROR, 0);
      text.remove_prefix(chunk.size());
    }
    return least > limit;
  }

  const text::Tokenizer tokenizer_;
  const TextSettings settings_;
  text::SkippedTokens special_tokens_;
  const text::SkippedTokens no_tokens_{};
};

}  // namespace

std::unique_ptr<Codec> unchecked_codec(std::string_view tokenizer_json, const TextSettings& settings) {
  return std::make_unique<TokenizerCodec>(tokenizer_json, settings);
}

LoadedCodec load_codec(const Bundle& bundle) {
  if (!bundle.has(TOKENIZER_FILE)) return {nullptr, "this bundle has no tokenizer"};
  if (!bundle.has(CASES_FILE)) {
    return {nullptr,
            "this bundle has no recorded text cases to check its tokenizer with, which a new export with a "
            "transformers tokenizer would give it"};
  }
  const TextSettings& settings = bundle.manifest().text;
  const std::string name =
      "this bundle's " + (settings.tokenizer_class.empty() ? "tokenizer" : settings.tokenizer_class);
  const std::string tokenizer_json = bundle.file(TOKENIZER_FILE).read();
  const std::string cases_json = bundle.file(CASES_FILE).read();

  std::unique_ptr<Codec> codec;
  try {
    codec = unchecked_codec(tokenizer_json, settings);
  } catch (const Error& error) {
    return {nullptr, join(name, " cannot run in C++: in ", TOKENIZER_FILE, ", ", error.what())};
  }
  try {
    text::check_cases(*codec, cases_json);
  } catch (const Error& error) {
    return {nullptr, join(name, " fails its recorded text cases in C++: ", error.what())};
  }
  return {std::move(codec), ""};
}

}  // namespace twostroke

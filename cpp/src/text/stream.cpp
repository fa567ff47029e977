#include "text/stream.h"

#include <algorithm>
#include <array>

#include "text/unicode.h"

namespace twostroke::text {
namespace {

constexpr size_t CONTEXT = 16;         // the most tokens that are kept for the sake of those that follow
constexpr size_t LONGEST_WINDOW = 64;  // tokens. Only bytes that are no text get this far.

// transformers' clean_up_tokenization_spaces: each of these loses its outer spaces, in turn.
constexpr std::array<std::u32string_view, 10> CLEAN_UPS{U" .",   U" ?",  U" !",  U" ,",   U" ' ",
                                                        U" n't", U" 'm", U" 's", U" 've", U" 're"};
constexpr std::u32string_view UNFINISHED_CLEAN_UP = U" 'nvr";  // what stands in them before their last character

// Python's str.isspace has four separators more than Unicode's property.
bool is_blank(char32_t character) { return is_space(character) || (character >= 0x1C && character <= 0x1F); }

size_t minus_or_zero(size_t count, size_t taken) { return count - std::min(count, taken); }

// Gives out whole characters only.
class TokenDecoder {
 public:
  TokenDecoder(const Tokenizer& tokenizer, const SkippedTokens& skipped, std::span<const Token> prompt)
      : tokenizer_(tokenizer), skipped_(skipped) {
    for (auto token = prompt.rbegin(); token != prompt.rend() && window_.size() < CONTEXT; ++token) {
      if (has_text(*token)) window_.insert(window_.begin(), *token);
    }
    slide();
  }

  std::u32string push(Token token, bool is_last) {
    if (has_text(token)) window_.push_back(token);
    std::u32string text = decode(window_);
    if (text.ends_with(REPLACEMENT) && !text.starts_with(context_)) {
      // Byte fallback marks a whole run of bytes as invalid, the context's too, while its end is incomplete.
      keep_last(minus_or_zero(window_.size(), context_tokens_));
      context_.clear();
      read_ = 0;
      text = decode(window_);
    }
    size_t whole = is_last ? text.size() : text.find_last_not_of(REPLACEMENT) + 1;
    const bool is_overlong = window_.size() > LONGEST_WINDOW;
    if (is_overlong) whole = std::max(whole, minus_or_zero(text.size(), 3));  // only 3 bytes can await a fourth

    const std::u32string piece = whole > read_ ? text.substr(read_, whole - read_) : U"";
    read_ += piece.size();
    if (!piece.empty() && whole == text.size()) {
      slide();
    } else if (is_overlong) {
      keep_last(CONTEXT);
      context_.clear();
      read_ = minus_or_zero(decode(window_).size() + read_, text.size());  // as many as before are unread
    }
    return piece;
  }

 private:
  bool has_text(Token token) const { return !skipped_.contains(token) && tokenizer_.token_of(token); }
  std::u32string decode(std::span<const Token> tokens) const { return to_utf32(tokenizer_.decode(tokens)); }
  void keep_last(size_t count) { window_.erase(window_.begin(), window_.end() - count); }

  // Keeps a short tail that starts on a whole character: a token's leading space depends on what precedes it.
  void slide() {
    context_.clear();
    context_tokens_ = 0;
    while (context_tokens_ < std::min(window_.size(), CONTEXT)) {
      context_ = decode(std::span(window_).last(++context_tokens_));
      if (!std::ranges::all_of(context_, is_blank) && !context_.starts_with(REPLACEMENT)) break;
    }
    keep_last(context_tokens_);
    read_ = context_.size();
  }

  const Tokenizer& tokenizer_;
  const SkippedTokens& skipped_;
  Tokens window_;    // some tokens of context, then the tokens whose text is not all out
  size_t read_ = 0;  // characters of the window's text that are out, or that are the prompt's
  std::u32string context_;
  size_t context_tokens_ = 0;
};

// Holds back the tail that more text could make the clean-up change.
class SpaceCleaner {
 public:
  std::u32string push(std::u32string_view piece, bool is_last) {
    held_ += piece;
    const size_t tail = held_.find_last_not_of(UNFINISHED_CLEAN_UP) + 1;
    const size_t final = is_last ? held_.size() : held_.find(U' ', tail);
    std::u32string text = held_.substr(0, final);
    held_.erase(0, final);
    for (const std::u32string_view spaced : CLEAN_UPS) {
      text = replace_all(std::move(text), spaced, spaced.substr(1, spaced.find_last_not_of(U' ')));
    }
    return text;
  }

 private:
  std::u32string held_;
};

class Stream : public TextStream {
 public:
  Stream(TokenDecoder decoder, StopFinder stops, bool cleans_up_spaces)
      : decoder_(std::move(decoder)), stops_(std::move(stops)) {
    if (cleans_up_spaces) cleaner_.emplace();
  }

  std::string push(Token token, bool is_last) override {
    if (stopped()) return "";
    std::u32string text = decoder_.push(token, is_last) + stops_.mark_of(token);
    if (cleaner_) text = cleaner_->push(text, is_last);
    return to_utf8(stops_.push(text, is_last));
  }

  bool stopped() const override { return stops_.stopped(); }

 private:
  TokenDecoder decoder_;
  std::optional<SpaceCleaner> cleaner_;
  StopFinder stops_;
};

}  // namespace

std::unique_ptr<TextStream> open_stream(const Tokenizer& tokenizer, const SkippedTokens& skipped,
                                        std::span<const Token> prompt, const std::vector<std::string>& stop_strings,
                                        bool cleans_up_spaces) {
  return std::make_unique<Stream>(TokenDecoder(tokenizer, skipped, prompt), StopFinder(stop_strings, skipped),
                                  cleans_up_spaces);
}

}  // namespace twostroke::text

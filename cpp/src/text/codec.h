// Text to token ids, and new tokens to text.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bundle.h"
#include "twostroke/twostroke.h"

namespace twostroke {

// Gives out only text that is final: no part of a character, and nothing that may become a stop string.
class TextStream {
 public:
  virtual ~TextStream() = default;
  virtual std::string push(Token token, bool is_last) = 0;
  virtual bool stopped() const = 0;  // at a stop string
};

class Codec {
 public:
  virtual ~Codec() = default;

  // With the tokenizer's start token, if it adds one. Nothing if it is clear, before the whole text has been read,
  // that it has more than `limit` tokens.
  virtual std::optional<Tokens> encode(std::string_view text, int limit) const = 0;

  // The stream refers to the codec, and to neither argument.
  virtual std::unique_ptr<TextStream> stream(std::span<const Token> prompt,
                                             const std::vector<std::string>& stop_strings,
                                             bool skip_special_tokens) const = 0;
};

struct LoadedCodec {
  std::unique_ptr<Codec> codec;  // null if there is none that gives the bundle's recorded cases
  std::string refusal;           // why not, as a clause: "this bundle has no tokenizer"
};

LoadedCodec load_codec(const Bundle& bundle);

// For load_codec, and for tests. Its errors are clauses that name the part of the file that it cannot follow.
std::unique_ptr<Codec> unchecked_codec(std::string_view tokenizer_json, const TextSettings& settings);

}  // namespace twostroke

// Tokens to text, a piece at a time. The pieces are those of twostroke/text/stream.py.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "text/codec.h"
#include "text/stops.h"
#include "text/tokenizer.h"

namespace twostroke::text {

// The stream refers to the tokenizer and to the skipped tokens.
std::unique_ptr<TextStream> open_stream(const Tokenizer& tokenizer, const SkippedTokens& skipped,
                                        std::span<const Token> prompt, const std::vector<std::string>& stop_strings,
                                        bool cleans_up_spaces);

}  // namespace twostroke::text

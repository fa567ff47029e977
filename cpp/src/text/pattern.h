// Regular expressions on Oniguruma. `tokenizers` runs on it too, so the syntax, the classes and case folding agree.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/document.h"

struct re_pattern_buffer;

namespace twostroke::text {

// A match, or the text between two.
struct Span {
  std::string_view text;
  bool is_match;
};

// Every text that it is given must be valid UTF-8.
class Pattern {
 public:
  static Pattern regex(std::string_view expression);
  static Pattern literal(std::string_view text);
  static Pattern read(const Value& pattern);  // {"String": ...} or {"Regex": ...}

  std::vector<Span> spans(std::string_view text) const;  // they join to the text. A match may be empty.
  std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  Pattern(std::string_view source, bool is_literal);

  std::shared_ptr<re_pattern_buffer> compiled_;
};

}  // namespace twostroke::text

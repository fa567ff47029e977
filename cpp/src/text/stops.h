// Finds stop strings in text that arrives a piece at a time, as twostroke/text/stops.py does.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "twostroke/twostroke.h"

namespace twostroke::text {

using SkippedTokens = std::map<Token, std::u32string>;  // the special ones that are left out of the text

// A skipped token still counts for the stop strings that spell it. It then stands in the text as a mark of one
// character, which the other stop strings and the caller never see.
class StopFinder {
 public:
  StopFinder(const std::vector<std::string>& stop_strings, const SkippedTokens& skipped);

  std::u32string mark_of(Token token) const;                    // what to push for it, which is mostly nothing
  std::u32string push(std::u32string_view text, bool is_last);  // gives what is known to come before any stop string
  bool stopped() const { return stopped_; }

 private:
  std::vector<std::u32string> plain_;
  std::vector<std::u32string> marked_;  // those that spell a skipped token, with its mark in its place
  std::map<Token, char32_t> marks_;
  std::u32string held_;  // text that may be the start of a stop string
  bool stopped_ = false;
};

std::u32string replace_all(std::u32string text, std::u32string_view old_part, std::u32string_view new_part);

}  // namespace twostroke::text

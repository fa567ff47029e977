// The tokens that are cut out of a text whole, before the model sees the rest.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/pattern.h"

namespace twostroke::text {

struct AddedToken {
  Token id;
  std::string content;
  std::string spelling;  // what is matched and decoded: the content, normalized if the token is
  bool is_special;
  bool is_single_word;  // it does not count inside a word
  bool strips_left;     // it takes the white space before it
  bool strips_right;
};

// An added token, or the text between two, which is never empty.
struct Segment {
  std::string_view text;
  std::optional<Token> id;
};

class AddedTokenFinder {
 public:
  bool add(const AddedToken& token);  // which must outlive this. False if its spelling is empty, or is another's.
  std::vector<Segment> split(std::string_view text, bool leaves_special_as_text) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;
  bool touches_a_word(std::string_view before, std::string_view after) const;

  std::unordered_map<std::string_view, const AddedToken*> by_spelling_;
  std::array<std::set<size_t, std::greater<>>, 256> sizes_;  // of the spellings, by their first byte
  std::optional<Pattern> word_character_;                    // if some token is a single word
};

}  // namespace twostroke::text

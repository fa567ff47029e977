#include "text/added_tokens.h"

#include "text/unicode.h"

namespace twostroke::text {

bool AddedTokenFinder::add(const AddedToken& token) {
  if (token.spelling.empty() || !by_spelling_.emplace(token.spelling, &token).second) return false;
  sizes_[static_cast<unsigned char>(token.spelling[0])].insert(token.spelling.size());
  if (token.is_single_word && !word_character_) {
    // \w as Rust has it, which is not as Oniguruma has it.
    word_character_ = Pattern::regex(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  }
  return true;
}

const AddedToken* AddedTokenFinder::longest_prefix(std::string_view text) const {
  for (const size_t size : sizes_[static_cast<unsigned char>(text[0])]) {
    const auto found = by_spelling_.find(text.substr(0, size));
    if (found != by_spelling_.end()) return found->second;
  }
  return nullptr;
}

bool AddedTokenFinder::touches_a_word(std::string_view before, std::string_view after) const {
  const auto is_of_a_word = [&](std::string_view character) { return word_character_->spans(character)[0].is_match; };
  if (!before.empty() && is_of_a_word(before.substr(before.size() - last_character(before).size))) return true;
  return !after.empty() && is_of_a_word(after.substr(0, first_character(after).size));
}

std::vector<Segment> AddedTokenFinder::split(std::string_view text, bool leaves_special_as_text) const {
  std::vector<Segment> segments;
  size_t done = 0;  // where the last segment ends
  for (size_t place = 0; place < text.size();) {
    const AddedToken* token = longest_prefix(text.substr(place));
    if (!token) {
      ++place;
      continue;
    }
    size_t start = place;
    size_t end = place + token->spelling.size();
    place = end;
    if (token->is_special && leaves_special_as_text) continue;
    if (token->is_single_word && touches_a_word(text.substr(0, start), text.substr(end))) continue;

    // A token of white space may lie inside what the last one took. As in `tokenizers`, it still counts, unless it
    // strips its left and has nothing of its own.
    if (token->strips_left) {
      start = start <= done ? done : done + without_trailing_space(text.substr(done, start - done)).size();
    }
    if (token->strips_right) end = text.size() - without_leading_space(text.substr(end)).size();
    if (start > done) segments.push_back({text.substr(done, start - done), std::nullopt});
    if (start < end) segments.push_back({text.substr(start, end - start), token->id});
    done = end;
  }
  if (done < text.size()) segments.push_back({text.substr(done), std::nullopt});
  return segments;
}

}  // namespace twostroke::text

#include "text/stops.h"

#include <algorithm>

#include "errors.h"
#include "text/unicode.h"

namespace twostroke::text {
namespace {

constexpr char32_t FIRST_MARK = 0x110000;  // past Unicode
constexpr size_t NOWHERE = std::u32string::npos;

bool is_mark(char32_t character) { return character >= FIRST_MARK; }

std::u32string without_marks(std::u32string text) {
  std::erase_if(text, is_mark);
  return text;
}

// Where the character with this index among those that are not marks stands, or else the text's end.
size_t place_among_marks(std::u32string_view text, size_t index) {
  for (size_t place = 0; place < text.size(); ++place) {
    if (!is_mark(text[place]) && index-- == 0) return place;
  }
  return text.size();
}

size_t first_start(std::u32string_view text, const std::vector<std::u32string>& stop_strings) {
  size_t first = NOWHERE;
  for (const std::u32string& stop : stop_strings) first = std::min(first, text.find(stop));
  return first;
}

// Where the longest tail that a stop string begins with starts.
size_t possible_start(std::u32string_view text, const std::vector<std::u32string>& stop_strings) {
  for (size_t start = 0; start < text.size(); ++start) {
    const auto begins_so = [&](const std::u32string& stop) { return stop.starts_with(text.substr(start)); };
    if (std::ranges::any_of(stop_strings, begins_so)) return start;
  }
  return text.size();
}

}  // namespace

std::u32string replace_all(std::u32string text, std::u32string_view old_part, std::u32string_view new_part) {
  for (size_t place = text.find(old_part); place != NOWHERE; place = text.find(old_part, place + new_part.size())) {
    text.replace(place, old_part.size(), new_part);
  }
  return text;
}

StopFinder::StopFinder(const std::vector<std::string>& stop_strings, const SkippedTokens& skipped) {
  for (const std::string& stop : stop_strings) {
    if (first_invalid_byte(stop)) fail("a stop string is not valid UTF-8. Convert it, or leave it out.");
    plain_.push_back(to_utf32(stop));
  }
  if (plain_.empty()) return;

  std::vector<Token> longest_first;
  for (const auto& [token, content] : skipped) longest_first.push_back(token);
  std::ranges::stable_sort(longest_first, std::greater(), [&](Token token) { return skipped.at(token).size(); });
  marked_ = plain_;
  for (const Token token : longest_first) {
    const std::u32string& content = skipped.at(token);
    const char32_t mark = FIRST_MARK + token;
    for (std::u32string& stop : marked_) {
      if (stop.find(content) == NOWHERE) continue;
      marks_[token] = mark;
      stop = replace_all(stop, content, {&mark, 1});
    }
  }
  std::erase_if(marked_, [](const std::u32string& stop) { return std::ranges::none_of(stop, is_mark); });
}

std::u32string StopFinder::mark_of(Token token) const {
  const auto found = marks_.find(token);
  return found == marks_.end() ? U"" : std::u32string{found->second};
}

std::u32string StopFinder::push(std::u32string_view piece, bool is_last) {
  const std::u32string text = held_ + std::u32string(piece);
  const std::u32string shown = without_marks(text);
  size_t stop = first_start(shown, plain_);
  if (const size_t marked = first_start(text, marked_); marked != NOWHERE) {
    stop = std::min(stop, without_marks(text.substr(0, marked)).size());
  }
  stopped_ = stop != NOWHERE;
  if (stopped_ || is_last) return shown.substr(0, stop);

  const size_t final = std::min(place_among_marks(text, possible_start(shown, plain_)), possible_start(text, marked_));
  held_ = text.substr(final);
  return without_marks(text.substr(0, final));
}

}  // namespace twostroke::text

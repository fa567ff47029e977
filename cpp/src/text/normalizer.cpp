#include <utf8proc.h>

#include <algorithm>

#include "text/pattern.h"
#include "text/stages.h"
#include "text/unicode.h"

namespace twostroke::text {
namespace {

// `tokenizers` has the normal forms of Unicode 9, to which a later character is a letter that never changes. These are
// the later ones, up to Unicode 17, that utf8proc would move, split or join.
constexpr std::string_view UNKNOWN_TO_UNICODE_9 =
    "[\u07FD\u0897-\u089F\u08CA-\u08D3\u09FE\u0C3C\u0D3B\u0D3C\u0EBA\u1715\u1ABF-\u1AEB\u1DF6-\u1DFA\u32FF\uA7F1-\uA7F4"
    "\uA82C\uAB69\U000105C0-\U000105FF\U00010780-\U000107BF\U00010D00-\U00010D8F\U00010E80-\U00010FFF\U00011070"
    "\U0001133B\U00011380-\U000113FF\U0001145E\U00011800-\U0001184F\U00011900-\U00011AAF\U00011D00-\U00011F5F"
    "\U00016100-\U0001613F\U00016D40-\U00016D7F\U00016FF0\U00016FF1\U0001CCD6-\U0001CCF9\U0001E030-\U0001E6FF"
    "\U0001F16C\U0001FBF0-\U0001FBF9]+";

constexpr int LONGEST_DECOMPOSITION = 18;  // characters, of U+FDFA

int combining_class(utf8proc_int32_t character) { return utf8proc_get_property(character)->combining_class; }

// utf8proc_map does the same, but takes quadratic time over a run of marks.
std::string in_normal_form(std::string_view text, int options) {
  const auto flags = static_cast<utf8proc_option_t>(options | UTF8PROC_STABLE);
  std::vector<utf8proc_int32_t> characters;
  for (const char32_t character : to_utf32(text)) {
    utf8proc_int32_t parts[LONGEST_DECOMPOSITION];
    const auto count = utf8proc_decompose_char(character, parts, LONGEST_DECOMPOSITION, flags, nullptr);
    characters.insert(characters.end(), parts, parts + count);
  }
  for (auto end = characters.begin(); end != characters.end();) {
    const auto marks = std::find_if(end, characters.end(), combining_class);
    end = std::find_if_not(marks, characters.end(), combining_class);
    std::stable_sort(marks, end, [](auto left, auto right) { return combining_class(left) < combining_class(right); });
  }
  characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters), flags));
  return to_utf8(std::u32string(characters.begin(), characters.end()));
}

Normalizer::Step normal_form(int options) {
  return [options, unknown = Pattern::regex(UNKNOWN_TO_UNICODE_9)](std::string_view text) {
    std::string normal;
    for (const Span& span : unknown.spans(text)) {
      normal += span.is_match ? std::string(span.text) : in_normal_form(span.text, options);
    }
    return normal;
  };
}

std::string lowercase(std::string_view text) {
  std::string lower;
  for (const char32_t character : to_utf32(text)) {
    append_utf8(lower, utf8proc_tolower(character));
    if (character == U'İ') append_utf8(lower, U'\u0307');  // the one letter whose lower case is two characters
  }
  return lower;
}

Normalizer::Step read_normalizer(const Value& step) {
  const std::string type = step["type"].string();
  if (type == "NFC") return normal_form(UTF8PROC_COMPOSE);
  if (type == "NFD") return normal_form(UTF8PROC_DECOMPOSE);
  if (type == "NFKC") return normal_form(UTF8PROC_COMPOSE | UTF8PROC_COMPAT);
  if (type == "NFKD") return normal_form(UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT);
  if (type == "Lowercase") return lowercase;
  if (type == "Prepend") {
    return [prefix = step["prepend"].string()](std::string_view text) {
      return text.empty() ? "" : prefix + std::string(text);
    };
  }
  if (type == "Replace") {
    return [pattern = Pattern::read(step["pattern"]), content = step["content"].string()](std::string_view text) {
      return pattern.replace(text, content);
    };
  }
  if (type == "Strip") {
    return [left = step["strip_left"].flag(), right = step["strip_right"].flag()](std::string_view text) {
      if (left) text = without_leading_space(text);
      if (right) text = without_trailing_space(text);
      return std::string(text);
    };
  }
  step["type"].refuse();
}

}  // namespace

Normalizer::Normalizer(const Value& stage) {
  for (const Value& step : steps_of(stage, "normalizers")) steps_.push_back(read_normalizer(step));
}

std::string Normalizer::operator()(std::string_view text) const {
  std::string normalized(text);
  for (const Step& step : steps_) normalized = step(normalized);
  return normalized;
}

}  // namespace twostroke::text

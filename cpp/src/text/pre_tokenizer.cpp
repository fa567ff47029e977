#include <algorithm>

#include "text/pattern.h"
#include "text/stages.h"
#include "text/unicode.h"

namespace twostroke::text {
namespace {

constexpr std::string_view BYTE_LEVEL_WORD =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Oniguruma has Unicode 16. Outside its patterns, `tokenizers` has the digits of 17 and the punctuation of 8.
constexpr std::string_view DIGIT = "[\\p{N}\U00011DE0-\U00011DE9\U00016FF4-\U00016FF6]";
constexpr std::string_view PUNCTUATION =
    "[\\p{P}$+<=>^`|~\u166D\U000111C9&&[^\u061D\u09FD\u0A76\u0C77\u0C84\u1B4E\u1B4F\u1B7D-\u1B7F\u2E43-\u2E5D"
    "\U00010D6E\U00010EAD-\U00010F89\U000113D4-\U0001145D\U00011660-\U000116B9\U0001183B-\U00011FFF\U00012FF1\U00012FF2"
    "\U00016D6D-\U00016FE2\U0001E5FF-\U0001E95F]]";

// What becomes of a match.
enum class Behavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

Behavior read_behavior(const Value& behavior) {
  if (behavior.string() == "Removed") return Behavior::removed;
  if (behavior.string() == "Isolated") return Behavior::isolated;
  if (behavior.string() == "MergedWithPrevious") return Behavior::merged_with_previous;
  if (behavior.string() == "MergedWithNext") return Behavior::merged_with_next;
  if (behavior.string() == "Contiguous") return Behavior::contiguous;
  behavior.refuse();
}

bool are_one_word(Behavior behavior, bool left_matches, bool right_matches) {
  switch (behavior) {
    case Behavior::merged_with_previous: return !left_matches && right_matches;
    case Behavior::merged_with_next: return left_matches && !right_matches;
    case Behavior::contiguous: return left_matches == right_matches;
    default: return false;
  }
}

PreTokenizer::Step split(const Pattern& pattern, Behavior behavior, bool is_inverted = false) {
  return [=](const Word& whole) {
    std::vector<Word> words;
    bool previous_matches = false;
    for (const Span& span : pattern.spans(whole.text)) {
      const bool matches = span.is_match != is_inverted;
      if (!words.empty() && are_one_word(behavior, previous_matches, matches)) {
        words.back().text += span.text;
      } else if (!matches || behavior != Behavior::removed) {
        words.push_back({std::string(span.text), whole.is_first && span.text.data() == whole.text.data()});
      }
      previous_matches = matches;
    }
    std::erase_if(words, [](const Word& word) { return word.text.empty(); });
    return words;
  };
}

PreTokenizer::Step rewrite(std::function<std::string(const Word&)> new_text) {
  return [=](const Word& word) { return std::vector<Word>{{new_text(word), word.is_first}}; };
}

std::vector<PreTokenizer::Step> read_byte_level(const Value& step) {
  step.ignore({"trim_offsets"});
  std::vector<PreTokenizer::Step> steps;
  if (step["add_prefix_space"].flag()) {
    steps.push_back(rewrite([](const Word& word) { return word.text.starts_with(' ') ? word.text : ' ' + word.text; }));
  }
  if (step["use_regex"].flag()) steps.push_back(split(Pattern::regex(BYTE_LEVEL_WORD), Behavior::isolated));
  steps.push_back(rewrite([](const Word& word) { return spell_bytes(word.text); }));
  return steps;
}

std::vector<PreTokenizer::Step> read_metaspace(const Value& step, bool is_rewritten) {
  const std::string marker = to_utf8(std::u32string{step["replacement"].character()});
  const Value scheme = step["prepend_scheme"];
  scheme.expect({R"("always")", R"("first")", R"("never")"});
  const bool marks_all = scheme.string() == "always";
  const bool marks_first = scheme.string() == "first";
  // `tokenizers` finds the first word by its offset in the original text, which is not tracked through a rewrite.
  if (marks_first && is_rewritten) scheme.refuse("after a step that changes the text");

  std::vector<PreTokenizer::Step> steps;
  steps.push_back(rewrite([=, space = Pattern::literal(" ")](const Word& word) {
    const std::string marked = space.replace(word.text, marker);
    const bool needs_marker = marks_all || (marks_first && word.is_first);
    return needs_marker && !marked.starts_with(marker) ? marker + marked : marked;
  }));
  if (step["split"].flag()) steps.push_back(split(Pattern::literal(marker), Behavior::merged_with_next));
  return steps;
}

PreTokenizer::Step read_split(const Value& step) {
  const std::string type = step["type"].string();
  if (type == "Split") {
    return split(Pattern::read(step["pattern"]), read_behavior(step["behavior"]), step["invert"].flag());
  }
  if (type == "Digits") {
    return split(Pattern::regex(DIGIT), step["individual_digits"].flag() ? Behavior::isolated : Behavior::contiguous);
  }
  if (type == "Punctuation") return split(Pattern::regex(PUNCTUATION), read_behavior(step["behavior"]));
  if (type == "WhitespaceSplit") return split(Pattern::regex(R"(\p{White_Space})"), Behavior::removed);
  step["type"].refuse();
}

}  // namespace

PreTokenizer::PreTokenizer(const Value& stage, const Normalizer& normalizer) {
  bool is_rewritten = !normalizer.is_empty();
  for (const Value& step : steps_of(stage, "pretokenizers")) {
    const std::string type = step["type"].string();
    if (type == "ByteLevel" || type == "Metaspace") {
      const auto parts = type == "ByteLevel" ? read_byte_level(step) : read_metaspace(step, is_rewritten);
      steps_.insert(steps_.end(), parts.begin(), parts.end());
      is_rewritten = true;
    } else {
      steps_.push_back(read_split(step));
    }
  }
}

std::vector<Word> PreTokenizer::operator()(Word whole) const {
  std::vector<Word> words{std::move(whole)};
  for (const Step& step : steps_) {
    std::vector<Word> next;
    for (const Word& word : words) std::ranges::move(step(word), std::back_inserter(next));
    words = std::move(next);
  }
  return words;
}

}  // namespace twostroke::text

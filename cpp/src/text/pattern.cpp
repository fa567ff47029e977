#include "text/pattern.h"

#include <oniguruma.h>

#include <climits>
#include <mutex>

#include "errors.h"
#include "text/unicode.h"

namespace twostroke::text {
namespace {

const OnigUChar* as_bytes(const char* text) { return reinterpret_cast<const OnigUChar*>(text); }

std::string describe(int status, OnigErrorInfo* details = nullptr) {
  OnigUChar message[ONIG_MAX_ERROR_MESSAGE_LEN];
  const int size = onig_error_code_to_str(message, status, details);
  return {message, message + size};
}

struct RegionDeleter {
  void operator()(OnigRegion* region) const { onig_region_free(region, 1); }
};

}  // namespace

Pattern Pattern::regex(std::string_view expression) { return {expression, false}; }

Pattern Pattern::literal(std::string_view text) { return {text, true}; }

Pattern Pattern::read(const Value& pattern) {
  const Value text = pattern["String"];
  return text.is_null() ? regex(pattern["Regex"].string()) : literal(text.string());
}

Pattern::Pattern(std::string_view source, bool is_literal) {
  static std::mutex compiling;  // threads may share a pattern, but not the compiler
  const std::lock_guard lock(compiling);
  OnigEncoding encoding = ONIG_ENCODING_UTF8;
  onig_initialize(&encoding, 1);  // only the first call does anything

  OnigRegex compiled = nullptr;
  OnigErrorInfo details{};
  const OnigUChar* start = as_bytes(source.data());
  OnigSyntaxType* syntax = is_literal ? ONIG_SYNTAX_ASIS : ONIG_SYNTAX_ONIGURUMA;
  const int status = onig_new(&compiled, start, start + source.size(), ONIG_OPTION_NONE, encoding, syntax, &details);
  if (status != ONIG_NORMAL) fail("the pattern ", in_quotes(source), " is invalid (", describe(status, &details), ")");
  compiled_.reset(compiled, onig_free);
}

std::vector<Span> Pattern::spans(std::string_view text) const {
  if (text.size() > INT_MAX) fail("the text has more than 2 GiB. Shorten it.");
  const std::unique_ptr<OnigRegion, RegionDeleter> region(onig_region_new());
  if (!region) throw std::bad_alloc();
  const OnigUChar* first = as_bytes(text.data());
  const OnigUChar* last = first + text.size();

  std::vector<Span> spans;
  size_t done = 0;  // where the last span ends
  size_t from = 0;  // where the search goes on
  while (!text.empty()) {
    const int status = onig_search(compiled_.get(), first, last, first + from, last, region.get(), ONIG_OPTION_NONE);
    if (status == ONIG_MISMATCH) break;
    if (status < 0) fail("the tokenizer cannot read the text: ", describe(status), ". Pass its token ids.");
    const size_t start = region->beg[0];
    const size_t end = region->end[0];
    if (end == done && !spans.empty()) {  // an empty match does not count right after another match
      if (from == text.size()) break;
      from += first_character(text.substr(from)).size;
      continue;
    }
    if (start > done) spans.push_back({text.substr(done, start - done), false});
    spans.push_back({text.substr(start, end - start), true});
    done = end;
    from = end;
  }
  if (done < text.size()) spans.push_back({text.substr(done), false});
  return spans;
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string replaced;
  for (const Span& span : spans(text)) replaced += span.is_match ? replacement : span.text;
  return replaced;
}

}  // namespace twostroke::text

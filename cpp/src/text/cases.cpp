#include "text/cases.h"

#include <algorithm>
#include <climits>

#include "errors.h"
#include "text/document.h"

namespace twostroke::text {
namespace {

constexpr int SHOWN_IDS = 4;

std::string some_ids(const Tokens& ids, int start) {
  std::string text;
  for (int index = start; index < std::min<int>(start + SHOWN_IDS, ids.size()); ++index) {
    text += join(index == start ? "" : ", ", ids[index]);
  }
  return "[" + text + "]";
}

void check_encoding(const Codec& codec, const std::string& text, const Tokens& expected) {
  const Tokens found = codec.encode(text, INT_MAX).value();
  if (found == expected) return;
  const int start = std::ranges::mismatch(found, expected).in1 - found.begin();
  fail("the text ", in_quotes(text), " gives ", some_ids(found, start), " for ", some_ids(expected, start),
       ", from place ", start);
}

void check_decoding(const Codec& codec, const Tokens& ids, bool skip_special_tokens, const std::string& expected) {
  const std::unique_ptr<TextStream> stream = codec.stream({}, {}, skip_special_tokens);
  std::string found;
  for (size_t index = 0; index < ids.size(); ++index) found += stream->push(ids[index], index + 1 == ids.size());
  if (found != expected) fail("decoding gives ", in_quotes(found), " for ", in_quotes(expected));
}

}  // namespace

void check_cases(const Codec& codec, std::string_view json) {
  Document file(json);
  bool has_encoded = false;
  bool has_decoded = false;
  for (const Value& item : file.root().items()) {
    // The library takes neither chats nor pairs.
    const Value type = item["type"];
    type.expect({R"("encode")", R"("decode")", R"("chat")"});
    if (type.string() == "encode" && item["pair"].is_null()) {
      check_encoding(codec, item["text"].string(), item["ids"].tokens());
      has_encoded = true;
    } else if (type.string() == "decode") {
      check_decoding(codec, item["ids"].tokens(), item["skip_special_tokens"].flag(), item["text"].string());
      has_decoded = true;
    }
  }
  if (!has_encoded || !has_decoded) fail("none of them ", has_encoded ? "decodes" : "encodes");
}

}  // namespace twostroke::text

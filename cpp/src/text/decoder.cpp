#include <charconv>
#include <optional>

#include "text/pattern.h"
#include "text/stages.h"
#include "text/unicode.h"

namespace twostroke::text {
namespace {

using Pieces = Decoder::Pieces;

Decoder::Step for_each_piece(std::function<std::string(std::string_view)> change) {
  return [=](Pieces pieces) {
    for (std::string& piece : pieces) piece = change(piece);
    return pieces;
  };
}

Pieces fuse(const Pieces& pieces) {
  std::string whole;
  for (const std::string& piece : pieces) whole += piece;
  return {whole};
}

Pieces decode_byte_level(const Pieces& pieces) {
  std::string bytes;
  for (const std::string& piece : pieces) bytes += spelled_bytes(piece).value_or(piece);
  return {to_utf8(to_utf32(bytes))};
}

// From a token such as <0x0A>.
std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return byte;
}

// If any of a run of bytes is invalid, all of them are replaced.
Pieces decode_byte_fallback(const Pieces& pieces) {
  Pieces decoded;
  std::string run;
  const auto end_run = [&] {
    if (first_invalid_byte(run)) {
      decoded.insert(decoded.end(), run.size(), "\uFFFD");
    } else if (!run.empty()) {
      decoded.push_back(run);
    }
    run.clear();
  };
  for (const std::string& piece : pieces) {
    if (const std::optional<char> byte = fallback_byte(piece)) {
      run += *byte;
    } else {
      end_run();
      decoded.push_back(piece);
    }
  }
  end_run();
  return decoded;
}

Decoder::Step read_metaspace_decoder(const Value& step) {
  step.ignore({"split"});
  const Value scheme = step["prepend_scheme"];
  scheme.expect({R"("always")", R"("first")", R"("never")"});
  const Pattern marker = Pattern::literal(to_utf8(std::u32string{step["replacement"].character()}));
  const std::string in_first_piece = scheme.string() == "never" ? " " : "";
  return [=](Pieces pieces) {
    for (size_t index = 0; index < pieces.size(); ++index) {
      pieces[index] = marker.replace(pieces[index], index == 0 ? in_first_piece : " ");
    }
    return pieces;
  };
}

Decoder::Step read_strip_decoder(const Value& step) {
  const std::string content = to_utf8(std::u32string{step["content"].character()});
  const int leading = step["start"].number();
  const int trailing = step["stop"].number();
  return for_each_piece([=](std::string_view piece) {
    for (int count = 0; count < leading && piece.starts_with(content); ++count) piece.remove_prefix(content.size());
    for (int count = 0; count < trailing && piece.ends_with(content); ++count) piece.remove_suffix(content.size());
    return std::string(piece);
  });
}

Decoder::Step read_decoder(const Value& step) {
  const std::string type = step["type"].string();
  if (type == "ByteFallback") return decode_byte_fallback;
  if (type == "Fuse") return fuse;
  if (type == "Metaspace") return read_metaspace_decoder(step);
  if (type == "Strip") return read_strip_decoder(step);
  if (type == "ByteLevel") {
    step.ignore({"add_prefix_space", "trim_offsets", "use_regex"});
    return decode_byte_level;
  }
  if (type == "Replace") {
    const Pattern pattern = Pattern::read(step["pattern"]);
    const std::string content = step["content"].string();
    return for_each_piece([=](std::string_view piece) { return pattern.replace(piece, content); });
  }
  step["type"].refuse();
}

}  // namespace

Decoder::Decoder(const Value& stage) : separator_(stage.is_null() ? " " : "") {
  for (const Value& step : steps_of(stage, "decoders")) steps_.push_back(read_decoder(step));
}

std::string Decoder::operator()(Pieces tokens) const {
  for (const Step& step : steps_) tokens = step(std::move(tokens));
  std::string text;
  for (size_t index = 0; index < tokens.size(); ++index) {
    if (index > 0) text += separator_;
    text += tokens[index];
  }
  return text;
}

}  // namespace twostroke::text

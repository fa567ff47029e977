#include "prompts.h"

#include <strings.h>
#include <utf8proc.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <sstream>

#include "numbers.h"

using nlohmann::json;
using twostroke::Error;
using twostroke::parse_number;
using twostroke::Prompt;
using twostroke::Token;
using twostroke::Tokens;

namespace {

constexpr std::string_view BYTE_ORDER_MARK = "\xEF\xBB\xBF";

Prompt read_prompt(std::string text, bool as_ids) {
  if (!as_ids) return text;
  std::ranges::replace_if(text, [](char each) { return each == ',' || each == '[' || each == ']'; }, ' ');
  std::istringstream words(text);
  Tokens tokens;
  for (std::string word; words >> word;) {
    const std::optional<Token> token = parse_number<Token>(word);
    if (!token) throw Error("with --token-ids a prompt is token ids, and '" + word.substr(0, 40) + "' is none.");
    tokens.push_back(*token);
  }
  return tokens;
}

Prompt from_json(const std::string& line, const std::string& place) {
  const json value = json::parse(line, nullptr, /*allow_exceptions=*/false);
  const auto is_token = [](const json& item) {
    return item.is_number_unsigned() && item.get<double>() <= std::numeric_limits<Token>::max();
  };
  if (value.is_string()) return value.get<std::string>();
  if (value.is_array() && std::all_of(value.begin(), value.end(), is_token)) return value.get<Tokens>();
  if (value.contains("messages")) throw Error(place + " is a chat, which needs Python. Use `twostroke generate`.");
  throw Error(place + " is not a JSON string or a list of token ids.");
}

std::string read_text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  file.peek();  // a folder opens, and fails only when it is read
  if (!file) throw Error("cannot read " + path.string() + ": " + std::strerror(errno) + ".");
  std::string text(std::istreambuf_iterator<char>(file), {});
  if (text.find('\0') != text.npos) throw Error(path.string() + " holds NUL bytes, as UTF-16 does. Save it as UTF-8.");
  if (text.starts_with(BYTE_ORDER_MARK)) text.erase(0, BYTE_ORDER_MARK.size());
  return text;
}

// A line ends with \n, \r\n or \r.
std::vector<std::string> lines_of(std::string_view text) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const size_t length = std::min(text.find_first_of("\r\n"), text.size());
    lines.emplace_back(text.substr(0, length));
    text.remove_prefix(length);
    if (text.starts_with('\r')) text.remove_prefix(1);
    if (text.starts_with('\n')) text.remove_prefix(1);
  }
  return lines;
}

// As Python's str.isspace has it.
bool is_space(utf8proc_int32_t character) {
  const utf8proc_property_t* kind = utf8proc_get_property(character);
  return kind->category == UTF8PROC_CATEGORY_ZS || kind->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         kind->bidi_class == UTF8PROC_BIDI_CLASS_B || kind->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

std::vector<utf8proc_int32_t> characters_of(const std::string& line, const std::string& place) {
  std::vector<utf8proc_int32_t> characters(line.size());
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(line.data());
  const auto count = utf8proc_decompose(bytes, line.size(), characters.data(), characters.size(), {});
  if (count < 0) throw Error(place + " is not UTF-8 text. Save it so.");
  characters.resize(count);
  return characters;
}

std::vector<Prompt> read_file(const std::filesystem::path& path, bool as_ids) {
  const std::string suffix = path.extension();
  const bool is_json = strcasecmp(suffix.c_str(), ".jsonl") == 0 || strcasecmp(suffix.c_str(), ".ndjson") == 0;
  std::vector<Prompt> prompts;
  int number = 0;
  for (const std::string& line : lines_of(read_text(path))) {
    ++number;
    const std::string place = "line " + std::to_string(number) + " of " + path.string();
    if (std::ranges::all_of(characters_of(line, place), is_space)) continue;
    prompts.push_back(is_json ? from_json(line, place) : read_prompt(line, as_ids));
  }
  if (prompts.empty()) throw Error(path.string() + " is empty. Give it one prompt a line.");
  return prompts;
}

}  // namespace

std::vector<Prompt> read_prompts(const Arguments& arguments) {
  std::vector<Prompt> prompts;
  for (const std::string& text : arguments.prompts) prompts.push_back(read_prompt(text, arguments.token_ids));
  if (arguments.prompts_file) {
    for (Prompt& prompt : read_file(*arguments.prompts_file, arguments.token_ids)) prompts.push_back(std::move(prompt));
  }
  if (prompts.empty()) throw Error("there is no prompt. Give one after the bundle, or use --prompts-file.");
  return prompts;
}

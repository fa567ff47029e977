#include "json.h"

#include <algorithm>

namespace twostroke {
namespace {

constexpr int MOST_LEVELS = 100;  // copying or printing a value takes stack for each
constexpr size_t LONGEST_QUOTE = 80;

bool has_more_levels(const Json& value, int levels) {
  if (!value.is_structured()) return false;
  if (levels == 0) return true;
  return std::any_of(value.begin(), value.end(), [&](const Json& item) { return has_more_levels(item, levels - 1); });
}

}  // namespace

Json read_json(const File& file) {
  try {
    Json value = Json::parse(file.read());
    if (has_more_levels(value, MOST_LEVELS)) file.refuse("it is nested too deeply");
    return value;
  } catch (const Json::exception& error) {
    file.refuse("it is not JSON in UTF-8 (" + summary(error) + ")");
  }
}

std::string brief(const Json& json) {
  const std::string text = json.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= LONGEST_QUOTE ? text : text.substr(0, LONGEST_QUOTE) + "...";
}

std::string summary(const Json::exception& error) {
  std::string_view text = error.what();
  text.remove_prefix(text.find(' ') + 1);
  return std::string(text.substr(0, text.find("; last read")));  // what follows may be any bytes
}

}  // namespace twostroke

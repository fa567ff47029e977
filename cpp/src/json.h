// It is slow to compile, so only the files that read JSON include it.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "files.h"

namespace twostroke {

using Json = nlohmann::json;

// Refuses the file if it is not JSON.
Json read_json(const File& file);

// As a message shows it: in ASCII, and cut short.
std::string brief(const Json& json);

// The cause, without the library's code for it.
std::string summary(const Json::exception& error);

// A field that may be null or absent.
template <class T>
std::optional<T> nullable(const Json& fields, const char* name) {
  const Json value = fields.value(name, Json());
  if (value.is_null()) return std::nullopt;
  return value.get<T>();
}

}  // namespace twostroke

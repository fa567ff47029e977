// It is slow to compile, so only the files that read JSON include it.
#pragma once

#include <nlohmann/json.hpp>

#include "files.h"

namespace twostroke {

using Json = nlohmann::json;

// Refuses the file if it is not JSON.
Json read_json(const File& file);

// The cause, without the library's code for it.
std::string summary(const Json::exception& error);

}  // namespace twostroke

// Builds the messages of errors.
#pragma once

#include <cstdint>
#include <filesystem>
#include <locale>
#include <sstream>
#include <string>
#include <type_traits>

#include "twostroke/twostroke.h"

namespace twostroke {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  const auto write = [&]<class Part>(const Part& part) {
    if constexpr (std::is_same_v<Part, std::filesystem::path>) {
      text << part.native();  // a stream would quote it
    } else {
      text << part;
    }
  };
  (write(parts), ...);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(join(parts...));
}

// As in 1,024.
inline std::string grouped(uint64_t count) {
  std::string digits = std::to_string(count);
  for (auto place = std::ssize(digits) - 3; place > 0; place -= 3) digits.insert(place, 1, ',');
  return digits;
}

}  // namespace twostroke

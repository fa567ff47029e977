// Compares a codec with what the model's transformers tokenizer gave at export. See twostroke/text/cases.py.
#pragma once

#include <string_view>

#include "text/codec.h"

namespace twostroke::text {

// Fails with a clause that names the first case in which the codec differs.
void check_cases(const Codec& codec, std::string_view json);

}  // namespace twostroke::text

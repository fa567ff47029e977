// The twin of `_keep_unpacked` in twostroke/runtime/backends/onnxruntime/weights.py.
#pragma once

#include <string>
#include <string_view>

namespace twostroke {

// The model, changed so that a tied head packs no second copy of its embedding: that tensor becomes an input too, and
// inputs are never packed.
std::string with_tied_head_unpacked(std::string_view model);

}  // namespace twostroke

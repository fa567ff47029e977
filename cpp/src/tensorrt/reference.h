// What torch answered, from a bundle's reference.npz.
#pragma once

#include <cstdint>
#include <vector>

#include "files.h"

namespace twostroke::tensorrt {

// One teacher-forced sequence.
struct Case {
  std::vector<int32_t> token_ids;      // [tokens]
  std::vector<int32_t> position_ids;   // [tokens]
  std::vector<int32_t> logit_indices;  // [rows] the tokens whose logits are compared, ascending
  std::vector<float> logits;           // [rows, vocab]
};

std::vector<Case> read_reference(const File& file, int vocab_size);

}  // namespace twostroke::tensorrt

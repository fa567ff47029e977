// Whatever a GPU is to run is first checked, as twostroke/checker does it. Each raises if its check fails.
#pragma once

#include <vector>

#include "tensorrt/decoder.h"
#include "tensorrt/folder.h"
#include "tensorrt/reference.h"

namespace twostroke::tensorrt {

// The engines' logits against torch's.
void check_logits(Loaded& loaded, const CheckPlan& plan, const std::vector<Case>& cases);

// The GPU's sampler against the host's.
void check_token_choice(Loaded& loaded);

}  // namespace twostroke::tensorrt

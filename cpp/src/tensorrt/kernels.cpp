#include "tensorrt/kernels.h"

#include "tensorrt/device.h"
#include "tensorrt/shared_library.h"

namespace twostroke::tensorrt {

Kernels load_kernels(const Folder::KernelLibrary& shipped) {
  const char* const remedy = "Build the engines again, on a system like this one.";
  const SharedLibrary library(memory_file(shipped.content), shipped.path, remedy);
  return {{.attention = FUNCTION_IN(library, twostroke_attention),
           .attention_workspace = FUNCTION_IN(library, twostroke_attention_workspace),
           .experts = FUNCTION_IN(library, twostroke_experts),
           .experts_workspace = FUNCTION_IN(library, twostroke_experts_workspace),
           .causal_conv = FUNCTION_IN(library, twostroke_causal_conv),
           .gated_delta = FUNCTION_IN(library, twostroke_gated_delta),
           .error = FUNCTION_IN(library, twostroke_error),
           .copy = copy_on_device},
          FUNCTION_IN(library, twostroke_bias),
          FUNCTION_IN(library, twostroke_sample),
          FUNCTION_IN(library, twostroke_sample_workspace)};
}

}  // namespace twostroke::tensorrt

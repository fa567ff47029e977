// Opens a folder from `twostroke build -o`, which twostroke/cpu_kernels/shipping.py writes and also reads.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "bundle.h"

namespace twostroke {

struct ShippedKernels {
  std::string library;  // a path to the bytes that were checked, whatever befalls the folder
  std::string graph;    // the bundle's, rewritten to call them
};

// The fastest build that this machine can run, and on which it gives the known answers. `warn` hears why a faster one
// was passed over. `before_fork` is called if the known answers must run.
ShippedKernels shipped_kernels(const Bundle& bundle, const std::filesystem::path& folder,
                               const std::function<void(const std::string&)>& warn,
                               const std::function<void()>& before_fork);

}  // namespace twostroke

// The shipped kernels' functions.
#pragma once

#include "plugins/cpp/operation.h"
#include "tensorrt/folder.h"

namespace twostroke::tensorrt {

struct Kernels : plugins::Kernels {
  decltype(&twostroke_bias) bias;
  decltype(&twostroke_sample) sample;
  decltype(&twostroke_sample_workspace) sample_workspace;
};

Kernels load_kernels(const Folder::KernelLibrary& library);

}  // namespace twostroke::tensorrt

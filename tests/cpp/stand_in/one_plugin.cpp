// Runs one plugin on a test's own arrays.
#include <cstring>
#include <string>

#include "plugin_layer.h"
#include "plugins/cpp/plugin.h"

using namespace nvinfer1;

namespace {

struct LastMessage final : ILogger {
  void log(Severity, const char* message) noexcept override { text = message; }
  std::string text;
};

int copy(void* to, const void* from, size_t bytes, cudaStream_t) {
  std::memcpy(to, from, bytes);
  return 0;
}

}  // namespace

// `tensors` has the inputs, and then the outputs. It gives what went wrong, or null.
extern "C" const char* run_plugin(const char* name, double (*attribute)(const char*), const stand_in::Tensor* tensors,
                                  int input_count) {
  static LastMessage logger;
  twostroke::plugins::Creators creators(twostroke::plugins::linked_kernels(copy), logger);
  for (IPluginCreatorV3One* creator : creators.all()) {
    if (std::strcmp(creator->getPluginName(), name)) continue;
    stand_in::PluginLayer layer(*creator, [&](const PluginField& field) { return attribute(field.name); });
    bool fits = true;
    const auto output = [&](int index, const stand_in::Tensor& described) {
      const stand_in::Tensor& given = tensors[input_count + index];
      fits &= given.type == described.type && !std::memcmp(given.dims.d, described.dims.d, sizeof given.dims.d);
      return given.data;
    };
    if (layer.run({tensors, tensors + input_count}, output, nullptr)) return logger.text.c_str();
    return fits ? nullptr : "an output has another type or shape";
  }
  return "there is no such plugin";
}

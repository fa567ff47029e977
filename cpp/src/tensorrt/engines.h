// TensorRT: its runtime with our plugins, the deserialized engines, and their execution contexts.
#pragma once

#include <NvInferRuntime.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "errors.h"
#include "plugins/cpp/plugin.h"
#include "tensorrt/device.h"
#include "tensorrt/folder.h"

namespace twostroke::tensorrt {

// As the Python package gives its name and version. This opens the library.
std::string tensorrt_version();

// TensorRT reports a failure as false or null, and gives the reason only to its logger.
class Logger final : public nvinfer1::ILogger {
 public:
  // It is never freed: TensorRT keeps its first runtime's logger until its last runtime is gone.
  static Logger& shared();

  void log(Severity severity, const char* message) noexcept override;

  template <class... Parts>
  void require(bool succeeded, const Parts&... action) {
    if (!succeeded) raise(join(action...));
    take_errors();  // or they would be blamed for a later failure
  }

 private:
  std::vector<std::string> take_errors();
  [[noreturn]] void raise(const std::string& action);

  std::mutex mutex_;  // TensorRT logs from threads of its own
  std::vector<std::string> errors_;
};

struct Binding {
  void* address;
  nvinfer1::DataType type;
  std::vector<int64_t> shape;  // of an input

  bool operator==(const Binding&) const = default;
};

using Bindings = std::map<std::string, Binding, std::less<>>;  // by name. An engine need not take them all.

// Changing a context spoils a CUDA graph that was captured from it, so each graph needs a context of its own.
class Context {
 public:
  void bind(const Bindings& bindings);
  void enqueue();

 private:
  friend class Engines;
  Context(const Device& device, Logger& logger, nvinfer1::ICudaEngine& engine, bool is_for_decoding);

  const Device& device_;
  Logger& logger_;
  nvinfer1::ICudaEngine& engine_;
#ifdef TRT_MAJOR_RTX
  std::unique_ptr<nvinfer1::IRuntimeConfig> config_;  // it must outlive the context
#endif
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  Bindings bound_;  // what it was last told
};

class Engines {
 public:
  Engines(const Device& device, const Folder& folder, const plugins::Kernels& kernels);

  // All contexts share one scratch buffer, since they share one stream.
  Context new_context(bool is_for_decoding);

 private:
  const Device& device_;
  Logger& logger_ = Logger::shared();
  plugins::Creators creators_;
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::vector<std::unique_ptr<nvinfer1::ICudaEngine>> engines_;
  int64_t scratch_bytes_ = 0;
  Memory scratch_;
};

}  // namespace twostroke::tensorrt

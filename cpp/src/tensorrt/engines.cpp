#include "tensorrt/engines.h"

#include <cstring>
#include <utility>

#include "mapping.h"
#include "tensorrt/shared_library.h"

namespace twostroke::tensorrt {
namespace {

#ifdef TRT_MAJOR_RTX
constexpr char PACKAGE[] = "tensorrt_rtx";
constexpr char LIBRARY[] = "libtensorrt_rtx.so.";
#else
constexpr char PACKAGE[] = "tensorrt";
constexpr char LIBRARY[] = "libnvinfer.so.";
#endif

constexpr size_t MOST_ERRORS = 3;  // in a message

SharedLibrary open_library() {
  return {join(LIBRARY, NV_TENSORRT_MAJOR), "TensorRT", "Put the folder of its libraries on LD_LIBRARY_PATH."};
}

nvinfer1::Dims to_dims(const std::vector<int64_t>& shape) {
  if (shape.size() > nvinfer1::Dims::MAX_DIMS) fail("a state tensor has too many axes. Export the model again.");
  nvinfer1::Dims dims{};
  dims.nbDims = shape.size();
  std::ranges::copy(shape, dims.d);
  return dims;
}

}  // namespace

std::string tensorrt_version() {
  const SharedLibrary library = open_library();
  const int major = FUNCTION_IN(library, getInferLibMajorVersion)();
  const int minor = FUNCTION_IN(library, getInferLibMinorVersion)();
  const int patch = FUNCTION_IN(library, getInferLibPatchVersion)();
  const int build = FUNCTION_IN(library, getInferLibBuildVersion)();
  return join(PACKAGE, " ", major, ".", minor, ".", patch, ".", build);
}

Logger& Logger::shared() {
  static Logger* const only = new Logger;
  return *only;
}

void Logger::log(Severity severity, const char* message) noexcept {
  if (severity > Severity::kERROR) return;
  const std::lock_guard lock(mutex_);
  if (errors_.size() == MOST_ERRORS) errors_.erase(errors_.begin());
  errors_.push_back(message);
}

std::vector<std::string> Logger::take_errors() {
  const std::lock_guard lock(mutex_);
  return std::exchange(errors_, {});
}

void Logger::raise(const std::string& action) {
  std::string reasons;
  for (const std::string& error : take_errors()) reasons += " " + error;
  reasons.erase(reasons.find_last_not_of(". \n") + 1);
  if (strcasestr(reasons.c_str(), "out of memory") || strcasestr(reasons.c_str(), "OutOfMemory")) fail_out_of_memory();
  fail("TensorRT could not ", action, reasons.empty() ? "" : ":", reasons, ".");
}

Context::Context(const Device& device, Logger& logger, nvinfer1::ICudaEngine& engine,
                 [[maybe_unused]] bool is_for_decoding)
    : device_(device), logger_(logger), engine_(engine) {
  const auto strategy = nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED;
#ifdef TRT_MAJOR_RTX
  config_.reset(engine.createRuntimeConfig());
  logger.require(config_ != nullptr, "create a runtime config");
  config_->setExecutionContextAllocationStrategy(strategy);
  // RTX would specialise its kernels for a shape in the background, after the graph had captured others.
  const auto eager = nvinfer1::DynamicShapesKernelSpecializationStrategy::kEAGER;
  if (is_for_decoding) config_->setDynamicShapesKernelSpecializationStrategy(eager);
  context_.reset(engine.createExecutionContext(config_.get()));
#else
  context_.reset(engine.createExecutionContext(strategy));
#endif
  logger.require(context_ != nullptr, "create an execution context");
}

void Context::bind(const Bindings& bindings) {
  for (int index = 0; index < engine_.getNbIOTensors(); ++index) {
    const char* const name = engine_.getIOTensorName(index);
    logger_.require(name != nullptr, "name a tensor");
    const auto given = bindings.find(name);
    if (given == bindings.end() || given->second.type != engine_.getTensorDataType(name)) {
      fail("an engine's tensor ", name, " is not one of the bundle's. Build the engines again.");
    }
    const Binding& binding = given->second;
    Binding& bound = bound_[given->first];
    if (bound == binding) continue;
    if (engine_.getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT) {
      logger_.require(context_->setInputShape(name, to_dims(binding.shape)), "give ", name, " its shape");
    }
    logger_.require(context_->setTensorAddress(name, binding.address), "bind ", name);
    bound = binding;
  }
}

void Context::enqueue() { logger_.require(context_->enqueueV3(device_.stream()), "run its engine"); }

Engines::Engines(const Device& device, const Folder& folder, const plugins::Kernels& kernels)
    : device_(device), creators_(kernels, logger_) {
  const auto create_runtime = FUNCTION_IN(open_library(), createInferRuntime_INTERNAL);
  nvinfer1::ILogger* const logger = &logger_;
  runtime_.reset(static_cast<nvinfer1::IRuntime*>(create_runtime(logger, NV_TENSORRT_VERSION)));
  logger_.require(runtime_ != nullptr, "start");
  // The runtime's own registry, and not the process's, so that each model calls its own folder's kernels.
  logger_.require(creators_.register_with(runtime_->getPluginRegistry()), "register the plugins");

  for (const File& file : folder.engines()) {
    const Mapping content = Mapping::of(file);  // so that the weights take only the host's page cache
    const auto& engine = engines_.emplace_back(runtime_->deserializeCudaEngine(content.as<char>(), file.size()));
    file.check_not_written();
    logger_.require(engine != nullptr, "load ", file.path());
    scratch_bytes_ = std::max(scratch_bytes_, engine->getDeviceMemorySizeV2());
  }
  scratch_ = device.allocate(scratch_bytes_);
}

Context Engines::new_context(bool is_for_decoding) {
  Context made(device_, logger_, is_for_decoding ? *engines_.back() : *engines_.front(), is_for_decoding);
  const bool is_shared = engines_.size() == 1;
  if (is_for_decoding && is_shared) {
    logger_.require(made.context_->setOptimizationProfileAsync(1, device_.stream()), "choose a profile");
  }
  made.context_->setDeviceMemoryV2(scratch_.get(), scratch_bytes_);
  return made;
}

}  // namespace twostroke::tensorrt

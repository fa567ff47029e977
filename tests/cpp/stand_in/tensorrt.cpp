// libnvinfer.so: TensorRT's runtime, behind NVIDIA's own interfaces.
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "graph.h"
#include "stand_in.h"
#include "unused.h"

using namespace nvinfer1;
using namespace stand_in;

namespace {

constexpr int64_t SCRATCH_BYTES = 4096;

bool verdict(ILogger& logger, bool passed, const std::string& reason) {
  expect_context();
  if (!passed) logger.log(ILogger::Severity::kERROR, reason.c_str());
  return passed;
}

// What the caller holds: it passes every call on to its implementation.
template <class Interface, class Implementation>
struct Handle : Interface {
  template <class... Arguments>
  explicit Handle(Arguments&&... arguments) : implementation(std::forward<Arguments>(arguments)...) {
    this->mImpl = &implementation;
  }

  Implementation implementation;
};

class Context : public UnusedVExecutionContext {
 public:
  Context(Graph& graph, ILogger& logger, int& siblings) : graph_(graph), logger_(logger), siblings_(++siblings) {}

  ~Context() override {
    expect_idle("a context was destroyed");
    ++*changes_;
    --siblings_;
  }

  void setDeviceMemoryV2(void* memory, int64_t size) noexcept override {
    expect(size >= SCRATCH_BYTES, "the scratch memory is too small");
    scratch_ = memory;
    ++*changes_;
  }

  bool setOptimizationProfileAsync(int32_t profile, cudaStream_t stream) noexcept override {
    submit(stream, [] {});
    profile_ = profile;
    shapes_.clear();
    ++*changes_;
    return verdict(logger_, !graph_.bound(profile, "input_ids", "most").empty(), "There is no such profile.");
  }

  bool setInputShape(const char* name, const Dims& dims) noexcept override {
    const Shape& shape = shapes_[name] = Shape(dims.d, dims.d + dims.nbDims);
    ++*changes_;
    const bool fits = std::ranges::equal(graph_.bound(profile_, name, "least"), shape, std::less_equal()) &&
                      std::ranges::equal(shape, graph_.bound(profile_, name, "most"), std::less_equal());
    return verdict(logger_, fits, "It is outside the profile.");
  }

  bool setTensorAddress(const char* name, void* address) noexcept override {
    addresses_[name] = address;
    ++*changes_;
    return verdict(logger_, address && reinterpret_cast<uintptr_t>(address) % 256 == 0, "It is not aligned.");
  }

  bool enqueueV3(cudaStream_t stream) noexcept override {
    for (const Port& port : graph_.ports()) {
      expect(addresses_.contains(port.name), port.name + " has no address");
      expect(shapes_.contains(port.name) == port.is_input, port.name + " must have a shape, if it is an input");
    }
    const Shape most_tokens = graph_.bound(profile_, "input_ids", "most");
    const bool is_for_decoding = most_tokens == graph_.bound(profile_, "cached_lengths", "most");
    const bool decodes = shapes_.at("input_ids") == shapes_.at("cached_lengths");
    expect(!is_for_decoding || decodes, "a prompt went to the decode profile");
    expect(!is_capturing() || is_for_decoding, "a graph was captured from the prefill profile");
    expect(!is_capturing() || warm_at_ == *changes_, "a capture needs one enqueue before it, with the same shapes");
    warm_at_ = *changes_;
    const long enqueues = count("enqueues");
    if (!verdict(logger_, !has_fault("enqueue " + std::to_string(enqueues)), "A layer failed.")) return false;

    submit(stream, [this, stream, changes = changes_, then = *changes_] {
      expect(*changes == then, "a context was changed after its work was enqueued or captured");
      expect_on_device(scratch_, SCRATCH_BYTES);
      graph_.run(shapes_, addresses_, stream);
    });
    return true;
  }

 private:
  Graph& graph_;
  ILogger& logger_;
  int& siblings_;
  int profile_ = 0;
  void* scratch_ = nullptr;
  std::map<std::string, Shape> shapes_;
  std::map<std::string, void*> addresses_;
  const std::shared_ptr<int> changes_ = std::make_shared<int>();
  int warm_at_ = -1;
};

class Engine : public UnusedVCudaEngine {
 public:
  Engine(std::unique_ptr<Graph> graph, ILogger& logger, int& siblings)
      : graph_(std::move(graph)), logger_(logger), siblings_(++siblings) {}

  ~Engine() override {
    expect_context();
    expect(!contexts_, "an engine was destroyed before its contexts");
    --siblings_;
  }

  int64_t getDeviceMemorySizeV2() const noexcept override { return SCRATCH_BYTES; }
  int32_t getNbIOTensors() const noexcept override { return graph_->ports().size(); }
  const char* getIOTensorName(int32_t index) const noexcept override { return graph_->ports().at(index).name.c_str(); }
  DataType getTensorDataType(const char* name) const noexcept override { return port(name).type; }

  TensorIOMode getTensorIOMode(const char* name) const noexcept override {
    return port(name).is_input ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT;
  }

  IExecutionContext* createExecutionContext(ExecutionContextAllocationStrategy strategy) noexcept override {
    expect(strategy == ExecutionContextAllocationStrategy::kUSER_MANAGED, "a context took scratch memory of its own");
    expect(!is_capturing(), "a context was made during a capture");
    count("allocations");
    if (!verdict(logger_, !has_fault("no context"), "Error Code 2: OutOfMemory")) return nullptr;
    return new Handle<IExecutionContext, Context>(*graph_, logger_, contexts_);
  }

 private:
  const Port& port(const char* name) const { return *std::ranges::find(graph_->ports(), name, &Port::name); }

  const std::unique_ptr<Graph> graph_;
  ILogger& logger_;
  int& siblings_;
  int contexts_ = 0;
};

struct Registry : UnusedIPluginRegistry {
  bool registerCreator(IPluginCreatorInterface& creator, const char* space) noexcept override {
    expect(!std::strcmp(creator.getInterfaceInfo().kind, "PLUGIN CREATOR_V3ONE"), "that is another kind of creator");
    creators.push_back(static_cast<IPluginCreatorV3One*>(&creator));
    return !std::strcmp(space, "twostroke");
  }

  std::vector<IPluginCreatorV3One*> creators;
};

class Runtime : public UnusedVRuntime {
 public:
  explicit Runtime(ILogger& logger) : logger_(logger) { count("live runtimes"); }

  ~Runtime() override {
    expect(!engines_, "a runtime was destroyed before its engines");
    count("live runtimes", -1);
  }

  IPluginRegistry& getPluginRegistry() noexcept override { return registry_; }

  ICudaEngine* deserializeCudaEngine(const void* content, size_t size) noexcept override {
    expect_context();
    try {
      auto graph = std::make_unique<Graph>(content, size, registry_.creators);
      return new Handle<ICudaEngine, Engine>(std::move(graph), logger_, engines_);
    } catch (const std::exception& error) {
      verdict(logger_, false, error.what());
      return nullptr;
    }
  }

 private:
  ILogger& logger_;
  Registry registry_;
  int engines_ = 0;
};

}  // namespace

int32_t getInferLibMajorVersion() noexcept { return NV_TENSORRT_MAJOR; }
int32_t getInferLibMinorVersion() noexcept { return 99; }
int32_t getInferLibPatchVersion() noexcept { return 2; }
int32_t getInferLibBuildVersion() noexcept { return 3; }

void* createInferRuntime_INTERNAL(void* logger, int32_t version) noexcept {
  expect_context();
  expect(version == NV_TENSORRT_VERSION, "that is not the headers' version");
  static void* const first_logger = logger;
  expect(logger == first_logger, "TensorRT goes on logging to the first runtime's logger");
  return static_cast<IRuntime*>(new Handle<IRuntime, Runtime>(*static_cast<ILogger*>(logger)));
}

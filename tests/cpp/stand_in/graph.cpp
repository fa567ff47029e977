#include "graph.h"

#include <onnxruntime_cxx_api.h>

#include <cstring>
#include <deque>
#include <iterator>
#include <sstream>

#include "plugin_layer.h"
#include "stand_in.h"

using nvinfer1::DataType;

namespace stand_in {
namespace {

const std::map<ONNXTensorElementDataType, DataType> TYPES = {{ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, DataType::kFLOAT},
                                                             {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, DataType::kHALF},
                                                             {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, DataType::kINT32}};
cudaStream_t current_stream;

struct Node {
  Node(nvinfer1::IPluginCreatorV3One& creator, Ort::ConstKernelInfo info)
      : layer(creator, [&](const nvinfer1::PluginField& field) -> double {
          if (field.type == nvinfer1::PluginFieldType::kFLOAT32) return info.GetAttribute<float>(field.name);
          return info.GetAttribute<int64_t>(field.name);
        }) {}

  void Compute(OrtKernelContext* given) {
    const Ort::KernelContext context(given);
    std::vector<Tensor> inputs(context.GetInputCount());
    for (size_t index = 0; index < inputs.size(); ++index) {
      const Ort::ConstValue value = context.GetInput(index);
      const Shape shape = value.GetTensorTypeAndShapeInfo().GetShape();
      inputs[index].type = TYPES.at(value.GetTensorTypeAndShapeInfo().GetElementType());
      inputs[index].dims.nbDims = shape.size();
      std::ranges::copy(shape, inputs[index].dims.d);
      inputs[index].data = const_cast<void*>(value.GetTensorRawData());
    }
    const auto output = [&](int index, const Tensor& described) {
      return context.GetOutput(index, described.dims.d, described.dims.nbDims).GetTensorMutableRawData();
    };
    expect(!layer.run(inputs, output, current_stream), "a plugin's enqueue failed");
  }

  PluginLayer layer;
};

// Any number of inputs and outputs, of any types.
struct Operator : Ort::CustomOpBase<Operator, Node> {
  explicit Operator(nvinfer1::IPluginCreatorV3One& creator) : creator(creator) {}

  void* CreateKernel(const OrtApi&, const OrtKernelInfo* info) const {
    return new Node(creator, Ort::ConstKernelInfo(info));
  }
  const char* GetName() const { return creator.getPluginName(); }
  size_t GetInputTypeCount() const { return 1; }
  size_t GetOutputTypeCount() const { return 1; }
  auto GetInputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
  auto GetOutputType(size_t) const { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
  auto GetInputCharacteristic(size_t) const { return INPUT_OUTPUT_VARIADIC; }
  auto GetOutputCharacteristic(size_t) const { return INPUT_OUTPUT_VARIADIC; }
  bool GetVariadicInputHomogeneity() const { return false; }
  bool GetVariadicOutputHomogeneity() const { return false; }

  nvinfer1::IPluginCreatorV3One& creator;
};

Ort::Value on_device(void* address, DataType type, const Shape& shape) {
  size_t bytes = type == DataType::kHALF ? 2 : 4;
  for (const int64_t size : shape) bytes *= size;
  expect_on_device(address, bytes);
  const auto onnx_type = std::ranges::find(TYPES, type, [](const auto& each) { return each.second; })->first;
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(memory, address, bytes, shape.data(), shape.size(), onnx_type);
}

}  // namespace

struct Graph::Session {
  Ort::Env environment{ORT_LOGGING_LEVEL_FATAL};
  std::deque<Operator> operators;
  Ort::CustomOpDomain domain{"twostroke"};
  Ort::Session session{nullptr};
};

Graph::Graph(const void* content, size_t size, const std::vector<nvinfer1::IPluginCreatorV3One*>& creators)
    : session_(new Session) {
  for (nvinfer1::IPluginCreatorV3One* creator : creators) {
    session_->domain.Add(&session_->operators.emplace_back(*creator));
  }
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1).SetGraphOptimizationLevel(ORT_DISABLE_ALL).DisableCpuMemArena().Add(session_->domain);
  const Ort::Session& session = session_->session = Ort::Session(session_->environment, content, size, options);

  const auto type_of = [](const Ort::TypeInfo& info) {
    return TYPES.at(info.GetTensorTypeAndShapeInfo().GetElementType());
  };
  for (size_t index = 0; const std::string& name : session.GetInputNames()) {
    ports_.push_back({name, true, type_of(session.GetInputTypeInfo(index++))});
  }
  for (size_t index = 0; const std::string& name : session.GetOutputNames()) {
    ports_.push_back({name, false, type_of(session.GetOutputTypeInfo(index++))});
  }
}

Graph::~Graph() = default;

Shape Graph::bound(int profile, const std::string& input, const char* which) const {
  const std::string key = std::to_string(profile) + " " + input + " " + which;
  const Ort::ModelMetadata metadata = session_->session.GetModelMetadata();
  const auto text = metadata.LookupCustomMetadataMapAllocated(key.c_str(), Ort::AllocatorWithDefaultOptions());
  std::istringstream sizes(text ? text.get() : "");
  return {std::istream_iterator<int64_t>(sizes), {}};
}

void Graph::run(const std::map<std::string, Shape>& shapes, const std::map<std::string, void*>& addresses,
                cudaStream_t stream) {
  current_stream = stream;
  Ort::IoBinding binding(session_->session);
  for (const auto& [name, is_input, type] : ports_) {
    if (is_input) {
      binding.BindInput(name.c_str(), on_device(addresses.at(name), type, shapes.at(name)));
    } else if (name.starts_with("present")) {
      const Shape& past = shapes.at("past" + name.substr(std::strlen("present")));
      binding.BindOutput(name.c_str(), on_device(addresses.at(name), type, past));
    } else {
      binding.BindOutput(name.c_str(), Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));
    }
  }
  session_->session.Run(Ort::RunOptions(), binding);

  const std::vector<std::string> names = binding.GetOutputNames();
  for (size_t index = 0; const Ort::Value& value : binding.GetOutputValues()) {
    void* const address = addresses.at(names[index++]);
    expect_on_device(address, value.GetTensorSizeInBytes());
    std::memmove(address, value.GetTensorRawData(), value.GetTensorSizeInBytes());
  }
}

}  // namespace stand_in

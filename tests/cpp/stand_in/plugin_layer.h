// Calls a plugin as TensorRT does: made for the builder, serialized, made again, and attached to a context.
#pragma once

#include <NvInferRuntime.h>

#include <functional>
#include <memory>
#include <vector>

namespace stand_in {

struct Tensor {
  nvinfer1::DataType type;
  nvinfer1::Dims dims;
  void* data;
};

class PluginLayer {
 public:
  using Attribute = std::function<double(const nvinfer1::PluginField&)>;
  using Output = std::function<void*(int index, const Tensor& described)>;  // gives its address

  PluginLayer(nvinfer1::IPluginCreatorV3One& creator, const Attribute& attribute);

  // What the plugin's `enqueue` returns.
  int run(const std::vector<Tensor>& inputs, const Output& output, cudaStream_t stream);

 private:
  std::unique_ptr<nvinfer1::IPluginV3> built_;
  std::unique_ptr<nvinfer1::IPluginV3> attached_;
};

}  // namespace stand_in

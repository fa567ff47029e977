#include "plugin_layer.h"

#include <bit>
#include <deque>

#include "stand_in.h"

using namespace nvinfer1;

namespace stand_in {
namespace {

// Our plugins only pass sizes on, so these two have no implementation.
struct Size : IDimensionExpr {
  int64_t value;
};

struct ExprBuilder : IExprBuilder {};

DynamicPluginTensorDesc describe(const Tensor& tensor) {
  DynamicPluginTensorDesc described{};
  described.desc = {tensor.dims, tensor.type, TensorFormat::kLINEAR, 1};
  described.min = described.opt = described.max = tensor.dims;
  return described;
}

std::vector<Tensor> describe_outputs(IPluginV3OneBuild& build, const std::vector<Tensor>& inputs) {
  std::deque<Size> sizes;
  std::vector<DimsExprs> input_shapes(inputs.size());
  std::vector<DataType> input_types;
  for (size_t index = 0; index < inputs.size(); ++index) {
    input_types.push_back(inputs[index].type);
    input_shapes[index].nbDims = inputs[index].dims.nbDims;
    for (int axis = 0; axis < inputs[index].dims.nbDims; ++axis) {
      sizes.emplace_back().value = inputs[index].dims.d[axis];
      input_shapes[index].d[axis] = &sizes.back();
    }
  }

  const int count = build.getNbOutputs();
  std::vector<DimsExprs> shapes(count);
  std::vector<DataType> types(count);
  ExprBuilder builder;
  expect(!build.getOutputDataTypes(types.data(), count, input_types.data(), inputs.size()), "no output types");
  expect(!build.getOutputShapes(input_shapes.data(), inputs.size(), nullptr, 0, shapes.data(), count, builder),
         "no output shapes");
  std::vector<Tensor> outputs(count);
  for (int index = 0; index < count; ++index) {
    outputs[index].type = types[index];
    outputs[index].dims.nbDims = shapes[index].nbDims;
    for (int axis = 0; axis < shapes[index].nbDims; ++axis) {
      outputs[index].dims.d[axis] = static_cast<const Size*>(shapes[index].d[axis])->value;
    }
  }
  return outputs;
}

IPluginV3OneRuntime& runtime_of(IPluginV3& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

}  // namespace

PluginLayer::PluginLayer(IPluginCreatorV3One& creator, const Attribute& attribute) {
  const PluginFieldCollection& names = *creator.getFieldNames();
  std::vector<PluginField> fields(names.fields, names.fields + names.nbFields);
  std::deque<int32_t> values;
  for (PluginField& field : fields) {
    const double value = attribute(field);
    const bool is_float = field.type == PluginFieldType::kFLOAT32;
    field.data = &values.emplace_back(is_float ? std::bit_cast<int32_t>(float(value)) : int32_t(value));
  }
  const PluginFieldCollection given{names.nbFields, fields.data()};
  built_.reset(creator.createPlugin("", &given, TensorRTPhase::kBUILD));
  expect(built_ != nullptr, "a creator made no plugin for the builder");

  const PluginFieldCollection* const serialized = runtime_of(*built_).getFieldsToSerialize();
  const std::unique_ptr<IPluginV3> loaded(creator.createPlugin("", serialized, TensorRTPhase::kRUNTIME));
  expect(loaded != nullptr, "a creator made no plugin for the runtime");
  attached_.reset(runtime_of(*loaded).attachToContext(nullptr));
}

int PluginLayer::run(const std::vector<Tensor>& inputs, const Output& output, cudaStream_t stream) {
  auto& build = *static_cast<IPluginV3OneBuild*>(built_->getCapabilityInterface(PluginCapabilityType::kBUILD));
  std::vector<Tensor> tensors = inputs;
  for (Tensor& made : describe_outputs(build, inputs)) {
    made.data = output(tensors.size() - inputs.size(), made);
    tensors.push_back(made);
  }

  std::vector<DynamicPluginTensorDesc> ranges;
  std::vector<PluginTensorDesc> described;
  std::vector<void*> addresses;
  for (const Tensor& tensor : tensors) {
    described.push_back(ranges.emplace_back(describe(tensor)).desc);
    addresses.push_back(tensor.data);
  }
  const int ins = inputs.size();
  const int outs = tensors.size() - ins;
  for (int position = 0; position < ins + outs; ++position) {
    expect(build.supportsFormatCombination(position, ranges.data(), ins, outs), "a plugin refused a tensor's type");
  }
  std::vector<unsigned char> workspace(build.getWorkspaceSize(ranges.data(), ins, &ranges[ins], outs), 0xFF);

  IPluginV3OneRuntime& runtime = runtime_of(*attached_);
  expect(!runtime.onShapeChange(described.data(), ins, &described[ins], outs), "a plugin refused its shapes");
  return runtime.enqueue(described.data(), &described[ins], addresses.data(), &addresses[ins], workspace.data(),
                         stream);
}

}  // namespace stand_in

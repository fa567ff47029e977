// Our operations as TensorRT plugins. python_shell.py is its twin: the same names and fields, so either loads an engine
// that the other built. It links no TensorRT library, and so fits TensorRT and TensorRT-RTX.
#pragma once

#include <cstdio>
#include <cstring>
#include <new>

#include "attention.h"
#include "experts.h"
#include "recurrent.h"

namespace twostroke::plugins {

using namespace nvinfer1;

inline constexpr char kNamespace[] = "twostroke";
inline constexpr char kVersion[] = "1";

struct Services {
    Kernels kernels;
    ILogger& logger;  // is told why an enqueue failed
};

// An operation, and the description of its attributes, which points into it.
template <class Operation>
struct Described {
    const Operation operation;
    const decltype(operation.fields()) fields = operation.fields();
    const PluginFieldCollection collection{static_cast<int32_t>(fields.size()), fields.data()};
};

inline int32_t kernel_dtype(DataType type) {
    if (type == DataType::kFLOAT) return TWOSTROKE_FP32;
    if (type == DataType::kHALF) return TWOSTROKE_FP16;
    return type == DataType::kBF16 ? TWOSTROKE_BF16 : -1;
}

template <class Operation>
class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
   public:
    Plugin(const Services& services, const Operation& operation, TensorRTPhase phase)
        : services_{services}, own_{operation}, phase_{phase} {}

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }
    IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(services_, own_.operation, phase_); }
    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
    const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &own_.collection; }
    const char* getPluginName() const noexcept override { return Operation::kName; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kNamespace; }
    int32_t getNbOutputs() const noexcept override { return own_.operation.output_count(); }

    // The kernels keep no state.
    int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                            int32_t) noexcept override {
        return 0;
    }
    int32_t onShapeChange(const PluginTensorDesc*, int32_t, const PluginTensorDesc*, int32_t) noexcept override {
        return 0;
    }

    int32_t getOutputDataTypes(DataType* outputs, int32_t count, const DataType* inputs,
                               int32_t) const noexcept override {
        for (int32_t i = 0; i < count; ++i) outputs[i] = output_type(i, inputs[0]);
        return 0;
    }

    int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t, DimsExprs* outputs,
                            int32_t, IExprBuilder&) noexcept override {
        if (input_count != own_.operation.input_count()) return -1;
        own_.operation.output_shapes(inputs, outputs);
        return 0;
    }

    bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t input_count,
                                   int32_t) noexcept override {
        const PluginTensorDesc& tensor = tensors[position].desc;
        const DataType first = tensors[0].desc.type;
        const bool is_input = position < input_count;
        const DataType wanted = is_input ? input_type(position, first) : output_type(position - input_count, first);
        return tensor.format == TensorFormat::kLINEAR && tensor.type == wanted && kernel_dtype(first) >= 0;
    }

    size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t, const DynamicPluginTensorDesc*,
                            int32_t) const noexcept override {
        return own_.operation.workspace_bytes(services_.kernels, kernel_dtype(inputs[0].desc.type), inputs);
    }

    int32_t enqueue(const PluginTensorDesc* tensors, const PluginTensorDesc*, const void* const* inputs,
                    void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
        // The builder times layers on made-up inputs, which are no valid indices.
        if (phase_ == TensorRTPhase::kBUILD) return 0;
        const int32_t dtype = kernel_dtype(tensors[0].type);
        const Launch launch{services_.kernels, dtype, tensors, inputs, outputs, workspace, stream};
        const int code = own_.operation.enqueue(launch);
        if (!code) return 0;
        char message[256];
        std::snprintf(message, sizeof message, "%s: %s.", Operation::kName, services_.kernels.error(code));
        services_.logger.log(ILogger::Severity::kERROR, message);
        return -1;
    }

   private:
    DataType input_type(int32_t position, DataType first) const {
        if (own_.operation.is_int32(position)) return DataType::kINT32;
        return is_fp32_input(own_.operation, position) ? DataType::kFLOAT : first;
    }

    DataType output_type(int32_t position, DataType first) const {
        return is_fp32_output(own_.operation, position) ? DataType::kFLOAT : first;
    }

    const Services& services_;
    const Described<Operation> own_;
    const TensorRTPhase phase_;
};

template <class Operation>
class Creator final : public IPluginCreatorV3One {
   public:
    explicit Creator(const Services& services) : services_{services} {}

    const char* getPluginName() const noexcept override { return Operation::kName; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kNamespace; }
    const PluginFieldCollection* getFieldNames() noexcept override { return &blank_.collection; }

    IPluginV3* createPlugin(const char*, const PluginFieldCollection* given, TensorRTPhase phase) noexcept override {
        Operation operation{};
        for (const PluginField& wanted : operation.fields()) {
            const PluginField *field = given->fields, *end = field + given->nbFields;
            while (field != end && std::strcmp(field->name, wanted.name)) ++field;
            if (field == end || field->type != wanted.type || field->length != 1) return nullptr;
            std::memcpy(const_cast<void*>(wanted.data), field->data, 4);
        }
        return new (std::nothrow) Plugin<Operation>(services_, operation, phase);
    }

   private:
    const Services& services_;
    const Described<Operation> blank_{Operation{}};
};

// A creator for each operation. It must outlive the registries that it is in, and every plugin that it has made.
class Creators {
   public:
    Creators(const Kernels& kernels, ILogger& logger) : services_{kernels, logger} {}

    // False if the registry refused one.
    bool register_with(IPluginRegistry& registry) {
        bool accepted = true;
        for (IPluginCreatorV3One* creator : all()) accepted &= registry.registerCreator(*creator, kNamespace);
        return accepted;
    }

    std::array<IPluginCreatorV3One*, 5> all() {
        return {&attention_, &sink_attention_, &experts_, &causal_conv_, &gated_delta_};
    }

   private:
    const Services services_;
    Creator<AttentionOperation> attention_{services_};
    Creator<SinkAttentionOperation> sink_attention_{services_};
    Creator<ExpertsOperation> experts_{services_};
    Creator<CausalConvOperation> causal_conv_{services_};
    Creator<GatedDeltaOperation> gated_delta_{services_};
};

}  // namespace twostroke::plugins

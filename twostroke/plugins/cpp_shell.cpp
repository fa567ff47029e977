// The TensorRT plugin, for trtexec, Polygraphy and C++ programs. python_shell.py is its twin: the same name and fields,
// so either loads an engine that the other built. It links no TensorRT library, and so fits TensorRT and TensorRT-RTX.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <new>

#include "kernels/twostroke.h"

namespace {

using namespace nvinfer1;

constexpr char kName[] = "TwostrokeAttention", kNamespace[] = "twostroke", kVersion[] = "1";

// Without a cache, a node has the first four inputs and one output.
enum Input { kQuery, kKey, kValue, kQueryOffsets, kPastKey, kPastValue, kCachedLengths, kPageTable };

struct Settings {
    float scale;
    int32_t window;
    float softcap;
    int32_t causal;
    int32_t cached;
};

using Fields = std::array<PluginField, 5>;

Fields describe(const Settings& settings) {
    return {{{"scale", &settings.scale, PluginFieldType::kFLOAT32, 1},
             {"window", &settings.window, PluginFieldType::kINT32, 1},
             {"softcap", &settings.softcap, PluginFieldType::kFLOAT32, 1},
             {"causal", &settings.causal, PluginFieldType::kINT32, 1},
             {"cached", &settings.cached, PluginFieldType::kINT32, 1}}};
}

int32_t kernel_dtype(DataType type) {
    if (type == DataType::kFLOAT) return TWOSTROKE_FP32;
    if (type == DataType::kHALF) return TWOSTROKE_FP16;
    return type == DataType::kBF16 ? TWOSTROKE_BF16 : -1;
}

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
   public:
    explicit Plugin(const Settings& settings) : settings_(settings) {}

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }
    IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(settings_); }
    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
    const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }
    const char* getPluginName() const noexcept override { return kName; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kNamespace; }
    int32_t getNbOutputs() const noexcept override { return settings_.cached ? 3 : 1; }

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
        for (int32_t i = 0; i < count; ++i) outputs[i] = inputs[kQuery];
        return 0;
    }

    int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t, DimsExprs* outputs,
                            int32_t count, IExprBuilder&) noexcept override {
        if (input_count != (settings_.cached ? kPageTable : kQueryOffsets) + 1) return -1;
        for (int32_t i = 0; i < count; ++i) outputs[i] = inputs[i ? kPastKey + i - 1 : kQuery];
        return 0;
    }

    bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t input_count,
                                   int32_t) noexcept override {
        const PluginTensorDesc &tensor = tensors[position].desc, &query = tensors[kQuery].desc;
        const bool is_index = position < input_count && (position == kQueryOffsets || position >= kCachedLengths);
        return tensor.format == TensorFormat::kLINEAR && tensor.type == (is_index ? DataType::kINT32 : query.type) &&
               kernel_dtype(query.type) >= 0;
    }

    size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t, const DynamicPluginTensorDesc*,
                            int32_t) const noexcept override {
        const Dims& query = inputs[kQuery].max;
        return twostroke_attention_workspace(inputs[kQueryOffsets].max.d[0] - 1, query.d[1], query.d[2]);
    }

    int32_t enqueue(const PluginTensorDesc* tensors, const PluginTensorDesc*, const void* const* inputs,
                    void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
        TwostrokeAttention call{};
        call.query = inputs[kQuery];
        call.key = inputs[kKey];
        call.value = inputs[kValue];
        call.query_offsets = static_cast<const int32_t*>(inputs[kQueryOffsets]);
        call.output = outputs[0];
        call.workspace = workspace;
        call.dtype = kernel_dtype(tensors[kQuery].type);
        call.tokens = tensors[kQuery].dims.d[0];
        call.sequences = tensors[kQueryOffsets].dims.d[0] - 1;
        call.heads = tensors[kQuery].dims.d[1];
        call.kv_heads = tensors[kKey].dims.d[1];
        call.head_size = tensors[kQuery].dims.d[2];
        call.causal = settings_.causal;
        call.window = settings_.window;
        call.scale = settings_.scale;
        call.softcap = settings_.softcap;
        if (settings_.cached) {
            const Dims& cache = tensors[kPastKey].dims;
            call.key_cache = outputs[1];
            call.value_cache = outputs[2];
            call.cached_lengths = static_cast<const int32_t*>(inputs[kCachedLengths]);
            call.page_table = static_cast<const int32_t*>(inputs[kPageTable]);
            call.page_size = cache.d[1];
            call.table_width = tensors[kPageTable].dims.d[1];
            // A caller that binds past and present to one address pays for no copy.
            const size_t bytes = cache.d[0] * cache.d[1] * cache.d[2] * cache.d[3] * (call.dtype ? 2 : 4);
            for (int32_t i = 0; i < 2; ++i) {
                const void* past = inputs[kPastKey + i];
                if (past == outputs[1 + i]) continue;
                if (cudaMemcpyAsync(outputs[1 + i], past, bytes, cudaMemcpyDeviceToDevice, stream)) return -1;
            }
        }
        const int code = twostroke_attention(&call, stream);
        if (code) std::fprintf(stderr, "%s: %s\n", kName, twostroke_error(code));
        return code ? -1 : 0;
    }

   private:
    const Settings settings_;
    const Fields fields_ = describe(settings_);
    const PluginFieldCollection collection_{static_cast<int32_t>(fields_.size()), fields_.data()};
};

class Creator final : public IPluginCreatorV3One {
   public:
    const char* getPluginName() const noexcept override { return kName; }
    const char* getPluginVersion() const noexcept override { return kVersion; }
    const char* getPluginNamespace() const noexcept override { return kNamespace; }
    const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

    IPluginV3* createPlugin(const char*, const PluginFieldCollection* given, TensorRTPhase) noexcept override {
        Settings settings{};
        for (const PluginField& wanted : describe(settings)) {
            const PluginField *field = given->fields, *end = field + given->nbFields;
            while (field != end && std::strcmp(field->name, wanted.name)) ++field;
            if (field == end || field->type != wanted.type || field->length != 1) return nullptr;
            std::memcpy(const_cast<void*>(wanted.data), field->data, 4);
        }
        return new (std::nothrow) Plugin(settings);
    }

   private:
    const Settings blank_{};
    const Fields fields_ = describe(blank_);
    const PluginFieldCollection collection_{static_cast<int32_t>(fields_.size()), fields_.data()};
};

// trtexec's --staticPlugins and Polygraphy's --plugins only open the library. Python loads TensorRT privately, so it is
// looked for by name: first among the libraries that are loaded, then among those that are installed.
__attribute__((constructor)) void register_plugin() {
    static Creator creator;
    for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
        bool found = false;
        for (const char* name : {"libnvinfer.so.11", "libnvinfer.so.10", "libnvinfer_lean.so.11",
                                 "libnvinfer_lean.so.10", "libtensorrt_rtx.so.1"}) {
            void* library = dlopen(name, mode);
            void* entry = library ? dlsym(library, "getPluginRegistry") : nullptr;
            if (!entry) continue;
            reinterpret_cast<IPluginRegistry* (*)()>(entry)()->registerCreator(creator, kNamespace);
            found = true;
        }
        if (found) return;
    }
    std::fprintf(stderr, "%s: no TensorRT library was found. Put its folder on LD_LIBRARY_PATH.\n", kName);
}

}  // namespace

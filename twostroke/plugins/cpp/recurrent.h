// The plugins of the recurrent layers. recurrent.py is their twin.
#pragma once

#include "operation.h"

namespace twostroke::plugins {

// It gives an output with the shape of input `LikeOutput`, and the pool of states that is input `State`, with the
// written slots replaced. The tables follow the pool.
template <int LikeOutput, int State>
struct RecurrentOperation {
    enum Table { kQueryOffsets = State + 1, kCachedLengths, kReadSlots, kWriteSlots };

    int32_t input_count() const { return kWriteSlots + 1; }
    int32_t output_count() const { return 2; }
    bool is_int32(int32_t position) const { return position >= kQueryOffsets; }

    void output_shapes(const nvinfer1::DimsExprs* inputs, nvinfer1::DimsExprs* outputs) const {
        outputs[0] = inputs[LikeOutput];
        outputs[1] = inputs[State];
    }

    size_t workspace_bytes(const Kernels&, int32_t, const nvinfer1::DynamicPluginTensorDesc*) const { return 0; }

    template <class Call>
    static Call common_arguments(const Launch& launch) {
        Call call{};
        call.state = static_cast<decltype(call.state)>(launch.outputs[1]);
        call.query_offsets = launch.indices(kQueryOffsets);
        call.cached_lengths = launch.indices(kCachedLengths);
        call.read_slots = launch.indices(kReadSlots);
        call.write_slots = launch.indices(kWriteSlots);
        call.output = launch.outputs[0];
        call.dtype = launch.dtype;
        call.tokens = launch.size(LikeOutput, 0);
        call.sequences = launch.size(kCachedLengths, 0);
        return call;
    }
};

struct CausalConvInputs {
    enum { kInput, kWeight, kBias, kState };
};

struct CausalConvOperation : CausalConvInputs, RecurrentOperation<CausalConvInputs::kInput, CausalConvInputs::kState> {
    static constexpr const char* kName = "TwostrokeCausalConv";

    int32_t silu;
    int32_t dilation;

    std::array<nvinfer1::PluginField, 2> fields() const { return {field("silu", silu), field("dilation", dilation)}; }

    int enqueue(const Launch& launch) const {
        if (const int error = launch.carry_over(kState, 1)) return error;
        auto call = common_arguments<TwostrokeCausalConv>(launch);
        call.input = launch.inputs[kInput];
        call.weight = launch.inputs[kWeight];
        call.bias = launch.inputs[kBias];
        call.channels = launch.size(kInput, 1);
        call.width = launch.size(kWeight, 1);
        call.dilation = dilation;
        call.silu = silu;
        return launch.kernels.causal_conv(&call, launch.stream);
    }
};

struct GatedDeltaInputs {
    enum { kQuery, kKey, kValue, kDecay, kBeta, kState };
};

struct GatedDeltaOperation : GatedDeltaInputs, RecurrentOperation<GatedDeltaInputs::kValue, GatedDeltaInputs::kState> {
    static constexpr const char* kName = "TwostrokeGatedDelta";

    float scale;
    int32_t normalize;
    int32_t delta;

    std::array<nvinfer1::PluginField, 3> fields() const {
        return {field("scale", scale), field("normalize", normalize), field("delta", delta)};
    }

    int enqueue(const Launch& launch) const {
        if (const int error = launch.carry_over(kState, 1)) return error;
        auto call = common_arguments<TwostrokeGatedDelta>(launch);
        call.query = launch.inputs[kQuery];
        call.key = launch.inputs[kKey];
        call.value = launch.inputs[kValue];
        call.decay = static_cast<const float*>(launch.inputs[kDecay]);
        call.beta = static_cast<const float*>(launch.inputs[kBeta]);
        call.key_heads = launch.size(kKey, 1);
        call.heads = launch.size(kValue, 1);
        call.key_size = launch.size(kKey, 2);
        call.value_size = launch.size(kValue, 2);
        call.decay_size = launch.size(kDecay, 2);
        call.normalize = normalize;
        call.delta = delta;
        call.scale = scale;
        return launch.kernels.gated_delta(&call, launch.stream);
    }
};

inline bool is_fp32_input(const GatedDeltaOperation& operation, int32_t position) {
    return position >= operation.kDecay && position <= operation.kState;
}

inline bool is_fp32_output(const GatedDeltaOperation&, int32_t position) { return position == 1; }

}  // namespace twostroke::plugins

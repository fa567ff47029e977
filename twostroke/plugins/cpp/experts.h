// The plugin for a bank of experts. experts.py is its twin.
#pragma once

#include "operation.h"

namespace twostroke::plugins {

struct ExpertsOperation {
    static constexpr const char* kName = "TwostrokeExperts";

    // The scales are placeholders unless `bits` is set, and the biases unless `biased` is.
    enum Input { kHidden, kChosen, kGateUp, kDown, kGateUpScales, kDownScales, kGateUpBias, kDownBias };

    int32_t bits;
    int32_t block;
    int32_t biased;
    int32_t activation;
    float alpha;
    float beta;
    float limit;

    std::array<nvinfer1::PluginField, 7> fields() const {
        return {field("bits", bits),   field("block", block), field("biased", biased), field("activation", activation),
                field("alpha", alpha), field("beta", beta),   field("limit", limit)};
    }

    int32_t input_count() const { return kDownBias + 1; }
    int32_t output_count() const { return 1; }

    bool is_int32(int32_t position) const {
        const bool holds_levels = (position == kGateUp || position == kDown) && bits;
        return position == kChosen || holds_levels;
    }

    void output_shapes(const nvinfer1::DimsExprs* inputs, nvinfer1::DimsExprs* outputs) const {
        outputs[0].nbDims = 3;
        outputs[0].d[0] = inputs[kHidden].d[0];
        outputs[0].d[1] = inputs[kChosen].d[1];
        outputs[0].d[2] = inputs[kHidden].d[1];
    }

    int32_t inner(int64_t gate_up_rows) const {
        return activation == TWOSTROKE_RELU2 ? gate_up_rows : gate_up_rows / 2;
    }

    size_t workspace_bytes(const Kernels& kernels, int32_t dtype,
                           const nvinfer1::DynamicPluginTensorDesc* inputs) const {
        const nvinfer1::Dims& chosen = inputs[kChosen].max;
        return kernels.experts_workspace(chosen.d[0], chosen.d[1], inner(inputs[kGateUp].max.d[1]), dtype);
    }

    int enqueue(const Launch& launch) const {
        TwostrokeExperts call{};
        call.hidden = launch.inputs[kHidden];
        call.chosen = launch.indices(kChosen);
        call.gate_up = launch.inputs[kGateUp];
        call.down = launch.inputs[kDown];
        call.gate_up_scales = launch.inputs[kGateUpScales];
        call.down_scales = launch.inputs[kDownScales];
        if (biased) {
            call.gate_up_bias = launch.inputs[kGateUpBias];
            call.down_bias = launch.inputs[kDownBias];
        }
        call.output = launch.outputs[0];
        call.workspace = launch.workspace;
        call.dtype = launch.dtype;
        call.tokens = launch.size(kHidden, 0);
        call.choices = launch.size(kChosen, 1);
        call.experts = launch.size(kGateUp, 0);
        call.width = launch.size(kHidden, 1);
        call.inner = inner(launch.size(kGateUp, 1));
        call.bits = bits;
        call.block = block;
        call.activation = activation;
        call.alpha = alpha;
        call.beta = beta;
        call.limit = limit;
        return launch.kernels.experts(&call, launch.stream);
    }
};

}  // namespace twostroke::plugins

// The attention plugins, without sinks and with them. attention.py is their twin.
#pragma once

#include "operation.h"

namespace twostroke::plugins {

template <bool HasSinks>
struct AnyAttentionOperation {
    static constexpr const char* kName = HasSinks ? "TwostrokeSinkAttention" : "TwostrokeAttention";

    // Without a cache, a node has the first four inputs and one output. Sinks, if it has them, follow its last.
    enum Input { kQuery, kKey, kValue, kQueryOffsets, kPastKey, kPastValue, kCachedLengths, kPageTable };

    float scale;
    int32_t window;
    float softcap;
    int32_t causal;
    int32_t cached;

    std::array<nvinfer1::PluginField, 5> fields() const {
        return {field("scale", scale), field("window", window), field("softcap", softcap), field("causal", causal),
                field("cached", cached)};
    }

    int32_t input_count() const { return (cached ? kPageTable : kQueryOffsets) + 1 + HasSinks; }
    int32_t output_count() const { return cached ? 3 : 1; }
    bool is_int32(int32_t position) const {
        return position == kQueryOffsets || position == kCachedLengths || position == kPageTable;
    }

    void output_shapes(const nvinfer1::DimsExprs* inputs, nvinfer1::DimsExprs* outputs) const {
        outputs[0] = inputs[kQuery];
        if (!cached) return;
        outputs[1] = inputs[kPastKey];
        outputs[2] = inputs[kPastValue];
    }

    size_t workspace_bytes(const Kernels& kernels, int32_t, const nvinfer1::DynamicPluginTensorDesc* inputs) const {
        const nvinfer1::Dims& query = inputs[kQuery].max;
        return kernels.attention_workspace(inputs[kQueryOffsets].max.d[0] - 1, query.d[1], query.d[2]);
    }

    int enqueue(const Launch& launch) const {
        TwostrokeAttention call{};
        call.query = launch.inputs[kQuery];
        call.key = launch.inputs[kKey];
        call.value = launch.inputs[kValue];
        call.query_offsets = launch.indices(kQueryOffsets);
        call.output = launch.outputs[0];
        call.workspace = launch.workspace;
        call.dtype = launch.dtype;
        call.tokens = launch.size(kQuery, 0);
        call.sequences = launch.size(kQueryOffsets, 0) - 1;
        call.heads = launch.size(kQuery, 1);
        call.kv_heads = launch.size(kKey, 1);
        call.head_size = launch.size(kQuery, 2);
        call.causal = causal;
        call.window = window;
        call.scale = scale;
        call.softcap = softcap;
        if (HasSinks) call.sinks = launch.inputs[input_count() - 1];
        if (cached) {
            call.key_cache = launch.outputs[1];
            call.value_cache = launch.outputs[2];
            call.cached_lengths = launch.indices(kCachedLengths);
            call.page_table = launch.indices(kPageTable);
            call.page_size = launch.size(kPastKey, 1);
            call.table_width = launch.size(kPageTable, 1);
            if (const int error = launch.carry_over(kPastKey, 1)) return error;
            if (const int error = launch.carry_over(kPastValue, 2)) return error;
        }
        return launch.kernels.attention(&call, launch.stream);
    }
};

using AttentionOperation = AnyAttentionOperation<false>;
using SinkAttentionOperation = AnyAttentionOperation<true>;

}  // namespace twostroke::plugins

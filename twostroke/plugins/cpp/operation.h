// What plugin.h and the operations share. An operation is a struct of a node's attributes, with:
//
//   kName, fields()                   its name, and its attributes as TensorRT reads and writes them
//   input_count(), output_count()
//   is_int32(position)                of that input
//   output_shapes(inputs, outputs)
//   workspace_bytes(kernels, dtype, inputs)
//   enqueue(launch)                   0, or a code for twostroke_error
//
// Its other tensors have the first input's type, unless it overloads is_fp32_input or is_fp32_output.
#pragma once

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <array>

#include "../kernels/twostroke.h"

namespace twostroke::plugins {

// What the operations call. A library links to these functions, and the C++ runtime finds them in shipped kernels.
struct Kernels {
    decltype(&twostroke_attention) attention;
    decltype(&twostroke_attention_workspace) attention_workspace;
    decltype(&twostroke_experts) experts;
    decltype(&twostroke_experts_workspace) experts_workspace;
    decltype(&twostroke_causal_conv) causal_conv;
    decltype(&twostroke_gated_delta) gated_delta;
    decltype(&twostroke_error) error;
    int (*copy)(void* to, const void* from, size_t bytes, cudaStream_t stream);  // on the device; gives CUDA's code
};

inline Kernels linked_kernels(decltype(Kernels::copy) copy) {
    return {twostroke_attention,   twostroke_attention_workspace, twostroke_experts, twostroke_experts_workspace,
            twostroke_causal_conv, twostroke_gated_delta,         twostroke_error,   copy};
}

struct Launch {
    const Kernels& kernels;
    int32_t dtype;
    const nvinfer1::PluginTensorDesc* tensors;  // the inputs
    const void* const* inputs;
    void* const* outputs;
    void* workspace;
    cudaStream_t stream;

    int64_t size(int input, int axis) const { return tensors[input].dims.d[axis]; }
    const int32_t* indices(int input) const { return static_cast<const int32_t*>(inputs[input]); }

    // Makes an output that the kernels update in place hold that input. Bound to one address, it does already.
    int carry_over(int input, int output) const {
        size_t bytes = tensors[input].type == nvinfer1::DataType::kFLOAT ? 4 : 2;
        for (int axis = 0; axis < tensors[input].dims.nbDims; ++axis) bytes *= size(input, axis);
        if (inputs[input] == outputs[output] || !bytes) return 0;
        return kernels.copy(outputs[output], inputs[input], bytes, stream);
    }
};

template <class Operation>
bool is_fp32_input(const Operation&, int32_t) {
    return false;
}

template <class Operation>
bool is_fp32_output(const Operation&, int32_t) {
    return false;
}

inline nvinfer1::PluginField field(const char* name, const float& value) {
    return {name, &value, nvinfer1::PluginFieldType::kFLOAT32, 1};
}

inline nvinfer1::PluginField field(const char* name, const int32_t& value) {
    return {name, &value, nvinfer1::PluginFieldType::kINT32, 1};
}

}  // namespace twostroke::plugins

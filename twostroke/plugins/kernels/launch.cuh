// Every call to the CUDA runtime. It is included as <launch.cuh>, so that the tests can put a host twin in its place.
#pragma once

#include <cuda_runtime.h>

#include "types.cuh"

namespace twostroke {

inline const char* runtime_error(int code) { return cudaGetErrorString(static_cast<cudaError_t>(code)); }

inline int device_attribute(cudaDeviceAttr attribute, int& value) {
    int device;
    if (int error = cudaGetDevice(&device)) return error;
    return cudaDeviceGetAttribute(&value, attribute, device);
}

// Always the same value, so that threads which launch one kernel in two shapes cannot undo each other's setting.
template <class Arguments>
int allow_shared_memory(void (*kernel)(Arguments), const Grid& grid) {
    if (grid.shared_bytes <= 48 * 1024) return 0;
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedLimit);
}

// How many such blocks the whole chip runs at once.
template <class Arguments>
int resident_blocks(void (*kernel)(Arguments), const Grid& grid, int& blocks) {
    int processors, each;
    if (int error = allow_shared_memory(kernel, grid)) return error;
    if (int error = device_attribute(cudaDevAttrMultiProcessorCount, processors)) return error;
    if (int error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, grid.threads, grid.shared_bytes)) {
        return error;
    }
    blocks = processors * each;
    return 0;
}

template <class Arguments>
int launch(void (*kernel)(Arguments), const Grid& grid, void* stream, const Arguments& arguments,
           Start start = Start::kInOrder) {
    if (grid.blocks > INT32_MAX) return kBadShape;
    if (int error = allow_shared_memory(kernel, grid)) return error;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = static_cast<cudaStream_t>(stream);
    cudaLaunchAttribute early{};
    if (start == Start::kEarly) {
        int major;
        if (int error = device_attribute(cudaDevAttrComputeCapabilityMajor, major)) return error;
        early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        early.val.programmaticStreamSerializationAllowed = 1;
        config.attrs = &early;
        config.numAttrs = major >= 9;
    }
    return cudaLaunchKernelEx(&config, kernel, arguments);
}

}  // namespace twostroke

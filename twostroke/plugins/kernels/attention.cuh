// The attention kernels' launchers, for a call that has been checked.
#pragma once

#include "pieces.cuh"

namespace twostroke {

constexpr int kDecodeRows = 16;

// Which kernel takes a sequence with this many new tokens. Each passes over the other's sequences.
__host__ __device__ inline bool suits_decode(const TwostrokeAttention& call, int tokens) {
    return call.key_cache && tokens * group_of(call) <= kDecodeRows;
}

// That one sequence can have: each of the others has at least one.
inline int most_tokens(const TwostrokeAttention& call) { return call.tokens - call.sequences + 1; }

struct Kernel {
    void (*function)(Plan);
    int threads, shared_bytes;
    int rows, keys;  // of a tile, and of a step
};

template <class Tiling>
Kernel kernel_of(void (*function)(Plan)) {
    return {function, Tiling::kThreads, Tiling::kSharedBytes, Tiling::kRows, Tiling::kKeys};
}

int prefill(const TwostrokeAttention& call, void* stream);
int decode(const TwostrokeAttention& call, void* stream);
int launch_tiles(const Kernel& kernel, const TwostrokeAttention& call, int tiles, void* stream);
int merge(const Plan& plan, void* stream);

template <class Run>
int with_type(int dtype, Run run) {
    switch (dtype) {
        case TWOSTROKE_FP32: return run(float{});
        case TWOSTROKE_FP16: return run(Fp16{});
        case TWOSTROKE_BF16: return run(Bf16{});
        default: return kBadType;
    }
}

template <class T, class Run>
int with_head_size(int head_size, Run run) {
    switch (head_size) {
        case 32: return run(Head<T, 32>{});
        case 64: return run(Head<T, 64>{});
        case 80: return run(Head<T, 80>{});
        case 96: return run(Head<T, 96>{});
        case 128: return run(Head<T, 128>{});
        case 256: return run(Head<T, 256>{});
        default: return kBadHeadSize;
    }
}

// Calls `run` with the call's Head. Everything else about a call is decided at run time, to keep compiling short.
template <class Run>
int with_head(const TwostrokeAttention& call, Run run) {
    return with_type(call.dtype, [&](auto element) { return with_head_size<decltype(element)>(call.head_size, run); });
}

}  // namespace twostroke

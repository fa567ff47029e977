// The two attention kernels' launchers, for a call that has been checked.
#pragma once

#include "tiles.cuh"

namespace twostroke {

int prefill(const TwostrokeAttention& call, void* stream);
int decode(const TwostrokeAttention& call, void* stream);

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
    switch (call.dtype) {
        case TWOSTROKE_FP32: return with_head_size<float>(call.head_size, run);
        case TWOSTROKE_FP16: return with_head_size<Fp16>(call.head_size, run);
        case TWOSTROKE_BF16: return with_head_size<Bf16>(call.head_size, run);
        default: return kBadType;
    }
}

}  // namespace twostroke

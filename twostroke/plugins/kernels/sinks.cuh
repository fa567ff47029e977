// Attention sinks: a score for each query head, which joins its softmax and has no value. It counts once, so only the
// kernel that divides a row by its sum adds it.
#pragma once

#include "elements.cuh"
#include "softmax.cuh"
#include "tiles.cuh"

namespace twostroke {

// What a sequence's row must add to its sum of weights, given the `max` that those are relative to. A sink is neither
// scaled nor capped. One far above every score weighs infinity, which rightly makes the row 0.
template <class T>
__device__ __forceinline__ float sink_weight(const TwostrokeAttention& call, int kv_head, unsigned row, float max) {
    if (!call.sinks) return 0;
    const unsigned group = group_of(call);
    const float sink = to_float(static_cast<const T*>(call.sinks)[kv_head * group + row % group]);
    return fast_exp2(sink * kLog2E - max * score_factor(call.scale, call.softcap));
}

}  // namespace twostroke

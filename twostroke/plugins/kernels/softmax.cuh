// The online softmax: a state over some keys that merges with a state over others.
#pragma once

#include <ptx.cuh>

namespace twostroke {

// Both are finite, so that no difference is NaN. A masked score lies so far under the floor that its weight is 0 even
// in a row that has seen no key yet.
constexpr float kMasked = -3e38f;
constexpr float kFloor = -1e38f;
constexpr float kLog2E = 1.4426950408889634f;

// Takes a score, which is a product of a query and a key or with a softcap its tanh, to units of log 2.
__device__ __forceinline__ float score_factor(float scale, float softcap) {
    return (softcap == 0 ? scale : softcap) * kLog2E;
}

struct Softmax {
    float max = kFloor;  // the best score, or nearly
    float sum = 0;       // of weights

    // The difference comes first. nvcc would fuse `score * factor - scaled_max`, which leaves the rounding error of
    // `scaled_max` where 0 should be. For very large scores that alone overflows the weight.
    __device__ __forceinline__ float weight(float score, float factor) const {
        return fast_exp2((score - max) * factor);
    }

    // Makes room for a score, and returns the factor by which everything weighted so far shrinks.
    __device__ __forceinline__ float raise(float score, float factor) {
        const float before = max;
        max = fmaxf(max, score);
        const float shrink = weight(before, factor);
        sum *= shrink;
        return shrink;
    }
};

template <class T>
__device__ __forceinline__ void store_pair(T* to, float first, float second) {
    if constexpr (sizeof(T) == 4) {
        *reinterpret_cast<float2*>(to) = float2{first, second};
    } else {
        *reinterpret_cast<uint32_t*>(to) = pack<T>(first, second);
    }
}

// In memory, a partial result is a row of unnormalised values, then its Softmax, padded to 16 bytes.
__host__ __device__ constexpr int partial_floats(int head_size) { return head_size + 4; }

// Four columns of one query's attention over some of its keys.
struct Partial {
    Softmax softmax;
    float4 value{0, 0, 0, 0};

    __device__ __forceinline__ void merge(const float* row, int head_size, int column, float factor) {
        const float2 state = *reinterpret_cast<const float2*>(row + head_size);
        const float4 other = *reinterpret_cast<const float4*>(row + column);
        const float own = softmax.raise(state.x, factor);
        const float its = softmax.weight(state.x, factor);
        softmax.sum += its * state.y;
        value = float4{own * value.x + its * other.x, own * value.y + its * other.y, own * value.z + its * other.z,
                       own * value.w + its * other.w};
    }

    __device__ __forceinline__ void save(float* row, int head_size, int column) const {
        *reinterpret_cast<float4*>(row + column) = value;
        if (column == 0) store_pair(row + head_size, softmax.max, softmax.sum);
    }

    template <class T>
    __device__ __forceinline__ void finish(T* row, int column, float sink_weight) const {
        const float share = 1 / (softmax.sum + sink_weight);
        store_pair(row + column, value.x * share, value.y * share);
        store_pair(row + column + 2, value.z * share, value.w * share);
    }
};

}  // namespace twostroke

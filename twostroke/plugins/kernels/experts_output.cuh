// From a unit's two sums to the product's output: the bias, the activation, and one rounding.
#pragma once

#include "elements.cuh"
#include "experts_weights.cuh"

namespace twostroke {

__device__ __forceinline__ float activate(const ExpertProduct& product, float gate, float up) {
    // fminf and fmaxf would turn NaN into the limit.
    if (gate > product.limit) gate = product.limit;
    if (up > product.limit) up = product.limit;
    if (up < -product.limit) up = -product.limit;
    // Both activations are x sigmoid(slope x), since (1 + tanh y) / 2 = sigmoid(2y).
    const float gelu_slope = 1.5957691216f * (1 + 0.044715f * gate * gate);
    const float slope = product.activation == TWOSTROKE_GELU_TANH ? gelu_slope : product.alpha;
    constexpr float kLog2OfE = 1.4426950409f;
    return __fdividef(gate, 1 + fast_exp2(-kLog2OfE * slope * gate)) * (up + product.beta);
}

// NaN stays NaN.
__device__ __forceinline__ float relu_squared(float sum) { return sum < 0 ? 0 : sum * sum; }

template <class T>
struct UnitOutput {
    const ExpertProduct& product;
    const ExpertTile& tile;
    const int unit;
    const bool exists;
    float bias[2] = {0, 0};

    __device__ __forceinline__ UnitOutput(const ExpertProduct& product, const ExpertTile& tile, int unit)
        : product(product), tile(tile), unit(unit), exists(unit < product.outputs / 2) {
        if (!product.bias || !exists) return;
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            bias[side] = to_float(static_cast<const T*>(product.bias)[weight_row(product, tile.expert, unit, side)]);
        }
    }

    // `sums` are as multiply_pieces leaves them, for the 8 rows of the tile from `first_place` on.
    __device__ __forceinline__ void store(const float (&sums)[4], int first_place) const {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int place = first_place + threadIdx.x % kQuad * 2 + i;
            if (!exists || place >= tile.count) continue;
            store_row(product.order[tile.first + place], sums[i] + bias[0], sums[2 + i] + bias[1]);
        }
    }

    __device__ __forceinline__ void store_row(int row, float first, float second) const {
        if (product.squared) {
            first = relu_squared(first);
            second = relu_squared(second);
        }
        const int64_t index = int64_t{row} * (product.outputs / 2) + unit;
        if constexpr (std::is_same_v<T, float>) {
            if (product.gated) {
                static_cast<float*>(product.output)[index] = activate(product, first, second);
            } else {
                static_cast<float2*>(product.output)[index] = {first, second};
            }
        } else if (product.gated) {
            static_cast<uint16_t*>(product.output)[index] = pack<T>(activate(product, first, second), 0);
        } else {
            static_cast<uint32_t*>(product.output)[index] = pack<T>(first, second);
        }
    }
};

}  // namespace twostroke

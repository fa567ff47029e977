// An expert's weights, from global memory to the registers of a product.
//
// A sum may take its terms in any order. So a lane multiplies whichever 16 bytes of weights it has loaded, and takes
// the same columns of the input: the weights need no shared memory, and no layout of their own for the tensor cores.
#pragma once

#include <experts_ptx.cuh>
#include <ptx.cuh>

#include "experts.cuh"

namespace twostroke {

constexpr int kQuad = 4;  // neighbouring lanes that share their rows of weights, as mma has it

// A chunk is 16 bytes of weights as they are stored, and a piece is 16 bytes of T. `Bits` is 0 for weights of T.
template <class Element, int Bits>
struct WeightFormat {
    using T = Element;
    static constexpr int kBits = Bits;
    static constexpr int kPiece = 16 / sizeof(T);             // elements
    static constexpr int kChunk = Bits ? 128 / Bits : kPiece;  // elements
    static constexpr int kPieces = kChunk / kPiece;           // in a chunk
    static constexpr bool kIsFp32 = std::is_same_v<T, float>;
};

// Levels 2 * pair and 2 * pair + 1 of a word, times the scale. A level that is written into the low bits of a large
// power of two gives their sum, so one subtraction converts two levels. That is exact.
template <class T, int Bits>
__device__ __forceinline__ uint32_t dequantize_pair(uint32_t word, int pair, T scale) {
    constexpr uint32_t kBoth = 0x00010001;
    constexpr bool kIsFp16 = std::is_same_v<T, Fp16>;
    constexpr uint32_t kPower = (kIsFp16 ? 0x6400 : 0x4300) * kBoth;  // 1024 and 128, where the last bit counts 1
    constexpr uint32_t kOne = (kIsFp16 ? 0x3c00 : 0x3f80) * kBoth;
    constexpr uint32_t kMinus = 0x8000 * kBoth;  // alone it is -0, whose addition changes nothing
    constexpr uint32_t kSign = kBoth << (Bits - 1);
    constexpr uint32_t kBelowSign = kSign - kBoth;
    const uint32_t bits = word >> (Bits * pair);
    uint32_t levels;
    if constexpr (Bits == 8 && !kIsFp16) {
        // bf16 has room for 7 bits only. The sign bit counts -128, and goes into what is subtracted.
        const uint32_t raised = mask_and_flip(bits, kBelowSign, kPower);
        levels = multiply_add_pairs<T>(raised, kOne, mask_and_flip(bits, kSign, kPower | kMinus));
    } else {
        const uint32_t raised = mask_and_flip(bits, kSign | kBelowSign, kSign | kPower);
        levels = multiply_add_pairs<T>(raised, kOne, kSign | kPower | kMinus);
    }
    return multiply_add_pairs<T>(levels, scale.bits * kBoth, kMinus);
}

template <int Bits>
__device__ __forceinline__ float dequantize_one(uint32_t word, int index, float scale) {
    const int start = 16 * (index % 2) + Bits * (index / 2);
    const int level = static_cast<int32_t>(word << (32 - Bits - start)) >> (32 - Bits);
    return level * scale;
}

template <class F>
struct WeightChunk {
    uint4 stored;
    typename F::T scale;

    // `index` must be known at compile time, or the words would leave the registers.
    __device__ __forceinline__ uint4 piece(int index) const {
        if constexpr (F::kBits == 0) {
            return stored;
        } else {
            constexpr int kLevels = 32 / F::kBits;  // in a word
            const uint32_t words[4] = {stored.x, stored.y, stored.z, stored.w};
            uint32_t out[4];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int level = index * F::kPiece + i * F::kPiece / 4;
                const uint32_t word = words[level / kLevels];
                if constexpr (F::kIsFp32) {
                    out[i] = __float_as_uint(dequantize_one<F::kBits>(word, level % kLevels, scale));
                } else {
                    out[i] = dequantize_pair<typename F::T, F::kBits>(word, level % kLevels / 2, scale);
                }
            }
            return {out[0], out[1], out[2], out[3]};
        }
    }
};

// A unit is the two rows of weights whose sums end in one thread: a gate's and its up's, or two neighbouring outputs'.
// Returns the index of one of them among all of the bank's rows.
__device__ __forceinline__ int64_t weight_row(const ExpertProduct& product, int expert, int unit, int side) {
    const int output = product.gated ? unit + side * (product.outputs / 2) : 2 * unit + side;
    return int64_t{expert} * product.outputs + output;
}

template <class F>
struct UnitWeights {
    const uint4* rows[2];
    const typename F::T* scales[2];
    int last_chunk, block_shift;

    // A unit past the end repeats the last one, and is not stored.
    __device__ __forceinline__ UnitWeights(const ExpertProduct& product, int expert, int unit) {
        const int chunks = product.inputs / F::kChunk;
        last_chunk = chunks - 1;
        block_shift = product.block_shift;
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            const int64_t row = weight_row(product, expert, min(unit, product.outputs / 2 - 1), side);
            rows[side] = static_cast<const uint4*>(product.weights) + row * chunks;
            if constexpr (F::kBits != 0) {
                const int blocks = product.inputs >> block_shift;
                scales[side] = static_cast<const typename F::T*>(product.scales) + row * blocks;
            }
        }
    }

    // A chunk past the end repeats the last one, and must meet an input of 0.
    __device__ __forceinline__ void load(WeightChunk<F> (&out)[2], int wanted) const {
        const unsigned chunk = min(wanted, last_chunk);  // a sign would cost instructions in each address
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            out[side].stored = load_once(rows[side] + chunk);
            if constexpr (F::kBits != 0) out[side].scale = scales[side][chunk * F::kChunk >> block_shift];
        }
    }
};

// The warp multiplies 8 units by 8 rows of input. Lane 4a + b gives a piece of unit a and the same piece of row a. Its
// sums[2 * side + i] are unit a's for row 2b + i.
template <class T>
__device__ __forceinline__ void multiply_pieces(float (&sums)[4], uint4 first, uint4 second, uint4 input) {
    const uint32_t front[4] = {first.x, second.x, first.y, second.y};
    const uint32_t back[4] = {first.z, second.z, first.w, second.w};
    mma<T>(sums, front, input.x, input.y);
    mma<T>(sums, back, input.z, input.w);
}

// Calls `use` with the format of those weights.
template <class T, class Use>
int with_format(int bits, Use use) {
    if (bits == 4) return use(WeightFormat<T, 4>{});
    if (bits == 8) return use(WeightFormat<T, 8>{});
    return use(WeightFormat<T, 0>{});
}

}  // namespace twostroke

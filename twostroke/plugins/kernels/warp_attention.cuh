// One warp's attention: `Slabs` times 16 query rows, over one tile of `Keys` keys after another.
//
// Scores and results lie in registers as mma.m16n8k16 lays out its accumulator: of each 16x8 piece, lane l holds rows
// l / 4 and l / 4 + 8, at columns 2 (l % 4) and the next. fp32 keeps that layout and multiplies on the ordinary cores,
// since the tensor cores would round it to TF32.
#pragma once

#include "softmax.cuh"
#include "tiles.cuh"

namespace twostroke {

template <class H, int Slabs, int Keys>
struct WarpAttention {
    using T = typename H::T;
    static constexpr bool kOnTensorCores = sizeof(T) == 2;
    static constexpr int kRows = 16 * Slabs;
    static constexpr int kWeightStride = Keys + 2;
    // Shared memory through which a warp's lanes hand each other their fp32 weights.
    static constexpr int kScratchFloats = kOnTensorCores ? 0 : kRows * kWeightStride;
    static_assert(kOnTensorCores || Slabs == 1);

    float scores[Slabs][Keys / 8][4];
    float result[Slabs][H::kSize / 8][4] = {};
    Softmax softmax[Slabs][2];  // until `total`, a sum covers this lane's columns only

    __device__ static __forceinline__ int lane() { return threadIdx.x % kWarp; }
    __device__ static __forceinline__ int row(int slab, int half) { return 16 * slab + 8 * half + lane() / 4; }
    __device__ static __forceinline__ int column(int piece) { return 8 * piece + 2 * (lane() % 4); }

    // Calls visit(slab, half) for each row of which this lane holds a part.
    template <class Visit>
    __device__ static __forceinline__ void for_rows(Visit visit) {
#pragma unroll
        for (int i = 0; i < 2 * Slabs; ++i) visit(i / 2, i % 2);
    }

    // Calls visit(score, key) for this lane's part of a row.
    template <class Visit>
    __device__ __forceinline__ void for_scores(int slab, int half, Visit visit) {
#pragma unroll
        for (int i = 0; i < Keys / 4; ++i) visit(scores[slab][i / 2][2 * half + i % 2], column(i / 2) + i % 2);
    }

    __device__ __forceinline__ void score(const T* queries, const T* keys) {
        for_rows([&](int slab, int half) { for_scores(slab, half, [](float& score, int) { score = 0; }); });
        if constexpr (kOnTensorCores) {
            queries += lane() % 16 * H::kStride + lane() / 16 * 8;
            keys += (lane() % 8 + lane() / 16 * 8) * H::kStride + lane() / 8 % 2 * 8;
#pragma unroll
            for (int at = 0; at < H::kSize; at += 16) {
                uint32_t a[Slabs][4], b[4];
#pragma unroll
                for (int slab = 0; slab < Slabs; ++slab) load_matrices(a[slab], queries + 16 * slab * H::kStride + at);
#pragma unroll
                for (int piece = 0; piece < Keys / 8; piece += 2) {
                    load_matrices(b, keys + 8 * piece * H::kStride + at);
#pragma unroll
                    for (int slab = 0; slab < Slabs; ++slab) {
                        mma<T>(scores[slab][piece], a[slab], b[0], b[1]);
                        mma<T>(scores[slab][piece + 1], a[slab], b[2], b[3]);
                    }
                }
            }
        } else {
#pragma unroll 2
            for (int at = 0; at < H::kSize; at += 4) {
                for_rows([&](int slab, int half) {
                    const float4 q = *reinterpret_cast<const float4*>(queries + row(slab, half) * H::kStride + at);
                    for_scores(slab, half, [&](float& score, int key) {
                        const float4 k = *reinterpret_cast<const float4*>(keys + key * H::kStride + at);
                        score = score + q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w;
                    });
                });
            }
        }
    }

    // Applies the softcap, if any, but for its last product, which is in score_factor.
    __device__ __forceinline__ void cap(float scale, float softcap) {
        if (softcap == 0) return;
        const float ratio = __fdividef(scale, softcap);
        for_rows([&](int slab, int half) {
            for_scores(slab, half, [&](float& score, int) {
                // tanh.approx errs by 5e-4, which a cap of 50 would make 2.5% of a weight. This errs by 2e-7.
                score = kOnTensorCores ? 1 - __fdividef(2, fast_exp2(2 * kLog2E * ratio * score) + 1)
                                       : tanhf(ratio * score);
            });
        });
    }

    // For the tile that starts at key `at`. `visible(row)` gives a row's first key, and the one after its last.
    template <class Visible>
    __device__ __forceinline__ void mask(int at, Visible visible) {
        for_rows([&](int slab, int half) {
            const int2 range = visible(row(slab, half));
            const int first = range.x - at - column(0), end = range.y - at - column(0);
            for_scores(slab, half, [&](float& score, int key) {
                key -= column(0);  // which leaves a constant to compare with
                if (key < first || key >= end) score = kMasked;
            });
        });
    }

    // Turns the scores into weights. Any shift gives the same softmax, so a row's `max` may lag a little behind its
    // best score: most tiles then leave the results unscaled.
    __device__ __forceinline__ void weigh(float factor) {
        constexpr float kLag = 4;  // weights stay under 16
        float best[Slabs][2];
        bool outgrown = false;
        for_rows([&](int slab, int half) {
            float own = kMasked;
            for_scores(slab, half, [&](float& score, int) { own = fmaxf(own, score); });
            best[slab][half] = own;
            outgrown |= (own - softmax[slab][half].max) * factor > kLag;
        });
        if (__any_sync(kAllLanes, outgrown)) {
            for_rows([&](int slab, int half) {
                const float pair = fmaxf(best[slab][half], __shfl_xor_sync(kAllLanes, best[slab][half], 1));
                const float whole = fmaxf(pair, __shfl_xor_sync(kAllLanes, pair, 2));
                const float shrink = softmax[slab][half].raise(whole, factor);
#pragma unroll
                for (int i = 0; i < H::kSize / 4; ++i) result[slab][i / 2][2 * half + i % 2] *= shrink;
            });
        }
        for_rows([&](int slab, int half) {
            for_scores(slab, half, [&](float& score, int) {
                score = softmax[slab][half].weight(score, factor);
                softmax[slab][half].sum += score;
            });
        });
    }

    __device__ __forceinline__ void mix(const T* values, float* scratch) {
        if constexpr (kOnTensorCores) {
            values += lane() % 16 * H::kStride + lane() / 16 * 8;
#pragma unroll
            for (int key = 0; key < Keys; key += 16) {
                // Two accumulator pieces side by side have the layout of one left operand.
                uint32_t a[Slabs][4], b[4];
#pragma unroll
                for (int i = 0; i < 4 * Slabs; ++i) {
                    const float(&piece)[4] = scores[i / 4][key / 8 + i / 2 % 2];
                    a[i / 4][i % 4] = pack<T>(piece[i % 2 * 2], piece[i % 2 * 2 + 1]);
                }
#pragma unroll
                for (int piece = 0; piece < H::kSize / 8; piece += 2) {
                    load_matrices_transposed(b, values + key * H::kStride + 8 * piece);
#pragma unroll
                    for (int slab = 0; slab < Slabs; ++slab) {
                        mma<T>(result[slab][piece], a[slab], b[0], b[1]);
                        mma<T>(result[slab][piece + 1], a[slab], b[2], b[3]);
                    }
                }
            }
        } else {
            for_rows([&](int slab, int half) {
                float* weights = scratch + row(slab, half) * kWeightStride;
                for_scores(slab, half, [&](float& weight, int key) { weights[key] = weight; });
            });
            __syncwarp();
#pragma unroll 1
            for (int key = 0; key < Keys; ++key) {
                const float upper = scratch[row(0, 0) * kWeightStride + key];
                const float lower = scratch[row(0, 1) * kWeightStride + key];
#pragma unroll
                for (int piece = 0; piece < H::kSize / 8; ++piece) {
                    const float2 v = *reinterpret_cast<const float2*>(values + key * H::kStride + column(piece));
                    result[0][piece][0] += upper * v.x;
                    result[0][piece][1] += upper * v.y;
                    result[0][piece][2] += lower * v.x;
                    result[0][piece][3] += lower * v.y;
                }
            }
        }
    }

    // A row's whole sum of weights. Every lane must call it.
    __device__ __forceinline__ float total(int slab, int half) const {
        const float pair = softmax[slab][half].sum + __shfl_xor_sync(kAllLanes, softmax[slab][half].sum, 1);
        return pair + __shfl_xor_sync(kAllLanes, pair, 2);
    }

    template <class Out>
    __device__ __forceinline__ void store_row(Out* to, int slab, int half, float factor) const {
#pragma unroll
        for (int piece = 0; piece < H::kSize / 8; ++piece) {
            const float(&own)[4] = result[slab][piece];
            store_pair(to + column(piece), own[2 * half] * factor, own[2 * half + 1] * factor);
        }
    }

    // Writes the first `rows` as partial results, each to `place(row)`. Every lane must call it.
    template <class Place>
    __device__ __forceinline__ void save_partials(int rows, Place place) const {
        for_rows([&](int slab, int half) {
            const float sum = total(slab, half);
            if (row(slab, half) >= rows) return;
            float* const to = place(row(slab, half));
            store_row(to, slab, half, 1);
            if (column(0) == 0) store_pair(to + H::kSize, softmax[slab][half].max, sum);
        });
    }
};

}  // namespace twostroke

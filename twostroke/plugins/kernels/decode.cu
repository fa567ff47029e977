// Attention for sequences with few query rows: one new token, or a few guesses. A tile is all of one sequence's rows
// for one K/V head, and a block's warps divide each step's keys. Memory is the limit, so two steps load at a time.
#include <launch.cuh>

#include "attention.cuh"
#include "sinks.cuh"
#include "warp_attention.cuh"

namespace twostroke {
namespace {

constexpr int kWarpKeys = 16;
constexpr int kStages = 2;

template <class H>
struct Tiling {
    using T = typename H::T;
    using Warp = WarpAttention<H, 1, kWarpKeys>;
    // As many as leave room for both stages.
    static constexpr int kWarps = H::kSize * sizeof(T) <= 256 ? 4 : H::kSize * sizeof(T) <= 512 ? 2 : 1;
    static constexpr int kThreads = kWarps * kWarp;
    static constexpr int kKeys = kWarps * kWarpKeys;
    static constexpr int kRows = kDecodeRows;
    static_assert(kRows == Warp::kRows);

    struct Stage {
        T keys[kKeys * H::kStride];
        T values[kKeys * H::kStride];
        KeyValue<T> sources[kKeys];
    };
    struct Shared {
        T queries[kRows * H::kStride];
        union {
            Stage stages[kStages];
            float partials[kRows][kWarps][partial_floats(H::kSize)];  // after the last step
        };
        Progress progress;
    };
    static constexpr int kSharedBytes = sizeof(Shared) + kWarps * Warp::kScratchFloats * sizeof(float);
    static_assert(kSharedBytes <= kSharedLimit);

    __device__ static __forceinline__ Tile tile(const TwostrokeAttention& call, int number) {
        Tile tile = whole_sequence(call, number);
        if (!suits_decode(call, tile.tokens)) tile.rows = 0;
        return tile;
    }
};

// Joins the warps' results, into the output or into the piece's slot.
template <class H>
__device__ __forceinline__ void finish(const Plan& plan, const Piece& piece, const typename Tiling<H>::Warp& warp,
                                       typename Tiling<H>::Shared& shared) {
    const TwostrokeAttention& call = plan.call;
    warp.save_partials(piece.rows, [&](int row) { return shared.partials[row][threadIdx.x / kWarp]; });
    __syncthreads();
    const float factor = score_factor(call.scale, call.softcap);
#pragma unroll 1
    for (int at = 4 * threadIdx.x; at < piece.rows * H::kSize; at += 4 * Tiling<H>::kThreads) {
        const int row = at / H::kSize;
        const int column = at % H::kSize;
        Partial partial;
#pragma unroll 1
        for (const float* other : shared.partials[row]) partial.merge(other, H::kSize, column, factor);
        if (piece.slot >= 0) {
            partial.save(plan.partial(piece.slot, piece.place.kv_head, row), H::kSize, column);
        } else {
            const int64_t offset = Sequence<H>{piece.place, call}.query_offset(row);
            const float sink = sink_weight<typename H::T>(call, piece.place.kv_head, row, partial.softmax.max);
            partial.finish(static_cast<typename H::T*>(call.output) + offset, column, sink);
        }
    }
}

template <class H>
__device__ __forceinline__ void attend(const Plan& plan, typename Tiling<H>::Shared& shared) {
    using T = typename H::T;
    using Warp = typename Tiling<H>::Warp;
    constexpr int kKeys = Tiling<H>::kKeys;
    constexpr int kThreads = Tiling<H>::kThreads;
    const TwostrokeAttention& call = plan.call;
    const Piece piece = shared.progress.piece;
    const Sequence<H> sequence{piece.place, call};

    // Each step is one group of copies, even past the end, so that a wait can count them.
    const auto load = [&](auto& stage, int at) {
        if (at < piece.end) {
            load_tile<H>(stage.keys, kKeys, kThreads, [&](int key) { return stage.sources[key].key; });
            load_tile<H>(stage.values, kKeys, kThreads, [&](int key) { return stage.sources[key].value; });
        }
        commit_copies();
    };
    load_tile<H>(shared.queries, kDecodeRows, kThreads, [&](int row) {
        return static_cast<const T*>(call.query) + sequence.query_offset(min(row, piece.rows - 1));
    });
    static_assert(kThreads == kStages * kKeys);
    const int own_key = threadIdx.x % kKeys;
    shared.stages[threadIdx.x / kKeys].sources[own_key] = sequence.locate(piece.begin + threadIdx.x, piece.end);
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) load(shared.stages[stage], piece.begin + stage * kKeys);
    if (piece.is_first) sequence.template append<1>(0, piece.tokens);

    // Every row sees the keys between these two, which therefore need no mask.
    const int common_begin = piece.visible(call, piece.rows - 1).x;
    const int common_end = piece.visible(call, 0).y;
    const int warp_key = threadIdx.x / kWarp * kWarpKeys;
    float* const scratch = reinterpret_cast<float*>(&shared + 1) + threadIdx.x / kWarp * Warp::kScratchFloats;
    Warp warp;
#pragma unroll 1
    for (int at = piece.begin, step = 0; at < piece.end; at += kKeys, ++step) {
        auto& stage = shared.stages[step % kStages];
        // Looked up before the wait, which hides the page table's latency.
        const int later = at + kStages * kKeys;
        const KeyValue<T> source = sequence.locate(later + own_key, piece.end);
        wait_for_copies_but<kStages - 1>();
        __syncthreads();
        if (threadIdx.x < kKeys) stage.sources[own_key] = source;
        const int first_key = at + warp_key;
        if (first_key < piece.end) {
            warp.score(shared.queries, stage.keys + warp_key * H::kStride);
            warp.cap(call.scale, call.softcap);
            if (first_key < common_begin || first_key + kWarpKeys > common_end) {
                warp.mask(first_key, [&](int row) { return piece.visible(call, row); });
            }
            warp.weigh(score_factor(call.scale, call.softcap));
            warp.mix(stage.values + warp_key * H::kStride, scratch);
        }
        __syncthreads();
        load(stage, later);
    }
    finish<H>(plan, piece, warp, shared);
}

// Shared memory limits the blocks on a multiprocessor. Without the 1, ptxas may spill registers to fit more.
template <class H>
__global__ void __launch_bounds__(Tiling<H>::kThreads, 1) decode_kernel(const Plan plan) {
    let_next_kernel_start();
    auto& shared = *reinterpret_cast<typename Tiling<H>::Shared*>(shared_memory());
    for_pieces<Tiling<H>>(plan, shared.progress, [&] { attend<H>(plan, shared); });
}

}  // namespace

int decode(const TwostrokeAttention& call, void* stream) {
    return with_head(call, [&](auto head) {
        using H = decltype(head);
        return launch_tiles(kernel_of<Tiling<H>>(decode_kernel<H>), call, call.sequences, stream);
    });
}

}  // namespace twostroke

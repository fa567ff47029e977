// Attention for any number of new tokens a sequence. A block takes one tile of one sequence's query rows for one K/V
// head, and walks the keys that they see: it scores a tile of keys while the values arrive, and mixes the values while
// the next keys arrive.
#include <launch.cuh>

#include "attention.cuh"
#include "warp_attention.cuh"

namespace twostroke {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

template <class H>
struct Tiling {
    using T = typename H::T;
    // Two slabs a warp halve the reads of shared memory, where the registers allow it.
    static constexpr bool kIsWide = sizeof(T) == 2 && H::kSize <= 128;
    static constexpr int kKeys = kIsWide ? 64 : H::kRowBytes < 1024 ? 32 : 16;
    using Warp = WarpAttention<H, kIsWide ? 2 : 1, kKeys>;
    // The largest fp32 head has no room for four warps' queries, so two of them only help to copy.
    static constexpr int kRows = (H::kRowBytes < 1024 ? kWarps : 2) * Warp::kRows;

    struct Shared {
        T queries[kRows * H::kStride];
        T keys[kKeys * H::kStride];
        T values[kKeys * H::kStride];
        KeyValue<T> sources[2 * kKeys];  // of this tile of keys, and of the next
        // The loop needs these seldom, and has no registers to spare for them.
        int2 visible[kRows];  // each row's first key, and the one after its last
        Place place;
        int first_row, rows;
    };
    static constexpr int kSharedBytes = sizeof(Shared) + kWarps * Warp::kScratchFloats * sizeof(float);
    static_assert(kSharedBytes <= kSharedLimit);
};

// Numbers the tiles of query rows without a running sum over the sequences. At most one number a sequence goes unused.
__host__ __device__ inline int first_tile(int sequence, int start, int group, int tile_rows) {
    return start * group / tile_rows + sequence;
}

__device__ __forceinline__ int sequence_of_tile(const TwostrokeAttention& call, int tile, int group, int tile_rows) {
    int low = 0, high = call.sequences;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (first_tile(middle, call.query_offsets[middle], group, tile_rows) <= tile) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

template <class H>
__global__ void __launch_bounds__(kThreads) prefill_kernel(const TwostrokeAttention call) {
    using T = typename H::T;
    using Warp = typename Tiling<H>::Warp;
    constexpr int kRows = Tiling<H>::kRows, kKeys = Tiling<H>::kKeys;
    auto& shared = *reinterpret_cast<typename Tiling<H>::Shared*>(shared_memory());

    // Later tiles see more keys, so they start first.
    const int tile = (gridDim.x - 1 - blockIdx.x) / call.kv_heads, group = call.heads / call.kv_heads;
    const int index = sequence_of_tile(call, tile, group, kRows);
    const int start = call.query_offsets[index], tokens = call.query_offsets[index + 1] - start;
    const int cached = call.key_cache ? call.cached_lengths[index] : 0;
    const Sequence<H> sequence{{index, int(blockIdx.x % call.kv_heads), start, cached}, call};
    const int first_row = (tile - first_tile(index, start, group, kRows)) * kRows;
    const int rows = min(kRows, tokens * group - first_row);
    if (rows <= 0) return;

    const auto visible = [&](int row) {
        const int position = cached + (first_row + min(row, rows - 1)) / group;
        return int2{call.window ? max(0, position - call.window + 1) : 0, call.causal ? position + 1 : cached + tokens};
    };
    const int begin = visible(0).x;
    if (threadIdx.x < kRows) shared.visible[threadIdx.x] = visible(threadIdx.x);
    if (threadIdx.x == 0) shared.place = sequence, shared.first_row = first_row, shared.rows = rows;

    load_tile<H>(shared.queries, kRows, kThreads, [&](int row) {
        return static_cast<const T*>(call.query) + sequence.query_offset(first_row + min(row, rows - 1));
    });
    // Tiles use the two halves of `sources` in turn.
    const auto sources = [&](int at) { return shared.sources + (at & kKeys); };
    if (threadIdx.x < kKeys) sources(begin)[threadIdx.x] = sequence.locate(begin + threadIdx.x, visible(kRows - 1).y);
    __syncthreads();
    load_tile<H>(shared.keys, kKeys, kThreads, [&](int key) { return sources(begin)[key].key; });
    // A token is written by the block that has its first row.
    if (call.key_cache) sequence.template append<4>(ceil_div(first_row, group), ceil_div(first_row + rows, group));

    // On the tensor cores, a warp past the last row repeats it: a branch round the products would cost registers.
    const int warp_row = threadIdx.x / kWarp * Warp::kRows;
    const bool has_rows = Warp::kOnTensorCores || warp_row < rows;
    T* const queries = shared.queries + (has_rows ? warp_row : 0) * H::kStride;
    float* const scratch = reinterpret_cast<float*>(&shared + 1) + threadIdx.x / kWarp * Warp::kScratchFloats;
    Warp warp;
#pragma unroll 1
    for (int at = begin, is_last = false; !is_last; at += kKeys) {
        wait_for_copies();
        __syncthreads();
        const int end = shared.visible[kRows - 1].y;
        is_last = at + kKeys >= end;
        load_tile<H>(shared.values, kKeys, kThreads, [&](int key) { return sources(at)[key].value; });
        if (!is_last && threadIdx.x < kKeys) {
            const Sequence<H> same{shared.place, call};
            sources(at + kKeys)[threadIdx.x] = same.locate(at + kKeys + threadIdx.x, end);
        }
        if (has_rows) warp.score(queries, shared.keys);

        wait_for_copies();
        __syncthreads();
        if (!is_last) {
            load_tile<H>(shared.keys, kKeys, kThreads, [&](int key) { return sources(at + kKeys)[key].key; });
        }
        if (!has_rows) continue;
        const float factor = warp.cap(call.scale, call.softcap);
        // Most tiles need no mask: the last row sees their first key, and the first row their last.
        if (at < shared.visible[kRows - 1].x || at + kKeys > shared.visible[0].y) {
            warp.mask(at, [&](int row) { return shared.visible[warp_row + row]; });
        }
        warp.weigh(factor);
        warp.mix(shared.values, scratch);
    }
    if (!has_rows) return;

    // The results pass through the warp's own queries, so that they leave in whole chunks.
    Warp::for_rows([&](int slab, int half) {
        warp.store_row(queries + Warp::row(slab, half) * H::kStride, slab, half, 1 / warp.total(slab, half));
    });
    __syncwarp();
    const int column = Warp::lane() % H::kLanes * H::kChunk;
    const int warp_rows = min(Warp::kRows, shared.rows - warp_row);
    for (int row = Warp::lane() / H::kLanes; row < warp_rows; row += kWarp / H::kLanes) {
        const int64_t offset = Sequence<H>{shared.place, call}.query_offset(shared.first_row + warp_row + row);
        T* const to = static_cast<T*>(call.output) + offset + column;
#pragma unroll
        for (int at = 0; at < H::kSize; at += H::kLanes * H::kChunk) {
            *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<uint4*>(queries + row * H::kStride + column + at);
        }
    }
}

}  // namespace

int prefill(const TwostrokeAttention& call, void* stream) {
    return with_head(call, [&](auto head) {
        using H = decltype(head);
        const int64_t tiles = first_tile(call.sequences, call.tokens, call.heads / call.kv_heads, Tiling<H>::kRows);
        return launch(prefill_kernel<H>, {tiles * call.kv_heads, kThreads, Tiling<H>::kSharedBytes}, stream, call);
    });
}

}  // namespace twostroke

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
        KeyValue<T> sources[2][kKeys];  // of this tile of keys, and of the next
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
    const Sequence<H> sequence{call, index, int(blockIdx.x % call.kv_heads), start, cached};
    const int first_row = (tile - first_tile(index, start, group, kRows)) * kRows;
    const int rows = min(kRows, tokens * group - first_row);
    if (rows <= 0) return;

    const int first_position = cached + first_row / group, last_position = cached + (first_row + rows - 1) / group;
    const int begin = call.window ? max(0, first_position - call.window + 1) : 0;
    const int end = call.causal ? last_position + 1 : cached + tokens;
    // Every row sees the keys between these two, so tiles that lie there need no mask.
    const int clear_begin = call.window ? last_position - call.window + 1 : 0;
    const int clear_end = call.causal ? first_position + 1 : end;

    load_tile<H>(shared.queries, kRows, kThreads, [&](int row) {
        return static_cast<const T*>(call.query) + sequence.query_offset(first_row + min(row, rows - 1));
    });
    if (threadIdx.x < kKeys) shared.sources[0][threadIdx.x] = sequence.locate(begin + threadIdx.x, end);
    __syncthreads();
    load_tile<H>(shared.keys, kKeys, kThreads, [&](int key) { return shared.sources[0][key].key; });
    // A token is written by the block that has its first row.
    if (call.key_cache) sequence.template append<4>(ceil_div(first_row, group), last_position - cached + 1);

    const int warp_row = threadIdx.x / kWarp * Warp::kRows;
    const bool has_rows = warp_row < rows;
    T* const queries = shared.queries + (has_rows ? warp_row : 0) * H::kStride;
    float* const scratch = reinterpret_cast<float*>(&shared + 1) + threadIdx.x / kWarp * Warp::kScratchFloats;
    Warp warp;
#pragma unroll 1
    for (int at = begin, turn = 0; at < end; at += kKeys, turn ^= 1) {
        const bool is_last = at + kKeys >= end;
        wait_for_copies();
        __syncthreads();
        load_tile<H>(shared.values, kKeys, kThreads, [&](int key) { return shared.sources[turn][key].value; });
        if (!is_last && threadIdx.x < kKeys) {
            shared.sources[turn ^ 1][threadIdx.x] = sequence.locate(at + kKeys + threadIdx.x, end);
        }
        if (has_rows) warp.score(queries, shared.keys);

        wait_for_copies();
        __syncthreads();
        if (!is_last) {
            load_tile<H>(shared.keys, kKeys, kThreads, [&](int key) { return shared.sources[turn ^ 1][key].key; });
        }
        if (!has_rows) continue;
        const float factor = warp.cap(call.scale, call.softcap);
        if (at < clear_begin || at + kKeys > clear_end) {
            warp.mask([&](int row) {
                const int position = min(cached + (first_row + warp_row + row) / group, last_position);
                const int first = call.window ? max(0, position - call.window + 1) : 0;
                return int2{first - at, (call.causal ? position + 1 : end) - at};
            });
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
    for (int row = Warp::lane() / H::kLanes; row < min(Warp::kRows, rows - warp_row); row += kWarp / H::kLanes) {
        T* const to = static_cast<T*>(call.output) + sequence.query_offset(first_row + warp_row + row) + column;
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

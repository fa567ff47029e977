// Attention for sequences with many query rows. A block's warps divide a tile's rows, and walk a piece's keys: they
// score one step's keys while its values arrive, and mix the values while the next keys arrive.
#include <launch.cuh>

#include "attention.cuh"
#include "sinks.cuh"
#include "warp_attention.cuh"

namespace twostroke {
namespace {

constexpr int kWarps = 4;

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
struct Tiling {
    using T = typename H::T;
    static constexpr int kThreads = kWarps * kWarp;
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
        KeyValue<T> sources[2 * kKeys];  // of this step, and of the next
        // The loop needs these seldom, and has no registers to spare for them.
        int2 visible[kRows];  // each row's first key, and the one after its last
        Progress progress;
    };
    static constexpr int kSharedBytes = sizeof(Shared) + kWarps * Warp::kScratchFloats * sizeof(float);
    static_assert(kSharedBytes <= kSharedLimit);

    __device__ static __forceinline__ Tile tile(const TwostrokeAttention& call, int number) {
        const int index = sequence_of_tile(call, number, group_of(call), kRows);
        Tile tile = whole_sequence(call, index);
        tile.first_row = (number - first_tile(index, tile.place.start, group_of(call), kRows)) * kRows;
        tile.rows = suits_decode(call, tile.tokens) ? 0 : min(kRows, tile.rows - tile.first_row);
        return tile;
    }
};

template <class H>
__device__ __forceinline__ void attend(const Plan& plan, typename Tiling<H>::Shared& shared) {
    using T = typename H::T;
    using Warp = typename Tiling<H>::Warp;
    constexpr int kRows = Tiling<H>::kRows, kKeys = Tiling<H>::kKeys, kThreads = Tiling<H>::kThreads;
    const TwostrokeAttention& call = plan.call;
    const Piece& piece = shared.progress.piece;
    const auto sequence = [&] { return Sequence<H>{piece.place, call}; };

    if (threadIdx.x < kRows) shared.visible[threadIdx.x] = piece.visible(call, threadIdx.x);
    const Tile tile = piece;
    load_tile<H>(shared.queries, kRows, kThreads, [&](int row) {
        const int64_t offset = Sequence<H>{tile.place, call}.query_offset(tile.first_row + min(row, tile.rows - 1));
        return static_cast<const T*>(call.query) + offset;
    });
    // Steps use the two halves of `sources` in turn.
    const auto sources = [&](int at) { return shared.sources + (at & kKeys); };
    const auto locate = [&](int at) {
        if (threadIdx.x < kKeys) sources(at)[threadIdx.x] = sequence().locate(at + threadIdx.x, piece.end);
    };
    const int begin = piece.begin;
    locate(begin);
    __syncthreads();
    load_tile<H>(shared.keys, kKeys, kThreads, [&](int key) { return sources(begin)[key].key; });
    // A token is written by the first piece of the tile that has its first row.
    if (call.key_cache && piece.is_first) {
        const int group = group_of(call);
        sequence().template append<4>(ceil_div(tile.first_row, group), ceil_div(tile.first_row + tile.rows, group));
    }

    // On the tensor cores, a warp past the last row repeats it: a branch round the products would cost registers.
    const int warp_row = threadIdx.x / kWarp * Warp::kRows;
    const bool has_rows = Warp::kOnTensorCores || warp_row < tile.rows;
    T* const queries = shared.queries + (has_rows ? warp_row : 0) * H::kStride;
    float* const scratch = reinterpret_cast<float*>(&shared + 1) + threadIdx.x / kWarp * Warp::kScratchFloats;
    Warp warp;
#pragma unroll 1
    for (int at = begin, is_last = false; !is_last; at += kKeys) {
        wait_for_copies();
        __syncthreads();
        is_last = at + kKeys >= piece.end;
        load_tile<H>(shared.values, kKeys, kThreads, [&](int key) { return sources(at)[key].value; });
        if (!is_last) locate(at + kKeys);
        if (has_rows) warp.score(queries, shared.keys);

        wait_for_copies();
        __syncthreads();
        if (!is_last) {
            load_tile<H>(shared.keys, kKeys, kThreads, [&](int key) { return sources(at + kKeys)[key].key; });
        }
        if (!has_rows) continue;
        warp.cap(call.scale, call.softcap);
        // Most steps need no mask: the last row sees their first key, and the first row their last.
        if (at < shared.visible[kRows - 1].x || at + kKeys > shared.visible[0].y) {
            warp.mask(at, [&](int row) { return shared.visible[warp_row + row]; });
        }
        warp.weigh(score_factor(call.scale, call.softcap));
        warp.mix(shared.values, scratch);
    }
    if (!has_rows) return;
    if (piece.slot >= 0) {
        const auto place = [&](int row) { return plan.partial(piece.slot, piece.place.kv_head, warp_row + row); };
        warp.save_partials(piece.rows - warp_row, place);
        return;
    }

    // The results pass through the warp's own queries, so that they leave in whole chunks.
    Warp::for_rows([&](int slab, int half) {
        const int row = Warp::row(slab, half);
        const float max = warp.softmax[slab][half].max;
        const float sink = sink_weight<T>(call, piece.place.kv_head, piece.first_row + warp_row + row, max);
        warp.store_row(queries + row * H::kStride, slab, half, 1 / (warp.total(slab, half) + sink));
    });
    __syncwarp();
    const int column = Warp::lane() % H::kLanes * H::kChunk;
    const int warp_rows = min(Warp::kRows, piece.rows - warp_row);
    for (int row = Warp::lane() / H::kLanes; row < warp_rows; row += kWarp / H::kLanes) {
        const int64_t offset = sequence().query_offset(piece.first_row + warp_row + row);
        T* const to = static_cast<T*>(call.output) + offset + column;
#pragma unroll
        for (int at = 0; at < H::kSize; at += H::kLanes * H::kChunk) {
            *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<uint4*>(queries + row * H::kStride + column + at);
        }
    }
}

// Without the 1, ptxas spills a few of fp32's registers to fit one more block on a multiprocessor. 0 lets it choose.
template <class H>
__global__ void __launch_bounds__(Tiling<H>::kThreads, Tiling<H>::Warp::kOnTensorCores ? 0 : 1)
    prefill_kernel(const Plan plan) {
    let_next_kernel_start();
    auto& shared = *reinterpret_cast<typename Tiling<H>::Shared*>(shared_memory());
    for_pieces<Tiling<H>>(plan, shared.progress, [&] { attend<H>(plan, shared); });
}

}  // namespace

int prefill(const TwostrokeAttention& call, void* stream) {
    return with_head(call, [&](auto head) {
        using H = decltype(head);
        const int tiles = first_tile(call.sequences, call.tokens, group_of(call), Tiling<H>::kRows);
        return launch_tiles(kernel_of<Tiling<H>>(prefill_kernel<H>), call, tiles, stream);
    });
}

}  // namespace twostroke

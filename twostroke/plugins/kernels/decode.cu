// Attention for one new token a sequence. A block takes one split of one sequence's keys for one K/V head, with that
// head's whole group of queries as the rows of its tile. Where a sequence has several splits, a second kernel merges
// them.
#include <algorithm>
#include <launch.cuh>

#include "attention.cuh"
#include "warp_attention.cuh"

namespace twostroke {
namespace {

constexpr int kMostWarps = 8;
constexpr int kMostThreads = kMostWarps * kWarp;
constexpr int kWarpKeys = 16;
constexpr int kMostKeyWarps = 4;
constexpr int kMostKeys = kMostKeyWarps * kWarpKeys;  // in a tile
constexpr int kLeastSplitKeys = 2 * kMostKeys;        // merging a shorter split costs more than it saves
constexpr int kMostSplits = 128;                      // of one sequence
constexpr int kMostPartials = 1024;                   // splits of all sequences; this bounds the workspace
constexpr int kMergeThreads = 256;

template <class H>
using DecodeWarp = WarpAttention<H, 1, kWarpKeys>;

struct Plan {
    TwostrokeAttention call;
    int row_warps, key_warps;  // a block's warps, across its queries and across a tile's keys
    int row_blocks;            // 1, unless the group outgrows a block
    int splits;                // launched for each sequence
};

// How a sequence's real length, which only the device knows, falls into the splits that were launched.
struct Splits {
    int begin, end, keys_each, used;

    __device__ __forceinline__ Splits(const Plan& plan, int sequence) {
        end = plan.call.cached_lengths[sequence] + 1;
        begin = plan.call.window ? max(0, end - plan.call.window) : 0;
        keys_each = max(kLeastSplitKeys, ceil_div(end - begin, plan.splits * kMostKeys) * kMostKeys);
        used = ceil_div(end - begin, keys_each);
    }
};

// The workspace is [sequences * heads, splits] partial results.
__device__ __forceinline__ float* partial_row(const Plan& plan, int query, int split) {
    const int64_t row = int64_t{query} * plan.splits + split;
    return static_cast<float*>(plan.call.workspace) + row * partial_floats(plan.call.head_size);
}

// Without the 1, ptxas spills a few registers to fit two of the largest blocks on a multiprocessor.
template <class H>
__global__ void __launch_bounds__(kMostThreads, 1) decode_kernel(const Plan plan) {
    using T = typename H::T;
    using Warp = DecodeWarp<H>;
    const TwostrokeAttention& call = plan.call;
    let_next_kernel_start();

    // Neighbouring blocks take neighbouring heads, which lie side by side in the cache.
    const int kv_head = blockIdx.x % call.kv_heads, row_block = blockIdx.x / call.kv_heads % plan.row_blocks;
    const int piece = blockIdx.x / (call.kv_heads * plan.row_blocks);
    const int split = piece % plan.splits, index = piece / plan.splits;
    const Splits splits(plan, index);
    if (split >= splits.used) return;
    const Sequence<H> sequence{{index, kv_head, index, splits.end - 1}, call};
    const int begin = splits.begin + split * splits.keys_each, end = min(begin + splits.keys_each, splits.end);

    const int threads = blockDim.x, tile_rows = plan.row_warps * Warp::kRows, tile_keys = plan.key_warps * kWarpKeys;
    const int rows = min(tile_rows, sequence.group() - row_block * tile_rows);
    const int first_query = index * call.heads + kv_head * sequence.group() + row_block * tile_rows;
    T* const queries = reinterpret_cast<T*>(shared_memory());
    T* const keys = queries + tile_rows * H::kStride;
    T* const values = keys + tile_keys * H::kStride;
    auto* const sources = reinterpret_cast<KeyValue<T>*>(values + tile_keys * H::kStride);
    float* const scratch = reinterpret_cast<float*>(sources + tile_keys) + threadIdx.x / kWarp * Warp::kScratchFloats;

    const auto locate = [&](int at) {
        if (int(threadIdx.x) < tile_keys) sources[threadIdx.x] = sequence.locate(at + threadIdx.x, end);
    };
    const auto load_keys = [&] { load_tile<H>(keys, tile_keys, threads, [&](int i) { return sources[i].key; }); };
    const auto load_values = [&] { load_tile<H>(values, tile_keys, threads, [&](int i) { return sources[i].value; }); };

    load_tile<H>(queries, tile_rows, threads, [&](int row) {
        return static_cast<const T*>(call.query) + int64_t{first_query + min(row, rows - 1)} * H::kSize;
    });
    locate(begin);
    __syncthreads();
    load_keys();
    load_values();
    if (split == splits.used - 1 && row_block == 0) sequence.template append<1>(0, 1);

    // Memory is the limit here, so each buffer is refilled as soon as it has been read.
    const int key_warp = threadIdx.x / kWarp % plan.key_warps, warp_key = key_warp * kWarpKeys;
    const int warp_row = threadIdx.x / kWarp / plan.key_warps * Warp::kRows;
    Warp warp;
#pragma unroll 1
    for (int at = begin; at < end; at += tile_keys) {
        const bool is_last = at + tile_keys >= end, has_keys = at + warp_key < end;
        wait_for_copies();
        __syncthreads();
        if (!is_last) locate(at + tile_keys);
        if (has_keys) warp.score(queries + warp_row * H::kStride, keys + warp_key * H::kStride);
        __syncthreads();
        if (!is_last) load_keys();
        if (has_keys) {
            const float factor = warp.cap(call.scale, call.softcap);
            if (is_last) warp.mask(at + warp_key, [&](int) { return int2{0, end}; });
            warp.weigh(factor);
            warp.mix(values + warp_key * H::kStride, scratch);
        }
        __syncthreads();
        if (!is_last) load_values();
    }

    // The warps' results take the tiles' place, as [rows, key_warps] partial results.
    const auto warp_partial = [&](int row, int part) {
        return reinterpret_cast<float*>(shared_memory()) + (row * plan.key_warps + part) * partial_floats(H::kSize);
    };
    Warp::for_rows([&](int slab, int half) {
        const float sum = warp.total(slab, half);
        const int row = warp_row + Warp::row(slab, half);
        if (row >= rows) return;
        float* const to = warp_partial(row, key_warp);
        warp.store_row(to, slab, half, 1);
        if (Warp::column(0) == 0) store_pair(to + H::kSize, warp.softmax[slab][half].max, sum);
    });
    __syncthreads();
#pragma unroll 1
    for (int at = 4 * threadIdx.x; at < rows * H::kSize; at += 4 * threads) {
        const int row = at / H::kSize, column = at % H::kSize;
        Partial partial;
#pragma unroll 1
        for (int part = 0; part < plan.key_warps; ++part) partial.merge(warp_partial(row, part), H::kSize, column);
        if (splits.used == 1) {
            partial.finish(static_cast<T*>(call.output) + int64_t{first_query + row} * H::kSize, column);
        } else {
            partial.save(partial_row(plan, first_query + row, split), H::kSize, column);
        }
    }
}

// A block takes one query. Teams of head_size / 4 threads share out its splits, and the first team merges the teams.
template <class T>
__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const Plan plan) {
    wait_for_previous_kernel();
    const int query = blockIdx.x, size = plan.call.head_size;
    const int used = Splits(plan, query / plan.call.heads).used;
    if (used == 1) return;
    const int teams = min(used, 4 * kMergeThreads / size), team = 4 * threadIdx.x / size;
    const int column = 4 * threadIdx.x % size;
    float* const shared = reinterpret_cast<float*>(shared_memory());

    Partial partial;
    if (team < teams) {
#pragma unroll 4
        for (int split = team; split < used; split += teams) {
            partial.merge(partial_row(plan, query, split), size, column);
        }
        partial.save(shared + team * partial_floats(size), size, column);
    }
    __syncthreads();
    if (team > 0) return;
    for (int other = 1; other < teams; ++other) partial.merge(shared + other * partial_floats(size), size, column);
    partial.finish(static_cast<T*>(plan.call.output) + int64_t{query} * size, column);
}

template <class H>
int shared_bytes(const Plan& plan, int group) {
    const int rows = plan.row_warps * DecodeWarp<H>::kRows, keys = plan.key_warps * kWarpKeys;
    const int tiles = (rows + 2 * keys) * H::kRowBytes + keys * sizeof(KeyValue<typename H::T>);
    const int scratch = plan.row_warps * plan.key_warps * DecodeWarp<H>::kScratchFloats * sizeof(float);
    const int partials = std::min(rows, group) * plan.key_warps * partial_floats(H::kSize) * sizeof(float);
    return std::max(tiles + scratch, partials);
}

template <class H>
int launch_decode(const TwostrokeAttention& call, void* stream) {
    const int group = call.heads / call.kv_heads, slabs = ceil_div(group, DecodeWarp<H>::kRows);
    Plan plan{call, std::min(slabs, kMostWarps), kMostKeyWarps, 1, 1};
    while (plan.row_warps * plan.key_warps > kMostWarps || shared_bytes<H>(plan, group) > kSharedLimit) {
        if (plan.key_warps > 1) {
            plan.key_warps /= 2;
        } else {
            --plan.row_warps;
        }
    }
    plan.row_blocks = ceil_div(slabs, plan.row_warps);
    Grid grid{int64_t{call.sequences} * call.kv_heads * plan.row_blocks, plan.row_warps * plan.key_warps * kWarp,
              shared_bytes<H>(plan, group)};

    // As many splits as run at once: a second wave of blocks would leave most of the chip idle.
    int resident;
    if (int error = resident_blocks(decode_kernel<H>, grid, resident)) return error;
    const int capacity = call.table_width * call.page_size;
    const int most_keys = call.window ? std::min(call.window, capacity) : capacity;
    plan.splits = std::max(1, std::min({int(resident / grid.blocks), ceil_div(most_keys, kLeastSplitKeys), kMostSplits,
                                        kMostPartials / call.sequences}));
    grid.blocks *= plan.splits;
    if (int error = launch(decode_kernel<H>, grid, stream, plan)) return error;
    if (plan.splits == 1) return 0;
    const int merge_bytes = 4 * kMergeThreads / H::kSize * partial_floats(H::kSize) * sizeof(float);
    const Grid merge_grid{int64_t{call.sequences} * call.heads, kMergeThreads, merge_bytes};
    return launch(merge_kernel<typename H::T>, merge_grid, stream, plan, Start::kEarly);
}

}  // namespace

int decode(const TwostrokeAttention& call, void* stream) {
    if (!is_aligned(call.workspace, 16)) return kBadPointer;
    return with_head(call, [&](auto head) { return launch_decode<decltype(head)>(call, stream); });
}

}  // namespace twostroke

size_t twostroke_attention_workspace(int32_t sequences, int32_t heads, int32_t head_size) {
    using namespace twostroke;
    if (sequences < 1 || heads < 1 || head_size < 1) return 0;
    const size_t partials = std::min<int64_t>(int64_t{sequences} * kMostSplits, kMostPartials);
    return partials * heads * partial_floats(head_size) * sizeof(float);
}

// Where queries, keys and values live, and how they reach shared memory.
#pragma once

#include <ptx.cuh>

#include "twostroke.h"

namespace twostroke {

template <class Element, int HeadSize>
struct Head {
    using T = Element;
    static constexpr int kSize = HeadSize;
    static constexpr int kChunk = 16 / sizeof(T);  // elements in one copy
    static constexpr int kChunks = kSize / kChunk;
    // An odd number of chunks to a row of shared memory puts the same chunk of any 8 rows in different banks.
    static constexpr int kStride = kSize + kChunk;
    static constexpr int kRowBytes = kStride * sizeof(T);
    // The threads that copy one row.
    static constexpr int kLanes = kChunks % 16 == 0 ? 16 : kChunks % 8 == 0 ? 8 : kChunks % 4 == 0 ? 4 : 2;
};

template <class T>
struct KeyValue {
    const T* key;
    const T* value;
};

// Starts to fill a tile. `source(row)` is where a row comes from.
template <class H, class Source>
__device__ __forceinline__ void load_tile(typename H::T* tile, int rows, int threads, Source source) {
    const int own_row = threadIdx.x / H::kLanes, column = threadIdx.x % H::kLanes * H::kChunk;
    const int step = threads / H::kLanes;
    // Sources come in batches: the copies would otherwise wait for each lookup in turn.
    constexpr int kBatch = H::kLanes / 2;
    for (int first = 0; first < rows; first += kBatch * step) {
        // The first test folds away where the counts are constants.
        const auto exists = [&](int i) { return first + (i + 1) * step <= rows || first + i * step + own_row < rows; };
        const typename H::T* from[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) from[i] = source(exists(i) ? first + i * step + own_row : 0) + column;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
            if (!exists(i)) break;
#pragma unroll
            for (int at = 0; at < H::kSize; at += H::kLanes * H::kChunk) {
                copy_async(tile + (first + i * step + own_row) * H::kStride + column + at, from[i] + at);
            }
        }
    }
}

// The query heads to a K/V head.
__host__ __device__ inline int group_of(const TwostrokeAttention& call) { return call.heads / call.kv_heads; }

// Among the [tokens * heads] of the queries and of the output, for a sequence whose tokens begin at `start`.
__device__ __forceinline__ unsigned query_number(const TwostrokeAttention& call, int start, int kv_head, unsigned row) {
    const unsigned group = group_of(call);
    return (start + row / group) * call.heads + kv_head * group + row % group;
}

struct Place {
    int index, kv_head;
    int start;   // of the sequence's new tokens, among the packed ones
    int cached;  // tokens before them
};

// One sequence, as one K/V head sees it. Its query rows are its new tokens times that head's group of query heads.
template <class H>
struct Sequence : Place {
    using T = typename H::T;

    const TwostrokeAttention& call;

    // Unsigned, since signs would cost instructions and registers.
    __device__ static __forceinline__ int64_t offset(uint64_t token, unsigned heads, unsigned head) {
        return (token * heads + head) * H::kSize;
    }

    __device__ __forceinline__ int64_t query_offset(unsigned row) const {
        return uint64_t{query_number(call, start, kv_head, row)} * H::kSize;
    }

    __device__ __forceinline__ int64_t packed_offset(unsigned token) const {
        return offset(start + token, call.kv_heads, kv_head);
    }

    __device__ __forceinline__ int64_t cache_offset(unsigned position) const {
        const unsigned size = call.page_size;
        const unsigned page = call.page_table[int64_t{index} * call.table_width + position / size];
        return offset(uint64_t{page} * size + position % size, call.kv_heads, kv_head);
    }

    // New tokens are read from the packed inputs, so no block waits for another to write the cache. A position past
    // `end` repeats the last key: an unused slot may hold NaN, which a weight of 0 would not stop.
    __device__ __forceinline__ KeyValue<T> locate(int position, int end) const {
        position = min(position, end - 1);
        const bool is_new = position >= cached;
        const int64_t at = is_new ? packed_offset(position - cached) : cache_offset(position);
        return {static_cast<const T*>(is_new ? call.key : call.key_cache) + at,
                static_cast<const T*>(is_new ? call.value : call.value_cache) + at};
    }

    // Writes new tokens [first, end) to the caches. A thread loads `Batch` chunks before it stores any, to wait once.
    template <int Batch>
    __device__ __forceinline__ void append(int first, int end) const {
        const int chunks = (end - first) * H::kChunks;
#pragma unroll 1
        for (int base = threadIdx.x; base < chunks; base += Batch * blockDim.x) {
            uint4 keys[Batch], values[Batch];
            int64_t to[Batch];
#pragma unroll
            for (int i = 0; i < Batch; ++i) {
                const int chunk = min(base + i * int(blockDim.x), chunks - 1);
                const int token = first + chunk / H::kChunks, column = chunk % H::kChunks * H::kChunk;
                const int64_t from = packed_offset(token) + column;
                keys[i] = *reinterpret_cast<const uint4*>(static_cast<const T*>(call.key) + from);
                values[i] = *reinterpret_cast<const uint4*>(static_cast<const T*>(call.value) + from);
                to[i] = cache_offset(cached + token) + column;
            }
#pragma unroll
            for (int i = 0; i < Batch; ++i) {
                if (base + i * int(blockDim.x) < chunks) {
                    *reinterpret_cast<uint4*>(static_cast<T*>(call.key_cache) + to[i]) = keys[i];
                    *reinterpret_cast<uint4*>(static_cast<T*>(call.value_cache) + to[i]) = values[i];
                }
            }
        }
    }
};

}  // namespace twostroke

// How an attention call's work is divided among blocks, from lengths that only the device knows.
//
// A *tile* is some of one sequence's query rows, and a *step* is as many of its keys as a kernel takes at once. The
// steps of all tiles are laid end to end, and that line is cut into equal *shares*. A block takes one share, for one
// K/V head. A *piece* is the part of one tile that lies in one share. Where a tile falls into several pieces, each
// leaves a partial result in the workspace, and merge.cu joins them.
#pragma once

#include "softmax.cuh"
#include "tiles.cuh"

namespace twostroke {

constexpr int kSetupSteps = 1;  // stand in the line before each tile's own, for the time that it takes to begin one
constexpr int kLeastShare = 2;  // steps; merging a shorter share costs more than it saves
constexpr int kMostShares = 1024;

// A tile that was cut, as each of its pieces but the first describes it to the merge.
struct alignas(16) Cut {
    int first_share, pieces;  // no pieces if the share continues no tile
    int start, first_row, rows;
};

struct Plan {
    TwostrokeAttention call;
    int tiles;      // how many numbers they have; some go unused
    int shares;     // launched for each K/V head; 0 if each tile has a block to itself
    int slot_rows;  // the most that a tile of this call can have

    // The workspace holds a Cut for each share, then [slots, kv_heads, slot_rows] partial results. A share has two
    // slots: for the tile that it continues, and for the one that it leaves unfinished.
    __device__ __forceinline__ Cut* cuts() const { return static_cast<Cut*>(call.workspace); }

    __device__ static __forceinline__ int slot(int share, int first_share) {
        return 2 * share + (share == first_share);
    }

    __device__ __forceinline__ float* partial(int slot, int kv_head, int row) const {
        const int number = (slot * call.kv_heads + kv_head) * slot_rows + row;
        return reinterpret_cast<float*>(cuts() + kMostShares) + number * partial_floats(call.head_size);
    }
};

struct Tile {
    Place place;
    int tokens;           // all the sequence's new ones
    int first_row, rows;  // no rows if the number is unused, or the sequence is the other kernel's

    // A row's first key, and the one after its last. Rows past the last repeat it.
    __device__ __forceinline__ int2 visible(const TwostrokeAttention& call, int row) const {
        const int position = place.cached + unsigned(first_row + min(row, rows - 1)) / unsigned(group_of(call));
        const int first = call.window ? max(0, position - call.window + 1) : 0;
        const int ahead = place.cached + tokens - position;  // the token itself, and those after it
        return {first, position + (call.causal ? 1 : call.window ? min(call.window, ahead) : ahead)};
    }

    // Likewise, for all its rows together.
    __device__ __forceinline__ int2 keys(const TwostrokeAttention& call) const {
        return {visible(call, 0).x, visible(call, rows - 1).y};
    }
};

// A sequence with all its rows.
__device__ __forceinline__ Tile whole_sequence(const TwostrokeAttention& call, int index) {
    const int start = call.query_offsets[index];
    const int tokens = call.query_offsets[index + 1] - start;
    const int cached = call.key_cache ? call.cached_lengths[index] : 0;
    // Neighbouring blocks take neighbouring heads, which lie side by side in the cache.
    const int kv_head = blockIdx.x % call.kv_heads;
    return {{index, kv_head, start, cached}, tokens, 0, tokens * group_of(call)};
}

struct Piece : Tile {
    int begin, end;  // keys
    int slot;        // for its partial result, or -1 if it is the whole tile
    bool is_first;   // of its tile
};

// How far a block has come through its share. Positions count steps along the line.
struct Cursor {
    int share_steps;  // 0 without shares
    int position, end;
    int tile, tile_position;  // the first tile that may lie ahead, and where it begins
};

// Lives in shared memory: the prefill kernel has no registers to spare for it.
struct Progress {
    Piece piece;
    Cursor cursor;
};

// The sum over the lanes up to this one.
__device__ __forceinline__ int running_sum(int own) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
        const int other = __shfl_up_sync(kAllLanes, own, distance);
        if (int(threadIdx.x % kWarp) >= distance) own += other;
    }
    return own;
}

// A block's first warp finds its pieces, with a tile to each lane. `Tiling` gives kKeys and tile(call, number).
template <class Tiling>
struct Divider {
    const Plan& plan;

    __device__ __forceinline__ int share() const { return blockIdx.x / plan.call.kv_heads; }

    // The blocks of the other heads would write the same.
    __device__ __forceinline__ void record(const Cut& cut) const {
        if (threadIdx.x == 0 && blockIdx.x % plan.call.kv_heads == 0) plan.cuts()[share()] = cut;
    }

    // What a tile takes of the line.
    __device__ __forceinline__ int length(int number) const {
        if (number >= plan.tiles) return 0;
        const Tile tile = Tiling::tile(plan.call, number);
        if (tile.rows <= 0) return 0;
        const int2 keys = tile.keys(plan.call);
        return kSetupSteps + ceil_div(keys.y - keys.x, Tiling::kKeys);
    }

    __device__ __forceinline__ Cursor start() const {
        record({});
        int own_steps = 0;
        int own_tiles = 0;
#pragma unroll 1
        for (int number = threadIdx.x; number < plan.tiles; number += kWarp) {
            const int steps = length(number);
            own_steps += steps;
            own_tiles += steps > 0;
        }
        const int steps = __reduce_add_sync(kAllLanes, own_steps);
        const int tiles = __reduce_add_sync(kAllLanes, own_tiles);

        // With a whole number of shares to a tile, like tiles are cut alike. Blocks then read a sequence's keys at the
        // same time, and find them in the L2 cache. That is worth idling a few blocks.
        const int spare = plan.shares % max(tiles, 1);
        const int shares = 8 * spare <= plan.shares ? plan.shares - spare : plan.shares;
        const int share_steps = max(kLeastShare, ceil_div(steps, shares));
        const int position = share() * share_steps;
        return {share_steps, position, min(position + share_steps, steps), 0, 0};
    }

    // Moves the cursor to the tile in which its position lies, and returns that tile's length.
    __device__ __forceinline__ int seek(Cursor& cursor) const {
#pragma unroll 1
        while (true) {
            const int own = length(cursor.tile + threadIdx.x);
            const bool is_behind = cursor.tile_position + running_sum(own) <= cursor.position;
            const int behind = __reduce_add_sync(kAllLanes, int(is_behind));
            cursor.tile += behind;
            cursor.tile_position += __reduce_add_sync(kAllLanes, is_behind ? own : 0);
            if (behind < kWarp) return __shfl_sync(kAllLanes, own, behind);
        }
    }

    // Has no rows if the share holds no more.
    __device__ __forceinline__ Piece next(Cursor& cursor) const {
        if (cursor.position >= cursor.end) return {};
        const int steps = seek(cursor) - kSetupSteps;
        const int origin = cursor.tile_position + kSetupSteps;
        const int first_step = max(cursor.position - origin, 0);
        const int end_step = min(cursor.end - origin, steps);
        if (end_step <= first_step) return {};
        const Tile tile = Tiling::tile(plan.call, cursor.tile);
        cursor.position = origin + end_step;

        const int first_share = origin / cursor.share_steps;
        const int pieces = (origin + steps - 1) / cursor.share_steps - first_share + 1;
        if (first_step > 0) record({first_share, pieces, tile.place.start, tile.first_row, tile.rows});
        const int2 keys = tile.keys(plan.call);
        const int begin = keys.x + first_step * Tiling::kKeys;
        const int end = min(keys.x + end_step * Tiling::kKeys, keys.y);
        return {tile, begin, end, pieces > 1 ? Plan::slot(share(), first_share) : -1, first_step == 0};
    }

    // Without shares. Later tiles see more keys, so they start first.
    __device__ __forceinline__ Piece whole_tile() const {
        const Tile tile = Tiling::tile(plan.call, plan.tiles - 1 - share());
        const int2 keys = tile.keys(plan.call);
        return {tile, keys.x, keys.y, -1, true};
    }
};

// Calls attend() for each of the block's pieces, which it finds in `progress`. Every thread must call it.
template <class Tiling, class Attend>
__device__ __forceinline__ void for_pieces(const Plan& plan, Progress& progress, Attend attend) {
    const Divider<Tiling> divider{plan};
    Cursor cursor{};
    if (threadIdx.x < kWarp && plan.shares) cursor = divider.start();
#pragma unroll 1
    while (true) {
        if (threadIdx.x < kWarp) {
            const Piece piece = cursor.share_steps ? divider.next(cursor) : divider.whole_tile();
            if (threadIdx.x == 0) progress = {piece, cursor};
        }
        __syncthreads();
        if (progress.piece.rows <= 0) return;
        attend();
        cursor = progress.cursor;
        if (cursor.position >= cursor.end) return;
        __syncthreads();
    }
}

}  // namespace twostroke

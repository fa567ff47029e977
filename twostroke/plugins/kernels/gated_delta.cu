// The gated delta rule. Both kernels read a row of the state once, keep it in registers and write it once.
#include <math.h>

#include <launch.cuh>

#include "delta_rows.cuh"

namespace twostroke {
namespace {

// For a batch in which every sequence has one token. All its loads are in flight together.
template <class T, class Layout>
__global__ void __launch_bounds__(kRowThreads) delta_step_kernel(const TwostrokeGatedDelta call) {
    const BlockRows<T, Layout> rows(call);
    const int token = rows.sequence;
    const int write_slot = call.write_slots[rows.sequence];
    typename Layout::Part state[Layout::kRows];
    rows.load_state(state);
    auto query = rows.load_vector(call.query, token);
    auto key = rows.load_vector(call.key, token);
    RowInput inputs[Layout::kRows];
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) inputs[i] = rows.load_input(token, rows.own_row(i));

    const float overlap = rows.prepare(query, key);
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) {
        inputs[i].overlap = overlap;
        if (call.decay_size > 1) {
            Layout::scale(state[i], Layout::exp(rows.load_decays(token, rows.head_of(rows.own_row(i)))));
        } else {
            Layout::scale(state[i], inputs[i].gate);
        }
    }
    if (call.delta) {
        rows.template step<true>(state, query, key, inputs, token);
    } else {
        rows.template step<false>(state, query, key, inputs, token);
    }
    rows.store_state(state, write_slot);
}

constexpr int kMostTileTokens = 16;
constexpr int kTileBytes = 24 * 1024;  // for each of the two tiles

struct Scan {
    TwostrokeGatedDelta call;
    int tile_tokens;
    int gate_heads;  // the most heads in a block, if each key channel has its own decay; otherwise 0
};

// One token's inputs in shared memory, as fp32 and ready to use. Each head's gates follow it.
template <class Layout>
struct Staged {
    RowInput inputs[Layout::kBlockRows];
    float query[Layout::kColumns];
    float key[Layout::kColumns];

    static __host__ __device__ int bytes(int gate_heads) {
        return sizeof(Staged) + gate_heads * Layout::kColumns * sizeof(float);
    }
    __device__ float* gates(int head) { return reinterpret_cast<float*>(this + 1) + head * Layout::kColumns; }
};

// Consecutive tokens of one sequence.
template <class Layout>
struct Tile {
    char* memory;
    int token_bytes;
    int first_token;
    int tokens;

    __device__ Staged<Layout>& operator[](int rank) const {
        return *reinterpret_cast<Staged<Layout>*>(memory + rank * token_bytes);
    }
};

// A group of lanes takes a token.
template <class T, class Layout>
__device__ __forceinline__ void stage_tokens(const BlockRows<T, Layout>& rows, const Tile<Layout>& tile) {
    constexpr int kLaneRows = ceil_div(Layout::kBlockRows, Layout::kLanes);
    for (int first = 0; first < tile.tokens; first += Layout::kGroups) {
        const int rank = first + Layout::group();
        const int token = tile.first_token + min(rank, tile.tokens - 1);  // a spare group still takes part in shuffles
        auto query = rows.load_vector(rows.call.query, token);
        auto key = rows.load_vector(rows.call.key, token);
        RowInput inputs[kLaneRows];
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
            inputs[i] = rows.load_input(token, rows.first_row + i * Layout::kLanes + Layout::lane());
        }
        const float overlap = rows.prepare(query, key);
        if (rank >= tile.tokens) continue;
        Layout::store(query, tile[rank].query);
        Layout::store(key, tile[rank].key);
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
            const int row = i * Layout::kLanes + Layout::lane();
            inputs[i].overlap = overlap;
            if (row < Layout::kBlockRows) tile[rank].inputs[row] = inputs[i];
        }
    }
}

// A group of lanes takes one head of one token, and several of those at a time, so that their loads overlap.
template <class T, class Layout>
__device__ __forceinline__ void stage_gates(const BlockRows<T, Layout>& rows, const Tile<Layout>& tile) {
    constexpr int kTogether = 16 / Layout::kOwn;
    const int first_head = rows.head_of(rows.first_row);
    const int heads = rows.head_of(rows.last_row) - first_head + 1;
    const int count = tile.tokens * heads;
    for (int first = Layout::group(); first < count; first += kTogether * Layout::kGroups) {
        typename Layout::Part decays[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
            const int index = min(first + i * Layout::kGroups, count - 1);
            decays[i] = rows.load_decays(tile.first_token + index / heads, first_head + index % heads);
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
            const int index = first + i * Layout::kGroups;
            if (index < count) Layout::store(Layout::exp(decays[i]), tile[index / heads].gates(index % heads));
        }
    }
}

template <bool Delta, class T, class Layout>
__device__ __forceinline__ void scan_tile(const BlockRows<T, Layout>& rows, const Tile<Layout>& tile,
                                          typename Layout::Part (&state)[Layout::kRows]) {
    int heads[Layout::kRows];
#pragma unroll
    for (int i = 0; i < Layout::kRows; ++i) heads[i] = rows.head_of(rows.own_row(i)) - rows.head_of(rows.first_row);
    for (int rank = 0; rank < tile.tokens; ++rank) {
        Staged<Layout>& staged = tile[rank];
        const auto query = Layout::load(staged.query);
        const auto key = Layout::load(staged.key);
        RowInput inputs[Layout::kRows];
#pragma unroll
        for (int i = 0; i < Layout::kRows; ++i) {
            inputs[i] = staged.inputs[Layout::group() * Layout::kRows + i];
            if (rows.call.decay_size > 1) {
                Layout::scale(state[i], Layout::load(staged.gates(heads[i])));
            } else {
                Layout::scale(state[i], inputs[i].gate);
            }
        }
        rows.template step<Delta>(state, query, key, inputs, tile.first_token + rank);
    }
}

// For any batch. Half of the block holds the rows and goes through a tile of tokens, while the other half stages the
// next tile. So the steps, which must go one after the other, never wait for global memory.
template <class T, class Layout>
__global__ void __launch_bounds__(2 * kRowThreads, Layout::kOwn == 8 ? 3 : 2) delta_scan_kernel(const Scan scan) {
    const TwostrokeGatedDelta& call = scan.call;
    const BlockRows<T, Layout> rows(call);
    const int start = call.query_offsets[rows.sequence];
    const int end = call.query_offsets[rows.sequence + 1];
    const int tiles = ceil_div(end - start, scan.tile_tokens);
    const int token_bytes = Staged<Layout>::bytes(scan.gate_heads);
    const auto tile = [&](int index) {
        const int first_token = start + index * scan.tile_tokens;
        char* const memory = shared_memory() + index % 2 * scan.tile_tokens * token_bytes;
        return Tile<Layout>{memory, token_bytes, first_token, min(scan.tile_tokens, end - first_token)};
    };

    const bool holds_rows = threadIdx.x < kRowThreads;
    typename Layout::Part state[Layout::kRows] = {};
    if (holds_rows) rows.load_state(state);
    for (int turn = 0; turn <= tiles; ++turn) {
        if (holds_rows && turn > 0) {
            if (call.delta) {
                scan_tile<true>(rows, tile(turn - 1), state);
            } else {
                scan_tile<false>(rows, tile(turn - 1), state);
            }
        } else if (!holds_rows && turn < tiles) {
            stage_tokens(rows, tile(turn));
            if (call.decay_size > 1) stage_gates(rows, tile(turn));
            // These threads have no state. Saying so lets the compiler stage in its registers.
#pragma unroll
            for (int i = 0; i < Layout::kRows; ++i) state[i] = {};
        }
        __syncthreads();
    }
    if (holds_rows) rows.store_state(state, call.write_slots[rows.sequence]);
}

template <class T, class Layout>
int launch_rows(const TwostrokeGatedDelta& call, void* stream) {
    const int64_t blocks = BlockRows<T, Layout>::blocks(call);
    if (call.tokens == call.sequences) {
        return launch(delta_step_kernel<T, Layout>, {blocks, kRowThreads, 0}, stream, call);
    }
    const int gate_heads = call.decay_size > 1 ? 1 + ceil_div(Layout::kBlockRows - 1, call.value_size) : 0;
    const int token_bytes = Staged<Layout>::bytes(gate_heads);  // at most 19 KiB
    const int tile_tokens = kMostTileTokens * token_bytes <= kTileBytes ? kMostTileTokens : kTileBytes / token_bytes;
    const Grid grid{blocks, 2 * kRowThreads, 2 * tile_tokens * token_bytes};
    return launch(delta_scan_kernel<T, Layout>, grid, stream, Scan{call, tile_tokens, gate_heads});
}

// With 16 rows to a block, 16 heads of 128 by 128 give nearly every processor of an H100 a block.
template <class T>
int choose_layout(const TwostrokeGatedDelta& call, void* stream) {
    if (call.key_size % 4) return launch_rows<T, RowLayout<32, 2, 1, false>>(call, stream);
    if (call.key_size <= 16) return launch_rows<T, RowLayout<4, 1, 1>>(call, stream);
    if (call.key_size <= 64) return launch_rows<T, RowLayout<8, 2, 2>>(call, stream);
    if (call.key_size <= 128) return launch_rows<T, RowLayout<16, 2, 2>>(call, stream);
    return launch_rows<T, RowLayout<16, 4, 2>>(call, stream);
}

int check(const TwostrokeGatedDelta& call) {
    if (int error = check_batch(call)) return error;
    if (call.key_heads < 1 || call.heads < 1 || call.heads % call.key_heads) return kBadShape;
    if (call.value_size < 1 || int64_t{call.heads} * call.value_size > kMostCount) return kBadShape;
    if (call.key_size < 1 || call.key_size > TWOSTROKE_MAX_KEY_SIZE) return kBadKeySize;
    if (call.decay_size != 1 && call.decay_size != call.key_size) return kBadDecay;
    if (!(call.scale > 0) || call.scale == INFINITY) return kBadOption;
    const void* const tensors[] = {call.query, call.key, call.value, call.decay, call.beta, call.state, call.output};
    for (const void* pointer : tensors) {
        if (!is_aligned(pointer, 16)) return kBadPointer;
    }
    return 0;
}

}  // namespace
}  // namespace twostroke

int twostroke_gated_delta(const TwostrokeGatedDelta* call, void* stream) {
    using namespace twostroke;
    if (!call) return kBadPointer;
    if (int error = check(*call)) return error;
    if (call->dtype == TWOSTROKE_FP32) return choose_layout<float>(*call, stream);
    return call->dtype == TWOSTROKE_FP16 ? choose_layout<Fp16>(*call, stream) : choose_layout<Bf16>(*call, stream);
}

// The gated delta rule's state in registers, and one token's step on it.
//
// A row of the state is the key_size numbers of one value channel of one head. Rows never meet, so a block may take any
// of them. A key head's rows, those of all its value heads, lie together in the state, the values and the output.
#pragma once

#include "recurrent.cuh"

namespace twostroke {

constexpr int kRowThreads = 128;  // of a block, those that hold rows

template <class T>
struct alignas(4 * sizeof(T)) Quad {
    T elements[4];
};

// A group of `Lanes` neighbouring lanes holds `Rows` rows. Its lanes take the columns in turn, four at a time, `Quads`
// times. Unless `Aligned`, the key size is no multiple of 4, and global memory is reached one element at a time.
template <int Lanes, int Quads, int Rows, bool Aligned = true>
struct RowLayout {
    static constexpr int kLanes = Lanes;
    static constexpr int kRows = Rows;
    static constexpr int kOwn = 4 * Quads;  // columns in a lane
    static constexpr int kColumns = Lanes * kOwn;
    static constexpr int kGroups = kRowThreads / Lanes;
    static constexpr int kBlockRows = kGroups * Rows;

    // A lane's columns of one row. Those past the key size are zero.
    struct Part {
        float at[kOwn];
    };

    static __device__ __forceinline__ int lane() { return threadIdx.x % Lanes; }
    static __device__ __forceinline__ int group() { return threadIdx.x % kRowThreads / Lanes; }

    template <class T>
    static __device__ __forceinline__ Part load(const T* row, int size = kColumns) {
        Part part;
#pragma unroll
        for (int own = 0; own < kOwn; own += 4) {
            const int column = own * Lanes + 4 * lane();
            Quad<T> quad{};
            if constexpr (Aligned) {
                if (column < size) quad = *reinterpret_cast<const Quad<T>*>(row + column);
            } else {
#pragma unroll
                for (int i = 0; i < 4; ++i) quad.elements[i] = column + i < size ? row[column + i] : T{};
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) part.at[own + i] = to_float(quad.elements[i]);
        }
        return part;
    }

    static __device__ __forceinline__ void store(const Part& part, float* row, int size = kColumns) {
#pragma unroll
        for (int own = 0; own < kOwn; own += 4) {
            const int column = own * Lanes + 4 * lane();
            const float* const four = part.at + own;
            if constexpr (Aligned) {
                if (column < size) *reinterpret_cast<float4*>(row + column) = {four[0], four[1], four[2], four[3]};
            } else {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    if (column + i < size) row[column + i] = four[i];
                }
            }
        }
    }

    // Every lane of the warp must call it, and every lane of the group gets the result.
    static __device__ __forceinline__ float dot(const Part& a, const Part& b) {
        float sum = 0;
#pragma unroll
        for (int own = 0; own < kOwn; ++own) sum += a.at[own] * b.at[own];
#pragma unroll
        for (int bit = 1; bit < Lanes; bit *= 2) sum += __shfl_xor_sync(kAllLanes, sum, bit);
        return sum;
    }

    static __device__ __forceinline__ void scale(Part& part, float factor) {
#pragma unroll
        for (int own = 0; own < kOwn; ++own) part.at[own] *= factor;
    }

    static __device__ __forceinline__ void scale(Part& part, const Part& factors) {
#pragma unroll
        for (int own = 0; own < kOwn; ++own) part.at[own] *= factors.at[own];
    }

    static __device__ __forceinline__ Part exp(Part part) {
#pragma unroll
        for (int own = 0; own < kOwn; ++own) part.at[own] = expf(part.at[own]);
        return part;
    }
};

// What one token brings to one row.
struct alignas(16) RowInput {
    float value;
    float beta;
    float gate;     // exp(decay), unless each key channel has its own
    float overlap;  // the query times the key
};

// One block's rows of one sequence. Rows past the key head's last repeat it, and are never written.
template <class T, class Layout>
struct BlockRows {
    using Part = typename Layout::Part;
    using State = Part[Layout::kRows];

    const TwostrokeGatedDelta& call;
    int sequence;
    int key_head;
    int first_row;  // among all the heads' rows
    int last_row;

    static __host__ __device__ int key_head_rows(const TwostrokeGatedDelta& call) {
        return call.heads / call.key_heads * call.value_size;
    }

    static int64_t blocks(const TwostrokeGatedDelta& call) {
        return int64_t{call.sequences} * call.key_heads * ceil_div(key_head_rows(call), Layout::kBlockRows);
    }

    __device__ explicit BlockRows(const TwostrokeGatedDelta& call) : call{call} {
        const int rows = key_head_rows(call);
        const int tiles = ceil_div(rows, Layout::kBlockRows);
        sequence = blockIdx.x / tiles / call.key_heads;
        key_head = blockIdx.x / tiles % call.key_heads;
        first_row = key_head * rows + blockIdx.x % tiles * Layout::kBlockRows;
        last_row = min(first_row + Layout::kBlockRows, (key_head + 1) * rows) - 1;
    }

    __device__ int own_row(int index) const { return first_row + Layout::group() * Layout::kRows + index; }
    __device__ int head_of(int row) const { return min(row, last_row) / call.value_size; }

    // In the values, the output, and the state by rows.
    __device__ int64_t offset(int64_t token_or_slot, int row) const {
        return token_or_slot * (call.heads * call.value_size) + min(row, last_row);
    }

    __device__ __forceinline__ void load_state(State& state) const {
        const int size = call.cached_lengths[sequence] > 0 ? call.key_size : 0;
        const int slot = call.read_slots[sequence];
#pragma unroll
        for (int i = 0; i < Layout::kRows; ++i) {
            state[i] = Layout::load(call.state + offset(slot, own_row(i)) * call.key_size, size);
        }
    }

    __device__ __forceinline__ void store_state(const State& state, int slot) const {
#pragma unroll
        for (int i = 0; i < Layout::kRows; ++i) {
            if (own_row(i) > last_row) continue;
            Layout::store(state[i], call.state + offset(slot, own_row(i)) * call.key_size, call.key_size);
        }
    }

    // Of the queries or the keys.
    __device__ __forceinline__ Part load_vector(const void* vectors, int64_t token) const {
        const int64_t index = token * call.key_heads + key_head;
        return Layout::load(static_cast<const T*>(vectors) + index * call.key_size, call.key_size);
    }

    // Normalizes both if asked to, and scales the query. Returns their product.
    __device__ __forceinline__ float prepare(Part& query, Part& key) const {
        if (call.normalize) {
            Layout::scale(query, rsqrtf(Layout::dot(query, query) + 1e-6f));
            Layout::scale(key, rsqrtf(Layout::dot(key, key) + 1e-6f));
        }
        Layout::scale(query, call.scale);
        return Layout::dot(query, key);
    }

    // But for the overlap.
    __device__ __forceinline__ RowInput load_input(int64_t token, int row) const {
        const int64_t index = token * call.heads + head_of(row);
        const float value = to_float(static_cast<const T*>(call.value)[offset(token, row)]);
        return {value, call.beta[index], expf(call.decay[index * call.decay_size]), 0};
    }

    __device__ __forceinline__ Part load_decays(int64_t token, int head) const {
        return Layout::load(call.decay + (token * call.heads + head) * call.key_size, call.key_size);
    }

    // Takes a state that has decayed already. The new state times the query is the old one's plus update * overlap, so
    // that the two sums over a row do not wait for each other.
    template <bool Delta>
    __device__ __forceinline__ void step(State& state, const Part& query, const Part& key,
                                         const RowInput (&inputs)[Layout::kRows], int token) const {
        float output = 0;  // lane i keeps row i's
#pragma unroll
        for (int i = 0; i < Layout::kRows; ++i) {
            const float recalled = Delta ? Layout::dot(state[i], key) : 0;
            const float read = Layout::dot(state[i], query);
            const float update = inputs[i].beta * (inputs[i].value - recalled);
#pragma unroll
            for (int own = 0; own < Layout::kOwn; ++own) state[i].at[own] += update * key.at[own];
            if (Layout::lane() == i) output = read + update * inputs[i].overlap;
        }
        const int row = own_row(Layout::lane());
        if (Layout::lane() < Layout::kRows && row <= last_row) {
            static_cast<T*>(call.output)[offset(token, row)] = from_float<T>(output);
        }
    }
};

}  // namespace twostroke

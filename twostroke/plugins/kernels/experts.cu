// Checks a call of a bank of experts, groups its rows by expert, and launches the two products.
#include <math.h>

#include <initializer_list>
#include <launch.cuh>
#include <ptx.cuh>

#include "experts.cuh"

namespace twostroke {
namespace {

constexpr int kThreads = 512;
constexpr int kMostExperts = 4096;  // each has a counter in shared memory
constexpr int kMostRows = 1 << 24;
constexpr int kMostSize = 1 << 24;

struct Grouping {
    const int32_t* chosen;
    ExpertTile* tiles;
    int* order;
    uint32_t* output;
    int rows, experts, tile_rows, tile_count;
    int output_words;  // in each row
};

// A counting sort, in one block. The atomics give the rows their places in any order, which changes no result: a row's
// sums do not depend on its place or on its neighbours.
__global__ void __launch_bounds__(kThreads) group_rows_kernel(const Grouping call) {
    let_next_kernel_start();
    int* const used_places = reinterpret_cast<int*>(shared_memory());
    int* const used_tiles = used_places + 1;
    int* const counters = used_places + 2;  // each expert's count of rows, and later its next free place
    for (int index = threadIdx.x; index < call.experts + 2; index += kThreads) used_places[index] = 0;
    __syncthreads();

    for (int row = threadIdx.x; row < call.rows; row += kThreads) {
        const int expert = call.chosen[row];
        if (expert >= 0 && expert < call.experts) atomicAdd(&counters[expert], 1);
    }
    __syncthreads();

    for (int expert = threadIdx.x; expert < call.experts; expert += kThreads) {
        const int count = counters[expert];
        if (!count) continue;
        const int first = atomicAdd(used_places, count);
        ExpertTile* tile = call.tiles + atomicAdd(used_tiles, ceil_div(count, call.tile_rows));
        for (int done = 0; done < count; done += call.tile_rows) {
            *tile++ = {expert, first + done, min(call.tile_rows, count - done)};
        }
        counters[expert] = first;
    }
    __syncthreads();

    for (int tile = *used_tiles + threadIdx.x; tile < call.tile_count; tile += kThreads) call.tiles[tile] = {0, 0, 0};
    for (int row = threadIdx.x; row < call.rows; row += kThreads) {
        const int expert = call.chosen[row];
        if (expert >= 0 && expert < call.experts) {
            call.order[atomicAdd(&counters[expert], 1)] = row;
            continue;
        }
        // A router that met NaN may choose anything. These bits are NaN in every type.
        uint32_t* const output = call.output + int64_t{row} * call.output_words;
        for (int word = 0; word < call.output_words; ++word) output[word] = ~0u;
    }
}

int element_bytes(int dtype) { return dtype == TWOSTROKE_FP32 ? 4 : 2; }

// Offsets in bytes. The tiles come first, and there are never more of them than rows.
struct Workspace {
    size_t activations, order, end;

    Workspace(size_t rows, int inner, int dtype) {
        activations = rows * sizeof(ExpertTile);
        order = activations + rows * inner * element_bytes(dtype);
        end = order + rows * sizeof(int);
    }
};

int check_sizes(const TwostrokeExperts& call) {
    if (call.tokens < 1 || call.choices < 1 || int64_t{call.tokens} * call.choices > kMostRows) return kBadShape;
    if (call.experts < 1 || call.experts > kMostExperts) return kBadBank;
    if (call.bits) {
        const bool is_power_of_two = call.block >= 32 && !(call.block & (call.block - 1));
        if ((call.bits != 4 && call.bits != 8) || !is_power_of_two) return kBadLevels;
    }
    for (const int size : {call.width, call.inner}) {
        if (size < 1 || size > kMostSize || size % (call.bits ? call.block : 8)) return kBadBank;
    }
    return 0;
}

int check(const TwostrokeExperts& call) {
    if (call.dtype != TWOSTROKE_FP32 && call.dtype != TWOSTROKE_FP16 && call.dtype != TWOSTROKE_BF16) return kBadType;
    if (int error = check_sizes(call)) return error;
    if (call.activation < TWOSTROKE_SWISH || call.activation > TWOSTROKE_RELU2) return kBadActivation;
    if (!isfinite(call.alpha) || !isfinite(call.beta) || !isfinite(call.limit) || call.limit < 0) return kBadActivation;
    for (const void* pointer : {call.hidden, call.gate_up, call.down}) {
        if (!is_aligned(pointer, 16)) return kBadPointer;
    }
    if (!is_aligned(call.output, 16) || !is_aligned(call.workspace, 16)) return kBadPointer;
    if (!is_aligned(call.chosen, 4)) return kBadPointer;
    for (const void* scales : {call.gate_up_scales, call.down_scales}) {
        if (call.bits && !is_aligned(scales, element_bytes(call.dtype))) return kBadPointer;
    }
    for (const void* bias : {call.gate_up_bias, call.down_bias}) {
        if (bias && !is_aligned(bias, element_bytes(call.dtype))) return kBadPointer;
    }
    return 0;
}

// The host does not know the choices, so the grids are for the worst: each chosen expert's last tile has one row.
int most_tiles(int rows, int experts, int tile_rows) {
    const int chosen = experts < rows ? experts : rows;
    return chosen + (rows - chosen) / tile_rows;
}

ExpertProduct common_fields(const TwostrokeExperts& call, const Grouping& grouping) {
    ExpertProduct product{};
    product.tiles = grouping.tiles;
    product.order = grouping.order;
    product.tile_count = grouping.tile_count;
    product.block_shift = call.bits ? __builtin_ctz(call.block) : 0;
    product.activation = call.activation;
    product.alpha = call.alpha;
    product.beta = call.beta;
    product.limit = call.limit ? call.limit : INFINITY;
    return product;
}

int run(const TwostrokeExperts& call, void* stream) {
    const bool is_narrow = call.tokens <= kNarrowRows || call.dtype == TWOSTROKE_FP32;
    const auto multiply = is_narrow ? multiply_narrow_tiles : multiply_wide_tiles;
    const int rows = call.tokens * call.choices;
    const Workspace offsets(rows, call.inner, call.dtype);
    char* const workspace = static_cast<char*>(call.workspace);

    Grouping grouping{};
    grouping.chosen = call.chosen;
    grouping.tiles = reinterpret_cast<ExpertTile*>(workspace);
    grouping.order = reinterpret_cast<int*>(workspace + offsets.order);
    grouping.output = static_cast<uint32_t*>(call.output);
    grouping.rows = rows;
    grouping.experts = call.experts;
    grouping.tile_rows = is_narrow ? kNarrowRows : kWideRows;
    grouping.tile_count = most_tiles(rows, call.experts, grouping.tile_rows);
    grouping.output_words = call.width * element_bytes(call.dtype) / 4;
    const int shared_bytes = (call.experts + 2) * sizeof(int);
    if (int error = launch(group_rows_kernel, {1, kThreads, shared_bytes}, stream, grouping)) return error;

    ExpertProduct gate_up = common_fields(call, grouping);
    gate_up.input = call.hidden;
    gate_up.weights = call.gate_up;
    gate_up.scales = call.gate_up_scales;
    gate_up.bias = call.gate_up_bias;
    gate_up.output = workspace + offsets.activations;
    gate_up.inputs = call.width;
    gate_up.squared = call.activation == TWOSTROKE_RELU2;
    gate_up.gated = !gate_up.squared;
    gate_up.outputs = gate_up.gated ? 2 * call.inner : call.inner;
    gate_up.repeats = call.choices;
    if (int error = multiply(gate_up, call.dtype, call.bits, stream)) return error;

    ExpertProduct down = common_fields(call, grouping);
    down.input = gate_up.output;
    down.weights = call.down;
    down.scales = call.down_scales;
    down.bias = call.down_bias;
    down.output = call.output;
    down.inputs = call.inner;
    down.outputs = call.width;
    down.repeats = 1;
    return multiply(down, call.dtype, call.bits, stream);
}

}  // namespace
}  // namespace twostroke

size_t twostroke_experts_workspace(int32_t tokens, int32_t choices, int32_t inner, int32_t dtype) {
    if (tokens < 1 || choices < 1 || inner < 1) return 0;
    return twostroke::Workspace(size_t(tokens) * choices, inner, dtype).end;
}

int twostroke_experts(const TwostrokeExperts* call, void* stream) {
    using namespace twostroke;
    if (!call) return kBadPointer;
    if (int error = check(*call)) return error;
    return run(*call, stream);
}

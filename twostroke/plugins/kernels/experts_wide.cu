// A product for tiles of up to 64 rows: a prompt, or a large batch's decode step. A block takes 64 units, which its
// warps divide. They go through the inputs in stages, and while one is multiplied the next is on its way: its weights
// to the registers, and its part of the tile's rows to shared memory.
#include <launch.cuh>

#include "experts_output.cuh"

namespace twostroke {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kGroup = kWarp / kQuad;  // mma takes this many units, and as many rows
constexpr int kUnitGroups = 2;         // for each warp
constexpr int kUnits = kWarps * kUnitGroups * kGroup;

template <class F>
struct Stage {
    static constexpr int kSteps = F::kBits ? 1 : 2;  // in each, a lane takes one chunk of each of its weights' rows
    static constexpr int kChunks = kSteps * kQuad;
    static constexpr int kPieces = kChunks * F::kPieces;  // of one row of input
    // Two quads read at once, each 4 pieces of its row. The padding puts those in different banks.
    static constexpr int kStride = kPieces + kQuad;
    static constexpr int kBuffer = kWideRows * kStride;

    WeightChunk<F> chunks[kUnitGroups][kSteps][2];

    __device__ __forceinline__ void load(const UnitWeights<F> (&weights)[kUnitGroups], int stage) {
#pragma unroll
        for (int group = 0; group < kUnitGroups; ++group) {
#pragma unroll
            for (int step = 0; step < kSteps; ++step) {
                weights[group].load(chunks[group][step], stage * kChunks + step * kQuad + threadIdx.x % kQuad);
            }
        }
    }
};

// A thread's share of the copies of the tile's first `Rows` rows: one column, in every few rows.
template <class F, int Rows>
struct InputCopies {
    using S = Stage<F>;
    static constexpr int kRowStep = kThreads / S::kPieces;
    static constexpr int kCopies = Rows / kRowStep;

    const ExpertProduct& product;
    int sources[kCopies];  // rows of the input
    int piece;             // of a stage

    // A place past the tile's end repeats its last row, and is not stored.
    __device__ __forceinline__ InputCopies(const ExpertProduct& product, const ExpertTile& tile) : product(product) {
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
            const int place = min(i * kRowStep + int(threadIdx.x) / S::kPieces, tile.count - 1);
            sources[i] = product.order[tile.first + place] / product.repeats;
        }
        // The input's pieces go by step, lane and index in the chunk, and shared memory's by step, index and lane.
        const int column = threadIdx.x % S::kPieces;
        const int step = column / kQuad / F::kPieces;
        const int index = column / kQuad % F::kPieces;
        piece = (step * kQuad + column % kQuad) * F::kPieces + index;
    }

    __device__ __forceinline__ void start(uint4* buffer, int stage) const {
        const int row_pieces = product.inputs / F::kPiece;
        const int from = stage * S::kPieces + piece;
        uint4* const to = buffer + threadIdx.x / S::kPieces * S::kStride + threadIdx.x % S::kPieces;
        if (from >= row_pieces) {
#pragma unroll
            for (int i = 0; i < kCopies; ++i) to[i * kRowStep * S::kStride] = {0, 0, 0, 0};
            return;
        }
        const uint4* const input = static_cast<const uint4*>(product.input) + from;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
            copy_async(to + i * kRowStep * S::kStride, input + int64_t{sources[i]} * row_pieces);
        }
    }
};

template <class F, int RowGroups>
__device__ __forceinline__ void multiply_stage(float (&sums)[kUnitGroups][RowGroups][4], const Stage<F>& stage,
                                               const uint4* buffer) {
    using S = Stage<F>;
    const uint4* const own = buffer + threadIdx.x % kWarp / kQuad * S::kStride + threadIdx.x % kQuad;
#pragma unroll
    for (int turn = 0; turn < S::kSteps * F::kPieces; ++turn) {
        uint4 weights[kUnitGroups][2];
#pragma unroll
        for (int group = 0; group < kUnitGroups; ++group) {
#pragma unroll
            for (int side = 0; side < 2; ++side) {
                weights[group][side] = stage.chunks[group][turn / F::kPieces][side].piece(turn % F::kPieces);
            }
        }
#pragma unroll
        for (int rows = 0; rows < RowGroups; ++rows) {
            const uint4 input = own[rows * kGroup * S::kStride + turn * kQuad];
#pragma unroll
            for (int group = 0; group < kUnitGroups; ++group) {
                multiply_pieces<typename F::T>(sums[group][rows], weights[group][0], weights[group][1], input);
            }
        }
    }
}

template <class F, int Rows>
__device__ __forceinline__ void multiply_tile(const ExpertProduct& product, const ExpertTile& tile) {
    using S = Stage<F>;
    constexpr int kRowGroups = Rows / kGroup;
    const int warp_unit = blockIdx.x / product.tile_count * kUnits + threadIdx.x / kWarp * kUnitGroups * kGroup;
    const int unit = warp_unit + threadIdx.x % kWarp / kQuad;
    const UnitWeights<F> weights[kUnitGroups] = {{product, tile.expert, unit}, {product, tile.expert, unit + kGroup}};
    uint4* const buffers = reinterpret_cast<uint4*>(shared_memory());
    const int stages = ceil_div(product.inputs / F::kChunk, S::kChunks);

    S next{};
    next.load(weights, 0);
    const InputCopies<F, Rows> copies(product, tile);
    copies.start(buffers, 0);
    float sums[kUnitGroups][kRowGroups][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
        const S current = next;
        wait_for_copies();
        __syncthreads();  // this stage's rows have landed, and every warp has left the other buffer
        if (stage + 1 < stages) {
            next.load(weights, stage + 1);
            copies.start(buffers + (stage + 1) % 2 * S::kBuffer, stage + 1);
        }
        multiply_stage(sums, current, buffers + stage % 2 * S::kBuffer);
    }

#pragma unroll
    for (int group = 0; group < kUnitGroups; ++group) {
        const UnitOutput<typename F::T> output(product, tile, unit + group * kGroup);
#pragma unroll
        for (int rows = 0; rows < kRowGroups; ++rows) output.store(sums[group][rows], rows * kGroup);
    }
}

template <class F>
__global__ void __launch_bounds__(kThreads, 2) wide_tiles_kernel(const ExpertProduct product) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    // An expert's tiles are neighbours in the grid, so they run together and its weights leave device memory once.
    const ExpertTile tile = product.tiles[blockIdx.x % product.tile_count];
    if (tile.count > kWideRows / 2) {
        multiply_tile<F, kWideRows>(product, tile);
    } else if (tile.count > kWideRows / 4) {
        multiply_tile<F, kWideRows / 2>(product, tile);
    } else if (tile.count > 0) {
        multiply_tile<F, kWideRows / 4>(product, tile);
    }
}

}  // namespace

int multiply_wide_tiles(const ExpertProduct& product, int dtype, int bits, void* stream) {
    const int64_t blocks = int64_t{product.tile_count} * ceil_div(product.outputs / 2, kUnits);
    const auto start = [&](auto format) {
        using F = decltype(format);
        const Grid grid{blocks, kThreads, 2 * Stage<F>::kBuffer * sizeof(uint4)};
        return launch(wide_tiles_kernel<F>, grid, stream, product, Start::kEarly);
    };
    return dtype == TWOSTROKE_FP16 ? with_format<Fp16>(bits, start) : with_format<Bf16>(bits, start);
}

}  // namespace twostroke

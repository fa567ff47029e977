// A product for tiles of up to 8 rows: a small batch's decode step, and all of fp32. It is bound by reading the
// weights, so the work is cut finely enough for one token to fill the chip: a block takes 8 units, and its warps divide
// the inputs.
#include <launch.cuh>

#include "experts_output.cuh"

namespace twostroke {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kUnits = kWarp / kQuad;

// A place past the tile's end repeats its last row, and is not stored.
template <class F>
__device__ __forceinline__ const uint4* input_row(const ExpertProduct& product, const ExpertTile& tile, int place) {
    const int row = product.order[tile.first + min(place, tile.count - 1)];
    return static_cast<const uint4*>(product.input) + int64_t{row / product.repeats} * (product.inputs / F::kPiece);
}

template <class F>
__device__ __forceinline__ void sum_on_tensor_cores(float (&sums)[4], const ExpertProduct& product,
                                                    const ExpertTile& tile, const UnitWeights<F>& weights) {
    // A warp starts this many steps' loads before it waits for any.
    constexpr int kSteps = F::kBits ? 2 : 4;
    const int warp = threadIdx.x / kWarp;
    const int lane = threadIdx.x % kWarp;
    const uint4* const input = input_row<F>(product, tile, lane / kQuad);
#pragma unroll 1
    for (int first = warp * kSteps * kQuad; first <= weights.last_chunk; first += kWarps * kSteps * kQuad) {
        WeightChunk<F> chunks[kSteps][2];
        uint4 pieces[kSteps][F::kPieces] = {};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) weights.load(chunks[step], first + step * kQuad + lane % kQuad);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            const int chunk = first + step * kQuad + lane % kQuad;
#pragma unroll
            for (int i = 0; i < F::kPieces; ++i) {
                if (chunk <= weights.last_chunk) pieces[step][i] = input[chunk * F::kPieces + i];
            }
        }
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
#pragma unroll
            for (int i = 0; i < F::kPieces; ++i) {
                const uint4 upper = chunks[step][0].piece(i);
                const uint4 lower = chunks[step][1].piece(i);
                multiply_pieces<typename F::T>(sums, upper, lower, pieces[step][i]);
            }
        }
    }
}

__device__ __forceinline__ float add_products(float sum, uint4 a, uint4 b) {
    sum = fmaf(__uint_as_float(a.x), __uint_as_float(b.x), sum);
    sum = fmaf(__uint_as_float(a.y), __uint_as_float(b.y), sum);
    sum = fmaf(__uint_as_float(a.z), __uint_as_float(b.z), sum);
    return fmaf(__uint_as_float(a.w), __uint_as_float(b.w), sum);
}

// The same sums on the ordinary cores, since the tensor cores would round fp32 to TF32.
template <class F>
__device__ __forceinline__ void sum_in_fp32(float (&sums)[4], const ExpertProduct& product, const ExpertTile& tile,
                                            const UnitWeights<F>& weights) {
    const int in_quad = threadIdx.x % kQuad;
    const uint4* inputs[kNarrowRows];
#pragma unroll
    for (int place = 0; place < kNarrowRows; ++place) inputs[place] = input_row<F>(product, tile, place);
    float own[kNarrowRows][2] = {};
#pragma unroll 1
    for (int chunk = threadIdx.x / kWarp * kQuad + in_quad; chunk <= weights.last_chunk; chunk += kWarps * kQuad) {
        WeightChunk<F> chunks[2];
        weights.load(chunks, chunk);
#pragma unroll
        for (int i = 0; i < F::kPieces; ++i) {
            const uint4 first = chunks[0].piece(i);
            const uint4 second = chunks[1].piece(i);
#pragma unroll
            for (int place = 0; place < kNarrowRows; ++place) {
                const uint4 input = inputs[place][chunk * F::kPieces + i];
                own[place][0] = add_products(own[place][0], first, input);
                own[place][1] = add_products(own[place][1], second, input);
            }
        }
    }
#pragma unroll
    for (int place = 0; place < kNarrowRows; ++place) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            float sum = own[place][side];
            sum += __shfl_xor_sync(kAllLanes, sum, 1);
            sum += __shfl_xor_sync(kAllLanes, sum, 2);
            if (place / 2 == in_quad) sums[2 * side + place % 2] = sum;
        }
    }
}

// Without the count of blocks, the compiler saves registers by putting each load off until it is needed.
template <class F>
__global__ void __launch_bounds__(kThreads, F::kIsFp32 ? 1 : 4) narrow_tiles_kernel(const ExpertProduct product) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const ExpertTile tile = product.tiles[blockIdx.x % product.tile_count];
    if (!tile.count) return;
    const int unit = blockIdx.x / product.tile_count * kUnits + threadIdx.x % kWarp / kQuad;
    const UnitWeights<F> weights(product, tile.expert, unit);
    float sums[4] = {};
    if constexpr (F::kIsFp32) {
        sum_in_fp32(sums, product, tile, weights);
    } else {
        sum_on_tensor_cores(sums, product, tile, weights);
    }

    float4* const partial = reinterpret_cast<float4*>(shared_memory());
    partial[threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (threadIdx.x >= kWarp) return;
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
        const float4 other = partial[warp * kWarp + threadIdx.x];
        sums[0] += other.x;
        sums[1] += other.y;
        sums[2] += other.z;
        sums[3] += other.w;
    }
    UnitOutput<typename F::T>(product, tile, unit).store(sums, 0);
}

}  // namespace

int multiply_narrow_tiles(const ExpertProduct& product, int dtype, int bits, void* stream) {
    const int64_t blocks = int64_t{product.tile_count} * ceil_div(product.outputs / 2, kUnits);
    const Grid grid{blocks, kThreads, kThreads * sizeof(float4)};
    const auto start = [&](auto format) {
        return launch(narrow_tiles_kernel<decltype(format)>, grid, stream, product, Start::kEarly);
    };
    if (dtype == TWOSTROKE_FP32) return with_format<float>(bits, start);
    return dtype == TWOSTROKE_FP16 ? with_format<Fp16>(bits, start) : with_format<Bf16>(bits, start);
}

}  // namespace twostroke

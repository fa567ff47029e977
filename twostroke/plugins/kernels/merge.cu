// Joins the partial results of the tiles that pieces.cuh cut.
#include <launch.cuh>

#include "attention.cuh"
#include "sinks.cuh"

namespace twostroke {
namespace {

constexpr int kThreads = 256;

// A team has a thread for every four columns of a row.
__host__ __device__ inline int team_count(const Plan& plan) { return 4 * kThreads / plan.call.head_size; }

// Launched for each share and K/V head: enough to give each row of a tile a team.
__host__ __device__ inline int blocks_each(const Plan& plan) { return ceil_div(plan.slot_rows, team_count(plan)); }

// The blocks of all the shares that continue a tile divide its rows. So the more pieces it has, the fewer rows a block
// takes, and the more teams can divide each row's pieces.
template <class T>
__global__ void __launch_bounds__(kThreads) merge_kernel(const Plan plan) {
    wait_for_previous_kernel();
    const TwostrokeAttention& call = plan.call;
    const int kv_head = blockIdx.x % call.kv_heads;
    const int number = blockIdx.x / call.kv_heads;
    const Cut cut = plan.cuts()[number / blocks_each(plan)];
    if (cut.pieces == 0) return;
    const int block_rows = ceil_div(cut.rows, (cut.pieces - 1) * blocks_each(plan));
    const int first_row = (number - (cut.first_share + 1) * blocks_each(plan)) * block_rows;
    const int end_row = min(first_row + block_rows, cut.rows);
    if (first_row >= end_row) return;

    const int size = call.head_size;
    const int team = 4 * threadIdx.x / size;
    const int column = 4 * threadIdx.x % size;
    const int row_teams = min(team_count(plan) / block_rows, cut.pieces);
    const int row = first_row + team / row_teams;
    const int first_piece = team % row_teams;
    const float factor = score_factor(call.scale, call.softcap);
    float* const own = reinterpret_cast<float*>(shared_memory()) + team * partial_floats(size);

    Partial partial;
    if (row < end_row) {
#pragma unroll 4
        for (int piece = first_piece; piece < cut.pieces; piece += row_teams) {
            const int slot = Plan::slot(cut.first_share + piece, cut.first_share);
            partial.merge(plan.partial(slot, kv_head, row), size, column, factor);
        }
        partial.save(own, size, column);
    }
    __syncthreads();
    if (row >= end_row || first_piece > 0) return;
#pragma unroll 1
    for (int other = 1; other < row_teams; ++other) {
        partial.merge(own + other * partial_floats(size), size, column, factor);
    }
    const int64_t query = query_number(call, cut.start, kv_head, cut.first_row + row);
    const float sink = sink_weight<T>(call, kv_head, cut.first_row + row, partial.softmax.max);
    partial.finish(static_cast<T*>(call.output) + query * size, column, sink);
}

}  // namespace

int merge(const Plan& plan, void* stream) {
    const TwostrokeAttention& call = plan.call;
    const int shared_bytes = team_count(plan) * partial_floats(call.head_size) * sizeof(float);
    const Grid grid{int64_t{plan.shares} * blocks_each(plan) * call.kv_heads, kThreads, shared_bytes};
    return with_type(call.dtype, [&](auto element) {
        return launch(merge_kernel<decltype(element)>, grid, stream, plan, Start::kEarly);
    });
}

}  // namespace twostroke

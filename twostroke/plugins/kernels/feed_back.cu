// Makes the tokens that one step chose the next step's input, so that the host need not wait for them.
#include <launch.cuh>

#include "twostroke.h"

namespace twostroke {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) feed_back_kernel(const TwostrokeFeedBack call) {
    for (int row = threadIdx.x; row < call.rows; row += kThreads) {
        const int source = call.sources[row];
        if (source < 0) continue;
        const int token = call.chosen[source];
        call.token_ids[row] = token < 0 ? 0 : token;  // an error code must not index the embedding
    }
}

}  // namespace
}  // namespace twostroke

int twostroke_feed_back(const TwostrokeFeedBack* call, void* stream) {
    using namespace twostroke;
    if (!call) return kBadPointer;
    if (call->rows < 1) return kBadShape;
    if (!is_aligned(call->token_ids, 4) || !is_aligned(call->chosen, 4) || !is_aligned(call->sources, 4)) {
        return kBadPointer;
    }
    return launch(feed_back_kernel, {1, kThreads, 0}, stream, *call);
}

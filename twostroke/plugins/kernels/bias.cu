// Adds to a few tokens' logits, for logit_bias and the presence and frequency penalties. A block takes one row.
#include <launch.cuh>

#include "twostroke.h"

namespace twostroke {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) bias_kernel(const TwostrokeBias call) {
    float* const logits = call.logits + int64_t{blockIdx.x} * call.vocab;
    const TwostrokeAddend* const addends = call.addends + int64_t{blockIdx.x} * call.capacity;
    const int count = call.counts[blockIdx.x];
    for (int index = threadIdx.x; index < count; index += kThreads) {
        const TwostrokeAddend addend = addends[index];
        logits[addend.token] += addend.value;
    }
}

}  // namespace
}  // namespace twostroke

int twostroke_bias(const TwostrokeBias* call, void* stream) {
    using namespace twostroke;
    if (!call) return kBadPointer;
    if (call->rows < 1 || call->vocab < 1 || call->capacity < 1) return kBadShape;
    if (!is_aligned(call->logits, 4) || !is_aligned(call->counts, 4) || !is_aligned(call->addends, 4)) {
        return kBadPointer;
    }
    return launch(bias_kernel, {call->rows, kThreads, 0}, stream, *call);
}

// Copies for forks. A block takes one copy in one cache.
#include <launch.cuh>

#include "twostroke.h"

namespace twostroke {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) copy_pages_kernel(const TwostrokeCopy call) {
    const int cache = blockIdx.x % call.cache_count;
    const int32_t* const copy = call.copies + 3 * int64_t{blockIdx.x / call.cache_count};
    const int64_t token_chunks = call.token_bytes[cache] / sizeof(uint4), chunks = copy[2] * token_chunks;
    uint4* const pages = static_cast<uint4*>(call.caches[cache]);
    const uint4* const from = pages + copy[0] * token_chunks * call.page_size;
    uint4* const to = pages + copy[1] * token_chunks * call.page_size;
    for (int64_t chunk = threadIdx.x; chunk < chunks; chunk += kThreads) to[chunk] = from[chunk];
}

}  // namespace
}  // namespace twostroke

int twostroke_copy_pages(const TwostrokeCopy* call, void* stream) {
    using namespace twostroke;
    if (!call) return kBadPointer;
    if (call->cache_count < 0 || call->copy_count < 0 || call->page_size < 1) return kBadShape;
    const int64_t blocks = int64_t{call->cache_count} * call->copy_count;
    if (blocks == 0) return 0;
    if (!is_aligned(call->caches, 8) || !is_aligned(call->token_bytes, 4) || !is_aligned(call->copies, 4)) {
        return kBadPointer;
    }
    return launch(copy_pages_kernel, {blocks, kThreads, 0}, stream, *call);
}

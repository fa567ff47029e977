// Checks an attention call and picks its kernels.
#include <math.h>

#include <initializer_list>
#include <launch.cuh>

#include "attention.cuh"

namespace twostroke {
namespace {

// Rows and positions are 32-bit, and tiles may overhang them. Only offsets into memory are 64-bit.
constexpr int64_t kMostRows = 1 << 30;

int check(const TwostrokeAttention& call) {
    if (call.sequences < 1 || call.tokens < call.sequences) return kBadShape;
    if (call.heads < 1 || call.kv_heads < 1 || call.heads % call.kv_heads) return kBadShape;
    if (int64_t{call.tokens} * call.heads > kMostRows) return kBadShape;
    if (call.window < 0 || !(call.scale > 0) || !(call.softcap >= 0)) return kBadOption;
    if (call.scale == INFINITY || call.softcap == INFINITY) return kBadOption;
    for (const void* pointer : {call.query, call.key, call.value, static_cast<const void*>(call.output)}) {
        if (!is_aligned(pointer, 16)) return kBadPointer;
    }
    if (!is_aligned(call.query_offsets, 4)) return kBadPointer;
    if (call.sinks && !is_aligned(call.sinks, call.dtype == TWOSTROKE_FP32 ? 4 : 2)) return kBadPointer;
    if (!call.key_cache && !call.value_cache) return 0;
    if (!is_aligned(call.key_cache, 16) || !is_aligned(call.value_cache, 16)) return kBadPointer;
    if (!is_aligned(call.cached_lengths, 4) || !is_aligned(call.page_table, 4)) return kBadPointer;
    if (!is_aligned(call.workspace, 16)) return kBadPointer;
    if (call.page_size < 1 || call.table_width < 1) return kBadShape;
    return int64_t{call.page_size} * call.table_width > kMostRows ? kBadShape : 0;
}

}  // namespace
}  // namespace twostroke

int twostroke_attention(const TwostrokeAttention* call, void* stream) {
    using namespace twostroke;
    if (!call) return kBadPointer;
    if (int error = check(*call)) return error;
    // Only the device knows each sequence's count of tokens, so a kernel runs if any sequence could be its own.
    const int least_tokens = call->sequences == 1 ? call->tokens : 1;
    if (suits_decode(*call, least_tokens)) {
        if (int error = decode(*call, stream)) return error;
    }
    return suits_decode(*call, most_tokens(*call)) ? 0 : prefill(*call, stream);
}

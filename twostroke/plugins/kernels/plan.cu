// Decides how many blocks an attention kernel gets, from the call's shapes alone, so that a CUDA graph can replay it.
#include <algorithm>
#include <launch.cuh>

#include "attention.cuh"

namespace twostroke {
namespace {

// The first is enough for two prefill blocks on each of an H100's multiprocessors. The second spares small models.
constexpr int64_t kMostPartialBytes = 40 << 20;
constexpr int64_t kMostPartialsPerHead = 8192;
// With this many prefill tiles for each block that the chip runs at once, the chip's own scheduling evens out the work.
constexpr int kManyWaves = 4;

int64_t partial_bytes(int head_size) { return partial_floats(head_size) * sizeof(float); }

int64_t partial_capacity(int heads, int head_size) {
    return std::min(heads * kMostPartialsPerHead, kMostPartialBytes / partial_bytes(head_size));
}

// As many as run at once, since a second wave would leave most of the chip idle. 0 to leave the tiles whole.
int count_shares(const Plan& plan, const Kernel& kernel, int resident) {
    const TwostrokeAttention& call = plan.call;
    const int64_t full_tiles = int64_t{call.tokens} * call.heads / kernel.rows;
    if (kernel.rows > kDecodeRows && full_tiles >= kManyWaves * resident) return 0;

    const int capacity = call.table_width * call.page_size;
    const int most_keys = call.window ? std::min<int64_t>(int64_t{call.window} + call.tokens, capacity) : capacity;
    const int64_t most_steps = int64_t{plan.tiles} * (kSetupSteps + ceil_div(most_keys, kernel.keys));
    if (most_steps > INT32_MAX / 2) return 0;  // positions along the line are 32-bit

    const int64_t slots = partial_capacity(call.heads, call.head_size) / (int64_t{call.kv_heads} * plan.slot_rows);
    const int shares = std::min<int64_t>(
        {resident / call.kv_heads, ceil_div(most_steps, kLeastShare), slots / 2, kMostShares});
    return shares > 1 ? shares : 0;
}

}  // namespace

int launch_tiles(const Kernel& kernel, const TwostrokeAttention& call, int tiles, void* stream) {
    Plan plan{call, tiles, 0, std::min(kernel.rows, most_tokens(call) * group_of(call))};
    Grid grid{0, kernel.threads, kernel.shared_bytes};
    // Without a cache, a sequence has no more keys than tokens, so its tiles are short or many.
    if (call.key_cache) {
        int resident;
        if (int error = resident_blocks(kernel.function, grid, resident)) return error;
        plan.shares = count_shares(plan, kernel, resident);
    }
    grid.blocks = int64_t{plan.shares ? plan.shares : tiles} * call.kv_heads;
    if (int error = launch(kernel.function, grid, stream, plan)) return error;
    return plan.shares ? merge(plan, stream) : 0;
}

}  // namespace twostroke

size_t twostroke_attention_workspace(int32_t sequences, int32_t heads, int32_t head_size) {
    using namespace twostroke;
    if (sequences < 1 || heads < 1 || head_size < 1) return 0;
    return kMostShares * sizeof(Cut) + partial_capacity(heads, head_size) * partial_bytes(head_size);
}

// What the kernels of the recurrent layers share: the checks of a call's batch.
#pragma once

#include "elements.cuh"
#include "twostroke.h"

namespace twostroke {

enum RecurrentError { kBadConvolution = -201, kBadKeySize = -202, kBadDecay = -203 };

// Counts of tokens, channels and rows are 32-bit, and tiles may overhang them. Only offsets into memory are 64-bit.
constexpr int kMostCount = 1 << 30;

template <class Call>
int check_batch(const Call& call) {
    if (call.dtype < TWOSTROKE_FP32 || call.dtype > TWOSTROKE_BF16) return kBadType;
    if (call.sequences < 1 || call.tokens < call.sequences || call.tokens > kMostCount) return kBadShape;
    const int32_t* const tables[] = {call.query_offsets, call.cached_lengths, call.read_slots, call.write_slots};
    for (const int32_t* table : tables) {
        if (!is_aligned(table, 4)) return kBadPointer;
    }
    return 0;
}

}  // namespace twostroke

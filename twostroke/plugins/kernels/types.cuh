// What every kernel shares, on the device and in the host build.
#pragma once

#include <stdint.h>

namespace twostroke {

// The kernels only move these and hand them to PTX, so they do without CUDA's headers for 16-bit types.
struct Fp16 {
    uint16_t bits;
};
struct Bf16 {
    uint16_t bits;
};

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kSharedLimit = 99 * 1024;  // a block's most on sm_86, 89 and 120

// CUDA's own codes are positive.
enum Error { kBadType = -1, kBadHeadSize = -2, kBadShape = -3, kBadPointer = -4, kBadOption = -5 };

struct Grid {
    int64_t blocks;
    int threads;
    int shared_bytes;
};

enum class Start { kInOrder, kEarly };

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline bool is_aligned(const void* pointer, int bytes) {
    return pointer && reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace twostroke

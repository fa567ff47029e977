// Host twins of the PTX that only the experts use.
#pragma once

#include <ptx.cuh>

// How many bytes of weights have been loaded, for the tests to read.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] int64_t shim_weight_bytes;
}

namespace twostroke {

inline uint4 load_once(const uint4* global) {
    if (shim::is_shared(global)) shim::fail("ld.global reads global memory");
    atomicAdd<int64_t>(&shim_weight_bytes, sizeof *global);
    return *global;
}

inline uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) { return (bits & mask) ^ flips; }

// The kernels only multiply, or subtract small integers. Both are exact in fp32, so this rounds once too.
template <class T>
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    const auto half = [](uint32_t pair, int shift) {
        const uint16_t bits = pair >> shift;
        return std::is_same_v<T, Fp16> ? half_to_float({bits}) : __uint_as_float(uint32_t{bits} << 16);
    };
    return pack<T>(half(a, 0) * half(b, 0) + half(c, 0), half(a, 16) * half(b, 16) + half(c, 16));
}

}  // namespace twostroke

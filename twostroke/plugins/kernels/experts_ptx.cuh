// The PTX that only the experts use. Like <ptx.cuh>, it has a host twin in the tests.
#pragma once

#include <stdint.h>

#include <type_traits>

#include "types.cuh"

namespace twostroke {

// For memory that no kernel writes and that is read once, so that it does not push the activations out of the L1 cache.
__device__ __forceinline__ uint4 load_once(const uint4* global) {
    uint4 value;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(global));
    return value;
}

// (bits & mask) ^ flips, in one instruction. With two constants, the compiler takes two.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));  // (0xf0 & 0xcc) ^ 0xaa
    return result;
}

// a * b + c, for each half of the registers, rounded once.
template <class T>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    if constexpr (std::is_same_v<T, Fp16>) {
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    } else {
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    }
    return result;
}

}  // namespace twostroke

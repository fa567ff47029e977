// Host twins of the kernels' PTX wrappers. The fragment layouts are in warp.cpp.
#pragma once

#include <type_traits>

#include "types.cuh"

namespace twostroke {

using shim::shared_memory;

// The data may land at any time until the wait. So the destination is spoilt at once and filled at the last moment:
// reading it too early and reusing it too soon both give NaN.
inline void copy_async(void* shared, const void* global) {
    if (!shim::is_shared(shared) || shim::is_shared(global)) shim::fail("cp.async goes from global to shared memory");
    *static_cast<uint4*>(shared) = {~0u, ~0u, ~0u, ~0u};
    shim::queue_copy({static_cast<uint4*>(shared), static_cast<const uint4*>(global)});
}

inline void wait_for_copies() {
    for (shim::Copy copy; shim::next_copy(copy);) *copy.to = *copy.from;
}

using shim::commit_copies;

template <int Groups>
void wait_for_copies_but() {
    for (shim::Copy copy; shim::next_committed_copy(copy, Groups);) *copy.to = *copy.from;
}

inline uint4 matrix_row(const void* row) {
    if (!shim::is_shared(row)) shim::fail("ldmatrix reads shared memory");
    return *static_cast<const uint4*>(row);
}

inline void load_matrices(uint32_t (&out)[4], const void* row) { shim::load_matrices(out, matrix_row(row), false); }

inline void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
    shim::load_matrices(out, matrix_row(row), true);
}

template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    shim::mma(c, a, b0, b1, std::is_same_v<T, Bf16>);
}

// To nearest, and ties to even.
template <class T>
uint32_t narrow(float value) {
    if constexpr (std::is_same_v<T, Fp16>) return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
    const uint32_t bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}

template <class T>
uint32_t pack(float low, float high) {
    return narrow<T>(high) << 16 | narrow<T>(low);
}

inline float half_to_float(Fp16 value) { return std::bit_cast<_Float16>(value.bits); }

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

// Launches here are synchronous.
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}

}  // namespace twostroke

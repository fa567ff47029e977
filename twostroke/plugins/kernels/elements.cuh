// One element of any of the three types, to fp32 and back.
#pragma once

#include <ptx.cuh>

namespace twostroke {

__device__ __forceinline__ float to_float(float stored) { return stored; }
__device__ __forceinline__ float to_float(Fp16 stored) { return half_to_float(stored); }
__device__ __forceinline__ float to_float(Bf16 stored) { return __uint_as_float(uint32_t{stored.bits} << 16); }

template <class T>
__device__ __forceinline__ T from_float(float value) {
    if constexpr (std::is_same_v<T, float>) {
        return value;
    } else {
        return {static_cast<uint16_t>(pack<T>(value, 0))};
    }
}

}  // namespace twostroke

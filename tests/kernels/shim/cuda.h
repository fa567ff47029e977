// As much of CUDA C++ as the kernels use, for g++. Like nvcc's own definitions, it comes before every source file.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <bit>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

// Aligned as on the device, where a misaligned vector faults. Here the sanitizer reports it.
struct alignas(8) int2 {
    int x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

// fibers.cpp. It is never instrumented, so a sanitizer sees the kernels' accesses and none of the emulation's.
namespace shim {

struct Copy {
    uint4* to;
    const uint4* from;
};

[[noreturn]] void fail(const char* message);
void run_grid(int blocks, int threads, int shared_bytes, void (*body)(const void*), const void* closure);
char* shared_memory();
bool is_shared(const void* pointer);
void sync_block(const char* file, int line);
void sync_warp(const char* file, int line);
void queue_copy(Copy copy);
bool next_copy(Copy& copy);
void commit_copies();
bool next_committed_copy(Copy& copy, int groups_left);
int processors();

// Warp-wide instructions. They order no memory, on the device or here.
uint64_t shuffle(unsigned mask, uint64_t value, int source_lane);
bool any(unsigned mask, bool value);
int sum(unsigned mask, int value);
void load_matrices(uint32_t* out, uint4 row, bool transposed);
void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, bool is_bf16);

}  // namespace shim

#define __syncthreads() shim::sync_block(__FILE__, __LINE__)
#define __syncwarp() shim::sync_warp(__FILE__, __LINE__)
#define __any_sync shim::any
#define __reduce_add_sync shim::sum

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
    if constexpr (sizeof(T) == 8) {
        return std::bit_cast<T>(shim::shuffle(mask, std::bit_cast<uint64_t>(value), lane));
    } else {
        return std::bit_cast<T>(uint32_t(shim::shuffle(mask, std::bit_cast<uint32_t>(value), lane)));
    }
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
    const int lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

template <class T>
T atomicAdd(T* to, T value) {
    return __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}

inline uint32_t atomicOr(uint32_t* to, uint32_t bits) { return __atomic_fetch_or(to, bits, __ATOMIC_RELAXED); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }

// Small tools that every part uses. They need no vector instructions.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // of a lambda
#define UNROLL _Pragma("GCC unroll 16")

inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Uninitialised items, on the stack if they fit: in a decode step, malloc's own data has long left the cache.
template <class T, size_t STACK_BYTES = 24 << 10>
class Scratch {
 public:
  explicit Scratch(size_t count) : heap_(count > FITS ? new T[count] : nullptr) {}
  T& operator[](size_t index) { return heap_ ? heap_[index] : stack_[index]; }

 private:
  static constexpr size_t FITS = STACK_BYTES / sizeof(T);
  const std::unique_ptr<T[]> heap_;
  alignas(64) alignas(T) T stack_[FITS];
};

INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

// The L2 cache can wait for twice as many lines at one time as the L1.
INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// Takes the line from any core that has read it, so that a store to it need not wait.
INLINE void prefetch_to_write(const void* address) { asm volatile("prefetchw (%0)" ::"r"(address)); }

// A table of a function template's instances, for a tile of 1 row, of 2, and so on.
template <class Instance, size_t... INDEX>
constexpr auto by_height(Instance instance, std::index_sequence<INDEX...>) {
  return std::array{instance(std::integral_constant<int, INDEX + 1>())...};
}

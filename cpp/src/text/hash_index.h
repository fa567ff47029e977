// A hash table of numbers whose keys are kept elsewhere. It fills several times as fast as std::unordered_map.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <vector>

namespace twostroke::text {

// `has_key(number)` tells whether that number's key is the one that was hashed.
class HashIndex {
 public:
  explicit HashIndex(size_t most_keys) : slots_(std::bit_ceil(2 * most_keys + 1), EMPTY) {}

  void set(uint64_t hash, const auto& has_key, int32_t number) { slots_[slot_of(hash, has_key)] = number; }

  std::optional<int32_t> find(uint64_t hash, const auto& has_key) const {
    const int32_t number = slots_[slot_of(hash, has_key)];
    return number == EMPTY ? std::nullopt : std::optional(number);
  }

 private:
  static constexpr int32_t EMPTY = -1;

  size_t slot_of(uint64_t hash, const auto& has_key) const {
    const size_t mask = slots_.size() - 1;
    size_t slot = (hash * 0x9E3779B97F4A7C15 >> 32) & mask;  // Fibonacci hashing spreads a weak hash
    while (slots_[slot] != EMPTY && !has_key(slots_[slot])) slot = (slot + 1) & mask;
    return slot;
  }

  std::vector<int32_t> slots_;
};

}  // namespace twostroke::text

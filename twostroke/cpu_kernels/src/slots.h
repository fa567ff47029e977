// What the recurrent kernels share: packed sequences, each of which goes from one slot of a pool of states to another.
#pragma once

#include <initializer_list>

#include "node.h"

class Slots {
 public:
  enum Input { OFFSETS, CACHED_LENGTHS, READ_SLOTS, WRITE_SLOTS, PAST, OTHERS };  // a kernel's own inputs come last

  int64_t sequences, tokens;

  // Checks every size and index that a state's address depends on. `entry` is the shape of one state.
  Slots(const Run& run, std::initializer_list<int64_t> entry) {
    const Tensor<int32_t> offsets = run.query_offsets(OFFSETS);
    offsets_ = offsets.data;
    sequences = offsets.size - 1;
    tokens = offsets_[sequences];
    cached_lengths_ = for_each_sequence(run, CACHED_LENGTHS);
    read_ = for_each_sequence(run, READ_SLOTS);
    write_ = for_each_sequence(run, WRITE_SLOTS);

    const Tensor<float> past = run.input(PAST);
    require(past.rank == 1 + entry.size() && std::equal(entry.begin(), entry.end(), past.shape + 1),
            "the pool of states has the wrong shape");
    pool_ = run.output(1, past.shape, past.rank);
    require(pool_ == past.data, "the past and the present must be bound to one buffer");
    for (int64_t size : entry) entry_size_ *= size;
    check_slots(past.shape[0]);
  }

  int64_t first_token(int64_t sequence) const { return offsets_[sequence]; }
  int64_t end_token(int64_t sequence) const { return offsets_[sequence + 1]; }

  // Null for a sequence that starts from zeros.
  const float* past(int64_t sequence) const {
    return cached_lengths_[sequence] ? pool_ + read_[sequence] * entry_size_ : nullptr;
  }

  float* present(int64_t sequence) const { return pool_ + write_[sequence] * entry_size_; }

 private:
  const int32_t* for_each_sequence(const Run& run, Input input) const {
    const Tensor<int32_t> values = run.input<int32_t>(input);
    require(values.size == sequences, "cached_lengths, read_slots and write_slots must have an item for each sequence");
    return values.data;
  }

  void check_slots(int64_t slots) const {
    Scratch<int32_t, 1024> written(sequences);
    int32_t* const begin = &written[0];
    int32_t* const end = std::copy_n(write_, sequences, begin);
    std::sort(begin, end);
    require(std::adjacent_find(begin, end) == end, "two sequences write one slot");
    for (int64_t sequence = 0; sequence < sequences; ++sequence) {
      require(0 <= write_[sequence] && write_[sequence] < slots, "write_slots names a slot outside the pool");
      require(cached_lengths_[sequence] >= 0, "a cached length is negative");
      if (!cached_lengths_[sequence]) continue;
      require(0 <= read_[sequence] && read_[sequence] < slots, "read_slots names a slot outside the pool");
      require(!std::binary_search(begin, end, read_[sequence]), "a slot is both read and written");
    }
  }

  const int32_t *offsets_, *cached_lengths_, *read_, *write_;
  float* pool_;
  int64_t entry_size_ = 1;
};

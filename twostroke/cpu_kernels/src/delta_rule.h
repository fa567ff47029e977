// The gated delta rule over packed tokens. A state is [value_heads, value_size, key_size], and each of its rows goes
//
//   row *= exp(decay);  row += key * beta * (value - row · key);  output = scale * row · query
//
// Without beta, which is Mamba's rule, the row gains key * value. Rows do not depend on each other, so a panel of them
// lies across the lanes, and stays in the L1 cache through all of a sequence's tokens. No sum over a row crosses lanes.
#pragma once

#include "functions.h"
#include "slots.h"

// While it lives, this thread takes subnormal numbers as 0. A state decays through them, and they are slow.
class WithoutSubnormals {
 public:
  WithoutSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~WithoutSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
};

class DeltaRule {
 public:
  explicit DeltaRule(const Node& node)
      : key_heads_(node.integer("key_heads")), value_heads_(node.integer("value_heads")),
        key_size_(node.integer("key_size")), value_size_(node.integer("value_size")),
        decays_by_key_(node.integer("decays_by_key")), normalizes_(node.integer("normalizes")),
        starts_(node.integers("starts")), strides_(node.integers("strides")), scale_(node.real("scale")),
        epsilon_(node.real("epsilon")) {
    require(key_heads_ > 0 && value_heads_ > 0 && value_heads_ < 1 << 24 && value_heads_ % key_heads_ == 0,
            "the delta rule has uneven groups");
    require(key_size_ > 0 && key_size_ <= LONGEST_KEY && value_size_ > 0 && value_size_ < 1 << 16,
            "no kernel takes these heads");
    require(starts_.size() == 3 && strides_.size() == 3, "queries, keys and values each need a start and a stride");
    for (int kind = 0; kind < 3; ++kind) {
      const int64_t width = QUERY + kind == VALUE ? value_heads_ * value_size_ : key_heads_ * key_size_;
      require(width <= strides_[kind] && strides_[kind] < 1 << 24 && 0 <= starts_[kind] &&
                  starts_[kind] <= strides_[kind] - width,
              "heads lie outside their rows");
    }
  }

  void compute(const Run& run) const {
    const Slots slots(run, {value_heads_, value_size_, key_size_});
    const auto rows = [&](Input input, int64_t start, int64_t stride) {
      const Tensor<float> tensor = run.input(input);
      require(tensor.size == slots.tokens * stride, "the delta rule's inputs do not have a row for each token");
      return Rows{tensor.data + start, stride};
    };
    const int64_t shape[] = {slots.tokens, value_heads_, value_size_};
    const Batch batch = {slots,
                         rows(QUERY, starts_[0], strides_[0]),
                         rows(KEY, starts_[1], strides_[1]),
                         rows(VALUE, starts_[2], strides_[2]),
                         rows(DECAY, 0, value_heads_ * (decays_by_key_ ? key_size_ : 1)),
                         run.input_count() > BETA ? rows(BETA, 0, value_heads_) : Rows{},
                         run.output(0, shape, 3)};

    const int64_t group = value_heads_ / key_heads_ * value_size_;  // rows that share a key
    const int64_t panels = divide_up(group, PANEL);
    run.pool.parallel(slots.sequences * key_heads_ * panels, [&](int64_t index) {
      const int64_t start = index % panels * PANEL;
      const int64_t key_head = index / panels % key_heads_;
      const int count = std::min<int64_t>(PANEL, group - start);
      const Task task = {index / panels / key_heads_, key_head, key_head * group + start, count};
      const WithoutSubnormals flushing;
      if (batch.beta.data) scan<true>(batch, task);
      else scan<false>(batch, task);
    });
  }

 private:
  enum Input { QUERY = Slots::OTHERS, KEY, VALUE, DECAY, BETA };
  static constexpr int LONGEST_KEY = 512;  // as recurrent.py has it
  static constexpr int LOOKAHEAD = 3;  // tokens. Their rows are too far apart for the CPU to foresee them.

  struct Rows {
    const float* data;
    int64_t stride;

    const float* operator[](int64_t token) const { return data + token * stride; }
  };

  struct Batch {
    const Slots& slots;
    Rows query, key, value, decay, beta;  // beta may be null
    float* out;
  };

  struct Task {
    int64_t sequence, key_head, row;  // the first of the state's rows
    int count;
  };

  using Panel = Pair[LONGEST_KEY];  // rows across the lanes

  // Which value head each lane's row belongs to. Spare lanes repeat the last.
  struct Heads {
    int32_t of_lane[PANEL];

    Heads(const Task& task, int64_t value_size) {
      int32_t head = task.row / value_size;
      int64_t within = task.row % value_size;
      for (int lane = 0; lane < PANEL; ++lane) {
        of_lane[lane] = head;
        if (lane + 1 >= task.count || ++within < value_size) continue;
        within = 0;
        ++head;
      }
    }

    bool is_one() const { return of_lane[0] == of_lane[PANEL - 1]; }

    INLINE Floats spread(const float* by_head, int half) const {
      if (is_one()) return splat(by_head[of_lane[0]]);
      Floats lanes;
      for (int lane = 0; lane < LANES; ++lane) lanes[lane] = by_head[of_lane[half * LANES + lane]];
      return lanes;
    }
  };

  // Not inlined, so that none of its arithmetic moves to where subnormal numbers count.
  template <bool CORRECTS>
  __attribute__((noinline)) void scan(const Batch& batch, const Task& task) const {
    const int64_t first = batch.slots.first_token(task.sequence), end = batch.slots.end_token(task.sequence);
    const Heads heads(task, value_size_);
    const int64_t column = task.key_head * key_size_;
    Panel state;
    read_state(batch.slots.past(task.sequence), task, state);

    // One pass over the state ends a token and begins the next. Either may be absent, and the arithmetic is the same.
    Pair recalled = {};   // row · key, for the token that has begun
    float key_factor = 1;  // which normalizes that key
    for (int64_t token = first - 1; token < end && first < end; ++token) {
      fetch(batch, task, std::min(token + LOOKAHEAD, end - 1));
      const bool ends = token >= first, begins = token + 1 < end;
      Pass pass = {};
      if (ends) {
        pass.key = batch.key[token] + column;
        pass.query = batch.query[token] + column;
        for (int half = 0; half * LANES < task.count; ++half) {
          Floats value = load_some(batch.value[token] + task.row + half * LANES, task.count - half * LANES);
          if (CORRECTS) value = (value - recalled[half] * key_factor) * heads.spread(batch.beta[token], half);
          pass.gain[half] = value * key_factor;
        }
      }
      if (begins) {
        pass.next_key = batch.key[token + 1] + column;
        key_factor = norm_factor(pass.next_key);
        with_decay(batch.decay[token + 1], heads, [&](const auto& decay) INLINED {
          if (ends) sweep<true, true, CORRECTS>(state, pass, decay, recalled);
          else sweep<false, true, CORRECTS>(state, pass, decay, recalled);
        });
      } else {
        sweep<true, false, false>(state, pass, [](int, int) { return Floats{}; }, recalled);
      }
      if (!ends) continue;
      const float factor = scale_ * norm_factor(pass.query);
      float* const out = batch.out + token * value_heads_ * value_size_ + task.row;
      for (int half = 0; half * LANES < task.count; ++half)
        store_some(out + half * LANES, pass.output[half] * factor, task.count - half * LANES);
    }
    write_state(state, task, batch.slots.present(task.sequence));
  }

  struct Pass {
    const float *key, *query, *next_key;
    Pair gain, output;  // what each row gains, times the key; and then row · query
  };

  template <bool ENDS, bool BEGINS, bool RECALLS, class Decay>
  INLINE void sweep(Panel& state, Pass& pass, const Decay& decay, Pair& recalled) const {
    const float *const key = pass.key, *const query = pass.query, *const next_key = pass.next_key;
    const Pair gain = {pass.gain[0], pass.gain[1]};
    Pair output = {}, sums = {};
    for (int k = 0, size = key_size_; k < size; ++k) {
      Pair items = {state[k][0], state[k][1]};
      if (ENDS) {
        accumulate(items, key[k], gain);
        accumulate(output, query[k], items);
      }
      if (BEGINS) UNROLL for (int half = 0; half < 2; ++half) items[half] *= decay(k, half);
      if (RECALLS) accumulate(sums, next_key[k], items);
      UNROLL for (int half = 0; half < 2; ++half) state[k][half] = items[half];
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      pass.output[half] = output[half];
      recalled[half] = sums[half];
    }
  }

  // Calls `use` with a function that gives the factor for item k of each row in that half of the panel.
  template <class Use>
  INLINE void with_decay(const float* logs, const Heads& heads, const Use& use) const {
    if (!decays_by_key_) {
      const Pair factors = {exp(heads.spread(logs, 0)), exp(heads.spread(logs, 1))};
      return use([&](int, int half) { return factors[half]; });
    }
    if (heads.is_one()) {
      float factors[LONGEST_KEY];
      const float* const own = logs + heads.of_lane[0] * key_size_;
      for (int k = 0; k < key_size_; k += LANES) store(factors + k, exp(load_some(own + k, key_size_ - k)));
      return use([&](int k, int) { return splat(factors[k]); });
    }
    Panel across;
    to_lanes([&](int lane) { return logs + heads.of_lane[lane] * key_size_; }, across);
    use([&](int k, int half) { return exp(across[k][half]); });
  }

  INLINE float norm_factor(const float* head) const {
    if (!normalizes_) return 1;
    Floats squares = {};
    for (int k = 0; k < key_size_; k += LANES) {
      const Floats items = load_some(head + k, key_size_ - k);
      squares = fma(items, items, squares);
    }
    return 1 / std::sqrt(total(squares) + epsilon_);
  }

  INLINE void fetch(const Batch& batch, const Task& task, int64_t token) const {
    for (int k = 0; k < key_size_; k += 16) {
      prefetch(batch.query[token] + task.key_head * key_size_ + k);
      prefetch(batch.key[token] + task.key_head * key_size_ + k);
    }
    for (int lane = 0; lane < task.count; lane += 16) {
      prefetch(batch.value[token] + task.row + lane);
      prefetch(batch.out + token * value_heads_ * value_size_ + task.row + lane);
    }
  }

  template <class RowOf>
  INLINE void to_lanes(const RowOf& row_of, Panel& panel) const {
    Floats square[LANES];
    for (int half = 0; half < 2; ++half)
      for (int k = 0; k < key_size_; k += LANES) {
        UNROLL for (int i = 0; i < LANES; ++i) square[i] = load_some(row_of(half * LANES + i) + k, key_size_ - k);
        transpose(square);
        UNROLL for (int i = 0; i < LANES; ++i) panel[k + i][half] = square[i];
      }
  }

  void read_state(const float* past, const Task& task, Panel& state) const {
    if (!past) {
      std::memset(state, 0, divide_up(key_size_, LANES) * LANES * sizeof(Pair));
      return;
    }
    const float* const rows = past + task.row * key_size_;
    for (int i = 0; i < task.count * key_size_; i += 16) prefetch(rows + i);  // in order, unlike the loads
    to_lanes([&](int lane) { return rows + std::min(lane, task.count - 1) * key_size_; }, state);
  }

  void write_state(const Panel& state, const Task& task, float* present) const {
    for (int half = 0; half * LANES < task.count; ++half) {
      Floats square[LANES];
      float rows[LANES * LONGEST_KEY];
      for (int k = 0; k < key_size_; k += LANES) {
        UNROLL for (int i = 0; i < LANES; ++i) square[i] = state[k + i][half];
        transpose(square);
        UNROLL for (int i = 0; i < LANES; ++i) store_some(rows + i * key_size_ + k, square[i], key_size_ - k);
      }
      const int count = std::min(LANES, task.count - half * LANES);
      copy_past_cache(present + (task.row + half * LANES) * key_size_, rows, count * key_size_);
    }
    _mm_sfence();
  }

  // The next step reads all the weights before it reads this, so the memory is neither fetched first nor kept.
  static void copy_past_cache(float* to, const float* from, int64_t count) {
    int64_t done = 0;
    if (reinterpret_cast<uintptr_t>(to) % sizeof(Floats) == 0)
      for (; done + LANES <= count; done += LANES) WIDE(stream_ps)(to + done, load(from + done));
    std::copy(from + done, from + count, to + done);
  }

  const int64_t key_heads_, value_heads_, key_size_, value_size_;
  const bool decays_by_key_, normalizes_;
  const std::vector<int64_t> starts_, strides_;  // the queries, keys and values may be columns of wider rows
  const float scale_, epsilon_;  // the norm adds that to a sum of squares
};

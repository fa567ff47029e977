// A causal convolution of each channel by itself, over packed tokens. A state is the last inputs: [channels, history].
#pragma once

#include "functions.h"
#include "slots.h"

// Transposes a small matrix that fills a whole number of vectors.
class Transposition {
 public:
  Transposition(int rows, int columns) : vectors_(rows * columns / LANES) {
    for (int column = 0; column < columns; ++column)
      for (int row = 0; row < rows; ++row) sources_.push_back(row * columns + column);
  }

  void operator()(const void* from, void* to) const {
    for (int i = 0; i < vectors_; ++i) {
      const Ints source = load<Ints>(&sources_[i * LANES]);
      Floats picked = {};
      for (int j = 0; j < vectors_; ++j)
        picked = source >= j * LANES ? permute(load(static_cast<const float*>(from) + j * LANES), source) : picked;
      store(static_cast<float*>(to) + i * LANES, picked);
    }
  }

 private:
  const int vectors_;
  std::vector<int32_t> sources_;  // where each item of the result comes from
};

class Convolution {
 public:
  explicit Convolution(const Node& node)
      : channels_(node.integer("channels")), width_(node.integer("width")), dilation_(node.integer("dilation")),
        history_(checked_history()), silu_(node.integer("silu")),
        taps_to_lanes_(LANES, width_), state_to_lanes_(LANES, history_), state_from_lanes_(history_, LANES) {}

  void compute(const Run& run) const {
    const Slots slots(run, {channels_, history_});
    const Tensor<float> x = run.input(X), weight = run.input(WEIGHT);
    const bool has_bias = run.input_count() > BIAS;
    const Tensor<float> bias = has_bias ? run.input(BIAS) : Tensor<float>{};
    require(x.size == slots.tokens * channels_ && x.width() == channels_,
            "a convolution's input does not have a row for each token");
    require(weight.size == channels_ * width_ && (!has_bias || bias.size == channels_),
            "a convolution's weights do not fit its channels");
    const Batch batch = {slots, x.data, weight.data, bias.data, run.output(0, x.shape, x.rank)};
    run.pool.parallel(divide_up(channels_, STRIP), [&](int64_t strip) { convolve(batch, strip * STRIP); });
  }

 private:
  enum Input { X = Slots::OTHERS, WEIGHT, BIAS };
  static constexpr int LONGEST_HISTORY = 32;  // as recurrent.py has it
  static constexpr int STRIP = 64, VECTORS = STRIP / LANES;  // channels that go through the tokens together
  static constexpr int LOOKAHEAD = 8;  // tokens. Their rows are too far apart for the CPU to foresee them.

  struct Batch {
    const Slots& slots;
    const float *x, *weight, *bias;  // the bias may be null
    float* out;
  };

  using Taps = Floats[LONGEST_HISTORY + 1];  // one vector of channels, at each of several times

  int64_t checked_history() const {
    const bool is_small = width_ <= LONGEST_HISTORY + 1 && dilation_ <= LONGEST_HISTORY && channels_ < 1 << 24;
    require(is_small && channels_ > 0 && width_ > 1 && dilation_ > 0 && (width_ - 1) * dilation_ <= LONGEST_HISTORY,
            "no kernel takes this convolution");
    return (width_ - 1) * dilation_;
  }

  void convolve(const Batch& batch, int64_t start) const {
    const int vectors = divide_up(std::min<int64_t>(STRIP, channels_ - start), LANES);
    Taps weights[VECTORS], past[VECTORS];
    Floats biases[VECTORS] = {};
    for (int i = 0; i < vectors; ++i) {
      const int64_t channel = start + i * LANES;
      read_channels(batch.weight, channel, width_, taps_to_lanes_, weights[i]);
      if (batch.bias) biases[i] = load_some(batch.bias + channel, channels_ - channel);
    }

    for (int64_t sequence = 0; sequence < batch.slots.sequences; ++sequence) {
      const int64_t first = batch.slots.first_token(sequence), end = batch.slots.end_token(sequence);
      const float* const state = batch.slots.past(sequence);
      for (int i = 0; i < vectors; ++i)
        if (state) read_channels(state, start + i * LANES, history_, state_to_lanes_, past[i]);
        else std::fill_n(past[i], history_, Floats{});
      const auto input = [&](int64_t token, int i) INLINED {
        const int64_t channel = start + i * LANES;
        if (token < first) return past[i][history_ + token - first];
        return load_some(batch.x + token * channels_ + channel, channels_ - channel);
      };

      for (int64_t token = first; token < end; ++token)
        for (int i = 0; i < vectors; ++i) {
          const int64_t channel = start + i * LANES;
          const int64_t later = std::min(token + LOOKAHEAD, end - 1) * channels_ + channel;
          prefetch(batch.x + later);
          prefetch(batch.out + later);
          Floats sum = biases[i];
          for (int tap = 0; tap < width_; ++tap)
            sum = fma(input(token - history_ + tap * dilation_, i), weights[i][tap], sum);
          store_some(batch.out + token * channels_ + channel, silu_ ? sum * sigmoid(sum) : sum, channels_ - channel);
        }

      for (int i = 0; i < vectors; ++i) {
        Taps last;
        for (int time = 0; time < history_; ++time) last[time] = input(end - history_ + time, i);
        write_channels(last, start + i * LANES, batch.slots.present(sequence));
      }
    }
  }

  // From [channels, times] to one vector of channels for each time.
  void read_channels(const float* all, int64_t channel, int times, const Transposition& to_lanes, Taps& taps) const {
    const float* const from = all + channel * times;
    if (channel + LANES <= channels_) return to_lanes(from, taps);
    Taps padded = {};
    std::memcpy(padded, from, 4 * (channels_ - channel) * times);
    to_lanes(padded, taps);
  }

  void write_channels(const Taps& taps, int64_t channel, float* state) const {
    float* const to = state + channel * history_;
    if (channel + LANES <= channels_) return state_from_lanes_(taps, to);
    Taps padded;
    state_from_lanes_(taps, padded);
    std::memcpy(to, padded, 4 * (channels_ - channel) * history_);
  }

  const int64_t channels_, width_, dilation_, history_;
  const bool silu_;
  const Transposition taps_to_lanes_, state_to_lanes_, state_from_lanes_;
};

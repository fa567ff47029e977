// softmax(queries × keys) × values for one head of keys, a block of keys at a time, with no matrix of scores.
// No key outside the range given is read, so the unused cache may hold anything.
#pragma once

#include <algorithm>
#include <cfloat>

#include "simd.h"

constexpr int MAX_HEAD_SIZE = 256;

struct Head {
  const float *keys, *values;
  int64_t key_stride, value_stride;
  int size;
  float softcap;

  Floats capped(Floats scores) const { return softcap ? softcap * tanh(scores / softcap) : scores; }
};

// A panel of queries, one in each lane. Both products then take keys and values as they are stored, and the softmax
// never crosses lanes.
class ManyQueries {
 public:
  Pair queries[MAX_HEAD_SIZE];  // scaled
  Ints first[2], last[2];       // the keys that each sees. Neither falls from one lane to the next.
  Pair outputs[MAX_HEAD_SIZE];

  void attend(const Head& head) {
    Pair most = {splat(-FLT_MAX), splat(-FLT_MAX)}, weight = {}, scores[KEYS], kept;
    std::memset(outputs, 0, head.size * sizeof(Pair));
    for (int start = first[0][0], end = last[1][LANES - 1] + 1; start < end; start += KEYS) {
      const int count = std::min(KEYS, end - start);
      for (int key = 0; key < count; key += ROWS) score(head, start + key, end - 1, scores + key);

      const bool is_at_an_edge = start < first[1][LANES - 1] || start + count - 1 > last[0][0];
      for (int half : {0, 1}) {
        Floats highest = most[half], sum = {};
        for (int key = 0; key < count; ++key) {
          Floats x = head.capped(scores[key][half]);
          if (is_at_an_edge) x = ((first[half] > start + key) | (last[half] < start + key)) ? splat(-INFINITY) : x;
          highest = larger(scores[key][half] = x, highest);
        }
        for (int key = 0; key < count; ++key) sum += scores[key][half] = exp(scores[key][half] - highest);
        kept[half] = exp(most[half] - highest);
        most[half] = highest, weight[half] = fma(weight[half], kept[half], sum);
      }
      for (int i = 0; i < head.size; i += ROWS)
        mix(head.values + start * head.value_stride + i, head.value_stride, scores, count, kept, outputs + i);
    }
    const Pair inverse = {1.0f / weight[0], 1.0f / weight[1]};
    for (int i = 0; i < head.size; ++i) outputs[i][0] *= inverse[0], outputs[i][1] *= inverse[1];
  }

 private:
  static constexpr int KEYS = 64, ROWS = LANES / 2;

  void score(const Head& head, int first_key, int last_key, Pair* out) const {
    const float* keys[ROWS];
    UNROLL for (int row = 0; row < ROWS; ++row)
      keys[row] = head.keys + std::min(first_key + row, last_key) * head.key_stride;
    Floats sums[ROWS][2] = {};
    for (int64_t i = 0; i < head.size; ++i)
      UNROLL for (int row = 0; row < ROWS; ++row) accumulate(sums[row], keys[row][i], queries[i]);
    UNROLL for (int row = 0; row < ROWS; ++row) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
  }

  static void mix(const float* values, int64_t stride, const Pair* weights, int count, const Pair& kept, Pair* out) {
    Floats sums[ROWS][2] = {};
    for (int key = 0; key < count; ++key, values += stride)
      UNROLL for (int row = 0; row < ROWS; ++row) accumulate(sums[row], values[row], weights[key]);
    UNROLL for (int row = 0; row < ROWS; ++row)
      UNROLL for (int half = 0; half < 2; ++half) out[row][half] = fma(out[row][half], kept[half], sums[row][half]);
  }
};

// One query's softmax over some of its keys, not yet divided by its weight, so that several can be merged.
struct Partial {
  float most;
  Floats weights;  // their total is what counts
  Floats outputs[MAX_HEAD_SIZE / LANES];
};

// One token's queries, with a key in each lane. This is decoding, which waits on memory.
inline void attend_few(const Head& head, const float* queries, int count, int start, int end, Partial* partials) {
  const int vectors = head.size / LANES;
  for (Partial* partial = partials; partial < partials + count; ++partial) {
    partial->most = -FLT_MAX, partial->weights = Floats{};
    std::fill_n(partial->outputs, vectors, Floats{});
  }
  Ints lane;
  for (int i = 0; i < LANES; ++i) lane[i] = i;

  // Each inner loop below fetches its share of the next keys or values, so that memory is never idle.
  const int loops = count * vectors, share = (LANES * head.size / 16 + loops - 1) / loops;
  const auto fetch = [share](const float*& next) {
    for (int line = 0; line < share; ++line, next += 16) prefetch(next);
  };
  for (int i = 0; i < LANES * head.size; i += 16)
    prefetch(head.keys + start * head.key_stride + i), prefetch(head.values + start * head.value_stride + i);

  for (; start < end; start += LANES) {
    const int keys = std::min(LANES, end - start);
    const float *key = head.keys + start * head.key_stride, *value = head.values + start * head.value_stride;
    const int ahead = start + LANES < end ? LANES : 0;
    const float *next_key = key + ahead * head.key_stride, *next_value = value + ahead * head.value_stride;
    for (int query = 0; query < count; ++query) {
      Floats dots[LANES] = {};
      for (int i = 0; i < head.size; i += LANES) {
        fetch(next_key);
        const Floats x = load(queries + query * head.size + i);
        const float* from = key + i;
        UNROLL for (int j = 0; j < LANES; ++j, from += head.key_stride)
          if (j < keys) dots[j] = fma(x, load(from), dots[j]);
      }
      const Floats scores = lane < keys ? head.capped(totals(dots)) : splat(-INFINITY);

      Partial& partial = partials[query];
      const float most = std::max(partial.most, largest(scores));
      const Floats weights = exp(scores - most), kept = exp(splat(partial.most - most));
      partial.most = most, partial.weights = fma(partial.weights, kept, weights);
      for (int i = 0; i < vectors; ++i) {
        fetch(next_value);
        Floats sums[4] = {partial.outputs[i] * kept};
        const float* from = value + i * LANES;
        UNROLL for (int j = 0; j < LANES; ++j, from += head.value_stride)
          if (j < keys) sums[j % 4] = fma(splat(weights[j]), load(from), sums[j % 4]);
        partial.outputs[i] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
    }
  }
}

// From `count` partials that are `stride` apart.
inline void merge(const Partial* partials, int64_t count, int64_t stride, int size, float* out) {
  float most = -FLT_MAX;
  for (int64_t i = 0; i < count; ++i) most = std::max(most, partials[i * stride].most);
  Floats weights = {}, sums[MAX_HEAD_SIZE / LANES];
  std::fill_n(sums, size / LANES, Floats{});
  for (const Partial* partial = partials; count--; partial += stride) {
    const Floats share = exp(splat(partial->most - most));
    weights = fma(partial->weights, share, weights);
    for (int i = 0; i < size / LANES; ++i) sums[i] = fma(partial->outputs[i], share, sums[i]);
  }
  const float inverse = 1 / total(weights);
  for (int i = 0; i < size / LANES; ++i) store(out + i * LANES, sums[i] * inverse);
}

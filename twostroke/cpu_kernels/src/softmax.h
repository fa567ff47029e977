// softmax(queries × keys) × values for one head of keys, a block of keys at a time, with no matrix of scores.
//
// A prompt has a query in each lane, and decoding a key in each lane. Both give each query the same operations in the
// same order, so its answer is the same to the bit:
//   - a score sums over the head's dimensions, in order;
//   - a block's weights, and its weighted values, sum over its keys, in order;
//   - blocks make a span by the online softmax, and spans are merged in order;
//   - a sink joins last;
//   - blocks and spans start at multiples of their size, and a key that is masked changes nothing.
// No value outside the range given is read, and the scores of such keys are dropped: unused cache may hold anything.
#pragma once

#include <algorithm>
#include <cfloat>

#include "simd.h"

constexpr int MAX_HEAD_SIZE = 256;
constexpr int PAGE = 16, BLOCK = 64, SPAN = 256;  // keys

struct Head {
  int size;
  float softcap;

  Floats capped(Floats scores) const { return softcap ? softcap * tanh(scores / softcap) : scores; }
};

// One head of one sequence in the paged cache. A page has keys as [size, PAGE], and values as [PAGE, size].
struct PagedHead : Head {
  static constexpr int DIMENSION_STRIDE = PAGE;
  float *keys, *values;  // in page 0
  const int32_t* pages;
  int64_t page_stride;

  float* key(int index) const { return keys + pages[index / PAGE] * page_stride + index % PAGE; }
  float* value(int index) const { return values + pages[index / PAGE] * page_stride + index % PAGE * size; }
  int64_t value_stride() const { return size; }
  // The key that is `later` after `first`, in the same page.
  const float* key_after(const float* first, int later, int) const { return first + later; }
};

// One head of one sequence, where the projections left it.
struct PackedHead : Head {
  static constexpr int DIMENSION_STRIDE = 1;
  const float *keys, *values;
  int64_t stride;

  const float* key(int index) const { return keys + index * stride; }
  const float* value(int index) const { return values + index * stride; }
  int64_t value_stride() const { return stride; }
  const float* key_after(const float* first, int later, int most) const {
    return first + std::min(later, most) * stride;
  }
};

// The factors that bring two softmaxes, not yet divided by their weights, to one scale.
struct Merger {
  Floats most, earlier, later;

  INLINE Merger(Floats earlier_most, Floats later_most)
      : most(larger(later_most, earlier_most)), earlier(exp(earlier_most - most)), later(exp(later_most - most)) {}

  INLINE Floats operator()(Floats a, Floats b) const { return fma(a, earlier, b * later); }
};

// What finishes a softmax. A sink is one more score, which has no value. -INFINITY is no sink.
INLINE Floats inverse_weight(Floats weight, Floats most, Floats sink) { return 1.0f / (weight + exp(sink - most)); }

// A panel of queries, one in each lane, so that the softmax never crosses lanes.
class ManyQueries {
 public:
  Pair queries[MAX_HEAD_SIZE];  // scaled
  Ints first[2], last[2];       // the keys that each sees. Neither falls from one lane to the next.
  Pair sinks;
  Pair outputs[MAX_HEAD_SIZE];

  template <class AnyHead>
  void attend(const AnyHead& head) {
    const int end = last[1][LANES - 1] + 1;
    int stop = std::min(end, first[0][0] / SPAN * SPAN + SPAN);
    Pair most, weight;
    attend_span(head, first[0][0], stop, most, weight, outputs);
    for (; stop < end; stop += SPAN) {
      Pair span_most, span_weight, span_outputs[MAX_HEAD_SIZE];
      attend_span(head, stop, std::min(end, stop + SPAN), span_most, span_weight, span_outputs);
      for (int half : {0, 1}) {
        const Merger merged(most[half], span_most[half]);
        most[half] = merged.most;
        weight[half] = merged(weight[half], span_weight[half]);
        for (int i = 0; i < head.size; ++i) outputs[i][half] = merged(outputs[i][half], span_outputs[i][half]);
      }
    }
    const Pair inverse = {inverse_weight(weight[0], most[0], sinks[0]), inverse_weight(weight[1], most[1], sinks[1])};
    for (int i = 0; i < head.size; ++i) outputs[i][0] *= inverse[0], outputs[i][1] *= inverse[1];
  }

 private:
  static constexpr int ROWS = LANES / 2;

  template <class AnyHead>
  void attend_span(const AnyHead& head, int start, int end, Pair& most, Pair& weight, Pair* out) const {
    most[0] = most[1] = splat(-FLT_MAX);
    weight[0] = weight[1] = Floats{};
    std::memset(out, 0, head.size * sizeof(Pair));
    for (int block = start / BLOCK * BLOCK; block < end; block += BLOCK) {
      const int from = std::max(start, block), to = std::min(end, block + BLOCK);
      Pair scores[BLOCK], kept;
      for (int key = from / ROWS * ROWS; key < to; key += ROWS) score(head, key, to, scores + (key - block));

      const bool is_at_an_edge = from < first[1][LANES - 1] || to - 1 > last[0][0];
      for (int half : {0, 1}) {
        Floats highest = most[half], sum = {};
        for (int key = from; key < to; ++key) {
          Floats x = head.capped(scores[key - block][half]);
          if (is_at_an_edge) x = ((first[half] > key) | (last[half] < key)) ? splat(-INFINITY) : x;
          highest = larger(scores[key - block][half] = x, highest);
        }
        for (int i = from - block; i < to - block; ++i) sum += scores[i][half] = exp(scores[i][half] - highest);
        kept[half] = exp(most[half] - highest);
        most[half] = highest;
        weight[half] = fma(weight[half], kept[half], sum);
      }
      for (int i = 0; i < head.size; i += ROWS) mix(head, i, from, to, scores + (from - block), kept, out + i);
    }
  }

  template <class AnyHead>
  void score(const AnyHead& head, int key, int end, Pair* out) const {
    const float *const start = head.key(key), *keys[ROWS];
    UNROLL for (int row = 0; row < ROWS; ++row) keys[row] = head.key_after(start, row, end - 1 - key);
    Floats sums[ROWS][2] = {};
    for (int64_t i = 0; i < head.size; ++i)
      UNROLL for (int row = 0; row < ROWS; ++row)
        accumulate(sums[row], keys[row][i * AnyHead::DIMENSION_STRIDE], queries[i]);
    UNROLL for (int row = 0; row < ROWS; ++row) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
  }

  template <class AnyHead>
  static void mix(const AnyHead& head, int dimension, int key, int end, const Pair* weights, const Pair& kept,
                  Pair* out) {
    Floats sums[ROWS][2] = {};
    const int64_t stride = head.value_stride();
    while (key < end) {
      const float* values = head.value(key) + dimension;
      for (const int stop = std::min(end, key / PAGE * PAGE + PAGE); key < stop; ++key, ++weights, values += stride)
        UNROLL for (int row = 0; row < ROWS; ++row) accumulate(sums[row], values[row], *weights);
    }
    UNROLL for (int row = 0; row < ROWS; ++row)
      UNROLL for (int half = 0; half < 2; ++half) out[row][half] = fma(out[row][half], kept[half], sums[row][half]);
  }
};

// One query's softmax over one span, not yet divided by its weight. `most` and `weight` are the same in every lane.
struct Partial {
  Floats most, weight;
  Floats outputs[MAX_HEAD_SIZE / LANES];
  Floats kept, weights[BLOCK / LANES];  // of the current block
};

// One token's queries, with a key in each lane. This is decoding, which waits on memory. So while a block's keys are
// read, its values are fetched, and while those are read, the next block's keys. The queries take turns at fetching.
class FewQueries {
 public:
  FewQueries(const PagedHead& head, const float* queries, int count, int length)
      : head_(head), queries_(queries), count_(count), length_(length) {}

  void attend_span(int start, int end, Partial* partials) const {
    for (Partial* partial = partials; partial < partials + count_; ++partial) {
      partial->most = splat(-FLT_MAX);
      partial->weight = Floats{};
      std::fill_n(partial->outputs, head_.size / LANES, Floats{});
    }
    for (int block = start / BLOCK * BLOCK; block < end; block += BLOCK) {
      const int from = std::max(start, block), to = std::min(end, block + BLOCK);
      for (int query = 0; query < count_; ++query) weigh(query, block, from, to, partials[query]);
      for (int query = 0; query < count_; ++query)
        for (int vector = 0, vectors = head_.size / LANES; vector < vectors;) {
          if (vectors - vector >= 8) vector += mix<8>(query, vector, from, to, partials[query]);
          else if (vectors - vector >= 4) vector += mix<4>(query, vector, from, to, partials[query]);
          else if (vectors - vector >= 2) vector += mix<2>(query, vector, from, to, partials[query]);
          else vector += mix<1>(query, vector, from, to, partials[query]);
        }
    }
  }

 private:
  static constexpr int PAGES = BLOCK / PAGE, VECTORS = BLOCK / LANES, VECTORS_A_PAGE = PAGE / LANES;

  void weigh(int query, int block, int from, int to, Partial& partial) const {
    const float *keys[PAGES], *fetched[PAGES];
    for (int page = 0; page < PAGES; ++page) {
      const int key = std::clamp(block + page * PAGE, from, to - 1) / PAGE * PAGE;  // one that is outside repeats one
      keys[page] = head_.key(key);
      fetched[page] = page % count_ == query ? head_.value(key) : keys[page];
    }
    Floats scores[VECTORS] = {};
    const float* const x = queries_ + query * head_.size;
    for (int64_t i = 0; i < head_.size; ++i) {
      UNROLL for (int page = 0; page < PAGES; ++page) prefetch(fetched[page] + i * PAGE);
      UNROLL for (int j = 0; j < VECTORS; ++j)
        scores[j] = fma(load(keys[j / VECTORS_A_PAGE] + i * PAGE + j % VECTORS_A_PAGE * LANES), splat(x[i]), scores[j]);
    }

    Ints key;
    for (int lane = 0; lane < LANES; ++lane) key[lane] = block + lane;
    Floats highest = partial.most;
    UNROLL for (int j = 0; j < VECTORS; ++j, key += LANES) {
      scores[j] = ((key < from) | (key >= to)) ? splat(-INFINITY) : head_.capped(scores[j]);
      highest = larger(scores[j], highest);
    }
    highest = splat(largest(highest));
    UNROLL for (int j = 0; j < VECTORS; ++j) partial.weights[j] = exp(scores[j] - highest);
    partial.kept = exp(partial.most - highest);
    partial.most = highest;
  }

  // Adds the block's values to COUNT vectors of the output, and returns COUNT.
  template <int COUNT>
  int mix(int query, int vector, int key, int end, Partial& partial) const {
    const float* weights = reinterpret_cast<const float*>(partial.weights) + key % BLOCK;
    Floats sums[COUNT] = {}, weight = {};
    while (key < end) {
      const float* values = head_.value(key) + vector * LANES;
      const bool fetches = key / PAGE % PAGES % count_ == query && key / PAGE * PAGE + BLOCK < length_;
      const float* fetched = values;
      if (fetches) fetched = head_.key(key / PAGE * PAGE + BLOCK) + key % PAGE * head_.size + vector * LANES;
      for (const int stop = std::min(end, key / PAGE * PAGE + PAGE); key < stop; ++key) {
        const Floats own = splat(*weights++);
        weight += own;
        UNROLL for (int i = 0; i < COUNT * LANES; i += 16) prefetch(fetched + i);
        UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = fma(load(values + i * LANES), own, sums[i]);
        values += head_.size;
        fetched += head_.size;
      }
    }
    Floats* const out = partial.outputs + vector;
    UNROLL for (int i = 0; i < COUNT; ++i) out[i] = fma(out[i], partial.kept, sums[i]);
    if (!vector) partial.weight = fma(partial.weight, partial.kept, weight);
    return COUNT;
  }

  const PagedHead& head_;
  const float* const queries_;  // [count, size] scaled
  const int count_, length_;    // the length is the sequence's
};

// Merges `count` partials that are `stride` apart into the first, and writes the answer.
inline void merge(Partial* partials, int64_t count, int64_t stride, int size, float sink, float* out) {
  Partial& all = partials[0];
  for (int64_t index = 1; index < count; ++index) {
    const Partial& span = partials[index * stride];
    const Merger merged(all.most, span.most);
    all.most = merged.most;
    all.weight = merged(all.weight, span.weight);
    for (int i = 0; i < size / LANES; ++i) all.outputs[i] = merged(all.outputs[i], span.outputs[i]);
  }
  const Floats inverse = inverse_weight(all.weight, all.most, splat(sink));
  for (int i = 0; i < size / LANES; ++i) store(out + i * LANES, all.outputs[i] * inverse);
}

// softmax(queries × keys) × values for one head of keys, a block of keys at a time, with no matrix of scores.
//
// Prompts and decoding run this one kernel, on tiles of up to six queries. No query's arithmetic depends on the others
// in its tile, so its answer is the same to the bit in any batch, and on any number of threads:
//   - a score sums over the head's dimensions, and a block's weighted values over its keys, in one order;
//   - blocks make a span by the online softmax, spans are merged in order, and a sink joins last;
//   - where blocks and spans start depends only on the position, and a key that is masked changes nothing.
// Unused cache may hold anything: its scores are dropped, and its values are not read or have an integer weight of 0.
// Scores are in units of ln 2, so that a weight is a power of 2.
#pragma once

#include <cfloat>
#include <utility>

#include "functions.h"
#include "kv_pages.h"

constexpr int TILE_QUERIES = 6;  // their sums fill the registers
constexpr int PANEL_TILES = 16;
constexpr float LOG2_E = 1.44269504f;

// Where the span of keys ends that has this one. Spans are what threads share out, and each costs a merge. So they are
// one block long in the first 1,024 keys, and then double as the position does, up to eight blocks.
inline int span_end(int key) {
  int length = BLOCK;
  while (length < 8 * BLOCK && key >= 16 * length) length *= 2;
  return key / length * length + length;
}

INLINE Floats power_of_2(Floats x) {
  Floats one[] = {x};
  raise_2_to(one);
  return one[0];
}

// A tile's share of the next block, which it fetches while it reads its own. It takes a line from each page in turn:
// one page after another reads at two thirds of the speed.
struct Fetch {
  const KeyBlock& block;
  int64_t start;  // bytes into each page
  int64_t pace;   // bytes for every 64 that the tile reads, or 0 to fetch nothing

  // For the LINES cache lines that a product reads after its first `done`, which are a multiple of LINES.
  template <int LINES>
  INLINE void step(const Word* const* pages, uint64_t done) const {
    if (!pace) return;
    const uint64_t page = LINES == BLOCK_PAGES ? 0 : done % BLOCK_PAGES, at = start + done * pace / BLOCK_PAGES;
    UNROLL for (int i = 0; i < LINES; ++i) prefetch_to_l2(reinterpret_cast<const char*>(pages[page + i]) + at);
  }
};

// A tile's softmax over some keys, not yet divided by its weight, is an array of vectors: the highest scores and the
// weights, each with a query in each lane, and then each query's weighted values. A panel's is its tiles', end to end.
enum SoftmaxPart { HIGHEST, WEIGHT, OUTPUTS };

constexpr int64_t softmax_vectors(int64_t queries, int size) {
  return divide_up(queries, TILE_QUERIES) * OUTPUTS + queries * size / LANES;
}

// Up to TILE_QUERIES queries, as the rows of two small matrix products.
template <class Format>
class QueryTile {
 public:
  void start(int size, float softcap) {
    size_ = size;
    softcap_ = softcap * LOG2_E;
    rows_ = 0;
    sinks_ = Floats{};
  }

  // It sees the keys from `first` up to `end`, neither of which may be less than the last query's.
  void add_query(const float* query, int first, int end, float sink) {
    scales_[rows_] = Format::encode(query, size_, queries_[rows_]);
    first_[rows_] = first;
    end_[rows_] = end;
    reinterpret_cast<float*>(&sinks_)[rows_] = sink * LOG2_E;
    ++rows_;
  }

  void clear(Floats* softmax) const {
    softmax[HIGHEST] = splat(-FLT_MAX);
    softmax[WEIGHT] = Floats{};
    std::fill_n(softmax + OUTPUTS, rows_ * size_ / LANES, Floats{});
  }

  // Adds the block that starts at that key to the softmax.
  void attend(const KeyBlock& block, int start, const Fetch& fetch, Floats* softmax) const {
    static constexpr auto products = by_height([](auto rows) { return Products{score<rows>, mix<rows>}; },
                                               std::make_index_sequence<TILE_QUERIES>());
    Work work(block, fetch);
    work.from = std::max(first_[0] - start, 0);
    work.to = std::min(end_[rows_ - 1] - start, BLOCK);
    if (work.from >= work.to) return;
    products[rows_ - 1].score(*this, work);
    const bool sees_all = first_[rows_ - 1] <= start && start + BLOCK <= end_[0];
    if (sees_all && !softcap_) weigh<true>(work, start, softmax);
    else weigh<false>(work, start, softmax);
    products[rows_ - 1].mix(*this, work, softmax + OUTPUTS);
  }

  void merge(Floats* softmax, const Floats* later) const {
    const Floats highest = larger(later[HIGHEST], softmax[HIGHEST]);
    const Floats kept = power_of_2(softmax[HIGHEST] - highest), added = power_of_2(later[HIGHEST] - highest);
    softmax[HIGHEST] = highest;
    softmax[WEIGHT] = fma(softmax[WEIGHT], kept, later[WEIGHT] * added);
    const int vectors = size_ / LANES;
    for (int row = 0; row < rows_; ++row) {
      const Floats own_kept = splat(kept[row]), own_added = splat(added[row]);
      for (int at = OUTPUTS + row * vectors; at < OUTPUTS + (row + 1) * vectors; ++at)
        softmax[at] = fma(softmax[at], own_kept, later[at] * own_added);
    }
  }

  // Writes each query's answer. A sink is one more score, which has no value. -INFINITY is no sink.
  void finish(const Floats* softmax, float* const* outs) const {
    const Floats highest = larger(sinks_, softmax[HIGHEST]);
    const Floats kept = power_of_2(softmax[HIGHEST] - highest);
    const Floats factor = kept / fma(softmax[WEIGHT], kept, power_of_2(sinks_ - highest));
    const int size = size_;
    const Floats* from = softmax + OUTPUTS;
    for (int row = 0; row < rows_; ++row) {
      float* const out = outs[row];
      const Floats own = splat(factor[row]);
      for (int i = 0; i < size; i += LANES) store(out + i, *from++ * own);
    }
  }

 private:
  using Sums = typename Format::Sums;
  static constexpr int VECTORS = BLOCK / LANES, PAGE_VECTORS = PAGE / LANES;
  static constexpr int STEPS = BLOCK / Format::PER_WORD, PAGE_STEPS = PAGE / Format::PER_WORD;  // rows of values' words

  // What the three stages of a block hand on.
  struct Work {
    Work(const KeyBlock& block, const Fetch& fetch) : block(block), fetch(fetch) {}

    const KeyBlock& block;
    const Fetch& fetch;
    int from, to;                                     // the block's keys that any query sees
    Floats weights[TILE_QUERIES][VECTORS];            // first the scores
    alignas(64) int16_t levels[TILE_QUERIES][BLOCK];  // the weights, for 16-bit values
    Floats kept, unit;                                // by query: what scales the earlier outputs, and a level

    int first_vector() const { return from / PAGE * PAGE_VECTORS; }
    int end_vector() const { return (to + PAGE - 1) / PAGE * PAGE_VECTORS; }
  };

  struct Products {
    void (*score)(const QueryTile&, Work&);
    void (*mix)(const QueryTile&, const Work&, Floats*);
  };

  // For how many vectors of sums in each row the registers have room.
  static constexpr int widest(int rows) {
    if (LANES == 16) return 4;
    return rows == 1 ? 8 : rows <= 3 ? 4 : 2;
  }

  // Calls part(count, vector) on runs of COUNT vectors, and then on shorter ones. The vectors make whole pages.
  template <int COUNT, class Part>
  static INLINE void in_runs(int vector, int end, const Part& part) {
    for (; end - vector >= COUNT; vector += COUNT) part(std::integral_constant<int, COUNT>(), vector);
    if constexpr (COUNT > PAGE_VECTORS) in_runs<COUNT / 2>(vector, end, part);
  }

  // One step of either product: a word of each row, times COUNT vectors.
  template <int ROWS, int COUNT>
  static INLINE void step(Sums (&sums)[ROWS][COUNT], const Word* words, int stride, const Floats (&vectors)[COUNT]) {
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const Floats word = splat(load<Word>(words + row * stride));
      UNROLL for (int i = 0; i < COUNT; ++i) sums[row][i] = Format::add(sums[row][i], vectors[i], word);
    }
  }

  template <int ROWS>
  static void score(const QueryTile& tile, Work& work) {
    in_runs<widest(ROWS)>(work.first_vector(), work.end_vector(), [&](auto count, int vector) {
      constexpr int COUNT = count, PAGES = COUNT / PAGE_VECTORS;
      const Word* const* pages = work.block.keys + vector / PAGE_VECTORS;
      const int64_t depth = tile.size_ / Format::PER_WORD;
      const Fetch fetch = work.fetch;
      Sums sums[ROWS][COUNT] = {};
      for (int64_t at = 0, lines = vector / PAGE_VECTORS * depth; at < depth; ++at, lines += PAGES) {
        fetch.step<PAGES>(fetch.block.keys, lines);
        Floats keys[COUNT];
        UNROLL for (int i = 0; i < COUNT; ++i)
          keys[i] = load(pages[i / PAGE_VECTORS] + at * PAGE + i % PAGE_VECTORS * LANES);
        step(sums, tile.queries_[0] + at, QUERY_STRIDE, keys);
      }
      Floats* const out = work.weights[0] + vector;
      Floats scales[COUNT];
      UNROLL for (int i = 0; i < COUNT; ++i) scales[i] = tile.scales_of(work.block.keys, vector + i);
      UNROLL for (int row = 0; row < ROWS; ++row) {
        const float scale = Format::IS_SCALED ? tile.scales_[row] : 1.0f;
        UNROLL for (int i = 0; i < COUNT; ++i)
          out[row * VECTORS + i] = __builtin_convertvector(sums[row][i], Floats) * (scales[i] * scale);
      }
    });
  }

  // Turns the scores into weights. IS_PLAIN is for a block with nothing to mask or to cap.
  template <bool IS_PLAIN>
  void weigh(Work& work, int start, Floats* softmax) const {
    const int first = IS_PLAIN ? 0 : work.first_vector(), end = IS_PLAIN ? VECTORS : work.end_vector();
    Floats peaks[TILE_QUERIES], sums[TILE_QUERIES], scaled_sums[TILE_QUERIES];
    for (int row = 0; row < rows_; ++row) {
      Floats most = splat(-INFINITY);
      UNROLL for (int i = first; i < end; ++i) {
        Floats& scores = work.weights[row][i];
        if (!IS_PLAIN && softcap_) scores = softcap_ * tanh(scores / softcap_);
        if (!IS_PLAIN) scores = is_seen(row, start + i * LANES) ? scores : splat(-INFINITY);
        most = larger(scores, most);
      }
      peaks[row] = most;
    }
    const Floats highest = larger(by_row(peaks, larger), softmax[HIGHEST]);

    for (int row = 0; row < rows_; ++row) {
      Floats sum = {}, scaled_sum = {};
      in_runs<4>(first, end, [&](auto count, int vector) INLINED {
        constexpr int COUNT = count;
        Floats weights[COUNT];
        UNROLL for (int i = 0; i < COUNT; ++i) weights[i] = work.weights[row][vector + i] - highest[row];
        raise_2_to(weights);
        UNROLL for (int i = 0; i < COUNT; ++i) {
          sum += weights[i];
          if constexpr (Format::IS_SCALED) {
            weights[i] *= scales_of(work.block.values, vector + i);
            if (!IS_PLAIN) weights[i] = is_seen(row, start + (vector + i) * LANES) ? weights[i] : Floats{};
            scaled_sum += weights[i];
          }
          work.weights[row][vector + i] = weights[i];
        }
      });
      sums[row] = sum;
      scaled_sums[row] = scaled_sum;
    }
    work.kept = power_of_2(softmax[HIGHEST] - highest);
    softmax[HIGHEST] = highest;
    softmax[WEIGHT] = fma(softmax[WEIGHT], work.kept, by_row(sums, plus));

    if constexpr (Format::IS_SCALED) {  // a query's levels add up to the top one, so their products fit in 32 bits
      const Floats whole = by_row(scaled_sums, plus);
      const Floats factor = whole > Format::NEGLIGIBLE ? Format::TOP_LEVEL / whole : Floats{};
      work.unit = whole * (1 / Format::TOP_LEVEL);
      for (int row = 0; row < rows_; ++row)
        UNROLL for (int i = first; i < end; ++i)
          Format::store_levels(work.levels[row] + i * LANES, work.weights[row][i] * factor[row]);
    }
  }

  // Adds the weighted values to the outputs. It reads from each page in turn, which memory serves faster.
  template <int ROWS>
  static void mix(const QueryTile& tile, const Work& work, Floats* outputs) {
    in_runs<widest(ROWS)>(0, tile.size_ / LANES, [&tile, &work, outputs](auto count, int vector) {
      constexpr int COUNT = count, LINES = COUNT / PAGE_VECTORS;
      const uint64_t size = tile.size_;
      const Fetch fetch = work.fetch;
      const auto* weights = Format::IS_SCALED ? static_cast<const void*>(work.levels) : work.weights;
      Sums sums[ROWS][COUNT] = {};
      const uint64_t end = (work.to + Format::PER_WORD - 1) / Format::PER_WORD;
      const uint64_t first = work.from / Format::PER_WORD;
      uint64_t lines = vector / PAGE_VECTORS * STEPS;  // that have been read
      for (uint64_t in_page = 0; in_page < std::min<uint64_t>(PAGE_STEPS, end); ++in_page) {
        const uint64_t offset = in_page * size + vector * LANES;
        uint64_t page = (first + PAGE_STEPS - 1 - in_page) / PAGE_STEPS;  // the first where this row is seen
        for (uint64_t at = page * PAGE_STEPS + in_page; at < end; at += PAGE_STEPS, ++page, lines += LINES) {
          fetch.step<LINES>(fetch.block.values, lines);
          const Word* const from = work.block.values[page] + offset;
          Floats values[COUNT];
          UNROLL for (int i = 0; i < COUNT; ++i) values[i] = load(from + i * LANES);
          step(sums, static_cast<const Word*>(weights) + at, STEPS, values);
        }
      }
      Floats* out = outputs + vector;
      UNROLL for (int row = 0; row < ROWS; ++row, out += size / LANES) {
        const Floats kept = splat(work.kept[row]), unit = splat(Format::IS_SCALED ? work.unit[row] : 1.0f);
        UNROLL for (int i = 0; i < COUNT; ++i)
          out[i] = fma(out[i], kept, __builtin_convertvector(sums[row][i], Floats) * unit);
      }
    });
  }

  // Each row's lanes, combined into that row's lane.
  template <class Combine>
  INLINE Floats by_row(const Floats* rows, Combine combine) const {
    static_assert(TILE_QUERIES == 6);
    const auto pair = [&](int row) INLINED {
      return fold(rows[std::min(row, rows_ - 1)], rows[std::min(row + 1, rows_ - 1)], combine);
    };
    const Floats last = pair(4);
    const Floats eighths = fold(fold(pair(0), pair(2), combine), fold(last, last, combine), combine);
    return LANES == 8 ? eighths : fold(eighths, eighths, combine);
  }

  // Which of the vector of keys that starts at this one the row's query sees.
  INLINE Ints is_seen(int row, int key) const {
    static constexpr int32_t LANE_NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    using Naturals = uint32_t __attribute__((vector_size(sizeof(Ints))));
    const Naturals past_first = load<Naturals>(LANE_NUMBERS) + uint32_t(key - first_[row]);  // huge for one before it
    return past_first < uint32_t(end_[row] - first_[row]);
  }

  INLINE Floats scales_of(const Word* const* pages, int vector) const {
    if constexpr (Format::IS_SCALED)
      return load(pages[vector / PAGE_VECTORS] + Format::scales_at(size_) + vector % PAGE_VECTORS * LANES);
    else
      return splat(1.0f);
  }

  static constexpr int QUERY_STRIDE = MAX_HEAD_SIZE / Format::PER_WORD + 16;  // words. Rows fall in different sets.
  alignas(64) Word queries_[TILE_QUERIES][QUERY_STRIDE];
  Floats sinks_;
  float scales_[TILE_QUERIES];
  int first_[TILE_QUERIES], end_[TILE_QUERIES];
  int size_, rows_;
  float softcap_;
};

// The queries that go through the keys together, so that each block is read from memory once for all of them.
template <class Format>
class QueryPanel {
 public:
  QueryPanel(int size, float softcap) : size_(size), stride_(softmax_vectors(TILE_QUERIES, size)), softcap_(softcap) {}

  // The query is scaled, and `out` is where its answer goes. The rest is as for a tile.
  void add_query(const float* query, int first, int end, float sink, float* out) {
    if (queries_ % TILE_QUERIES == 0) tiles_[count_++].start(size_, softcap_);
    tiles_[count_ - 1].add_query(query, first, end, sink);
    outs_[queries_++] = out;
  }

  // The softmax over the keys from `start` up to `end`, which are in one span.
  template <class Keys>
  void attend(Keys& keys, int start, int end, Floats* softmax) const {
    for (int i = 0; i < count_; ++i) tiles_[i].clear(softmax + i * stride_);
    const int share = PAGE * size_ / Format::PER_WORD * sizeof(Word) / count_;  // bytes of each page
    const bool has_small_shares = count_ >= PANEL_TILES / 2;  // which are fetched at once, to spare the products
    const int pace = has_small_shares || !Keys::IS_FAR ? 0 : divide_up(64, count_);
    for (int key = start / BLOCK * BLOCK; key < end; key += BLOCK) {
      const KeyBlock block = keys.read(key), next = keys.locate(key + BLOCK);
      if constexpr (Format::IS_SCALED)
        for (int page = 0; page < BLOCK_PAGES; ++page) {
          prefetch_to_l2(next.keys[page] + Format::scales_at(size_));
          prefetch_to_l2(next.values[page] + Format::scales_at(size_));
        }
      for (int i = 0; i < count_; ++i) {
        if (Keys::IS_FAR && has_small_shares) next.fetch(i * share, (i + 1) * share);
        tiles_[i].attend(block, key, {next, i * share, pace}, softmax + i * stride_);
      }
    }
  }

  void merge(Floats* softmax, const Floats* later) const {
    for (int i = 0; i < count_; ++i) tiles_[i].merge(softmax + i * stride_, later + i * stride_);
  }

  void finish(const Floats* softmax) const {
    for (int i = 0; i < count_; ++i) tiles_[i].finish(softmax + i * stride_, outs_ + i * TILE_QUERIES);
  }

 private:
  const int size_, stride_;
  const float softcap_;
  int queries_ = 0;
  int count_ = 0;  // of tiles
  QueryTile<Format> tiles_[PANEL_TILES];
  float* outs_[PANEL_TILES * TILE_QUERIES];
};

// Shares a step's attention out between threads: a prompt by its queries, and a decoded token by its keys.
// How it is shared out changes no bit of the answer.
#pragma once

#include <vector>

#include "softmax.h"

// Which keys each of a step's tokens sees.
struct AttentionShape {
  int64_t kv_heads, group;  // group: heads of queries for each head of keys
  int64_t head_size, window;
  bool causal;
  int64_t sequences;
  const int32_t* offsets;         // [sequences + 1]
  const int32_t* cached_lengths;  // [sequences], or null if there is no cache

  int64_t fresh(int sequence) const { return offsets[sequence + 1] - offsets[sequence]; }
  int64_t cached(int sequence) const { return cached_lengths ? cached_lengths[sequence] : 0; }
  int64_t length(int sequence) const { return cached(sequence) + fresh(sequence); }

  // For one head of keys. They are numbered by token, and then by head within the group.
  int64_t queries(int sequence) const { return fresh(sequence) * group; }

  int64_t first_key(int64_t position) const { return window ? std::max<int64_t>(position + 1 - window, 0) : 0; }

  int64_t end_key(int sequence, int64_t position) const {
    if (causal) return position + 1;
    return window ? std::min(position + window, length(sequence)) : length(sequence);
  }
};

class AttentionPlan {
 public:
  // A panel of queries, over some spans of keys.
  struct Task {
    int sequence, head;
    int64_t query, queries;  // the first, and how many
    int key, end;
    bool writes;     // whether it writes the new tokens among its keys to the cache. No other task then reads them.
    int split = -1;  // which one it is a part of, unless it has all of the panel's keys
    int span = 0;    // how many of that split's spans come before its own
  };

  // A panel whose keys are shared out. Each span's softmax is kept, and the part that ends last merges them.
  struct Split {
    int64_t start;  // among the kept vectors
    int spans, parts;
  };

  // A prompt's new tokens in one page, which are written before the tasks start.
  struct NewPage {
    int sequence, position;
  };

  std::vector<NewPage> pages;
  std::vector<Task> tasks;
  std::vector<Split> splits;
  int64_t kept_vectors = 0;

  AttentionPlan(const AttentionShape& shape, int64_t threads) : shape_(shape) {
    int64_t tiles = 0, keys = 0;
    for (int sequence = 0; sequence < shape.sequences; ++sequence)
      if (has_few_queries(sequence)) keys += shape.length(sequence) - shape.first_key(shape.cached(sequence));
      else tiles += divide_up(shape.queries(sequence), TILE_QUERIES);
    tiles *= shape.kv_heads;
    keys *= shape.kv_heads;
    const int64_t panel_tiles = std::clamp<int64_t>(tiles / (PANELS_A_THREAD * threads), 2, PANEL_TILES);
    const int64_t part_keys = divide_up(keys, threads > 1 ? PARTS_A_THREAD * threads : 1);

    tasks.reserve(shape.sequences * shape.kv_heads + PARTS_A_THREAD * threads);
    for (int sequence = 0; sequence < shape.sequences; ++sequence) {
      if (!shape.fresh(sequence)) continue;
      if (has_few_queries(sequence))
        for (int head = 0; head < shape.kv_heads; ++head) add_parts(sequence, head, part_keys);
      else
        add_panels(sequence, panel_tiles);
    }
  }

 private:
  static constexpr int FEW_QUERIES = 8 * TILE_QUERIES;  // as a decoded token and its guesses have
  // Enough tasks that the threads end at about one time. A smaller panel reads the keys more often.
  static constexpr int PANELS_A_THREAD = 4, PARTS_A_THREAD = 16;

  bool has_few_queries(int sequence) const { return shape_.cached_lengths && shape_.queries(sequence) <= FEW_QUERIES; }

  Task whole_task(int sequence, int head, int64_t query, int64_t end_query) const {
    const int64_t cached = shape_.cached(sequence);
    const int key = shape_.first_key(cached + query / shape_.group);
    const int end = shape_.end_key(sequence, cached + (end_query - 1) / shape_.group);
    return {sequence, head, query, end_query - query, key, end, has_few_queries(sequence)};
  }

  void add_panels(int sequence, int64_t panel_tiles) {
    const int64_t queries = shape_.queries(sequence);
    const int64_t tiles = divide_up(queries, TILE_QUERIES), panels = divide_up(tiles, panel_tiles);
    const auto start_of = [&](int64_t panel) { return std::min(tiles * panel / panels * TILE_QUERIES, queries); };
    for (int head = 0; head < shape_.kv_heads; ++head)
      for (int64_t panel = panels - 1; panel >= 0; --panel)  // the longest task first
        tasks.push_back(whole_task(sequence, head, start_of(panel), start_of(panel + 1)));
    if (!shape_.cached_lengths) return;
    for (int position = shape_.cached(sequence); position < shape_.length(sequence); position = page_end(position))
      pages.push_back({sequence, position});
  }

  // Cuts the keys between spans, into parts that have at least `part_keys`.
  void add_parts(int sequence, int head, int64_t part_keys) {
    const Task whole = whole_task(sequence, head, 0, shape_.queries(sequence));
    Split split = {kept_vectors, 0, 0};
    for (Task part = whole; part.key < whole.end; part.key = part.end) {
      part.split = splits.size();
      part.span = split.spans;
      for (part.end = part.key; part.end < whole.end && part.end - part.key < part_keys; ++split.spans)
        part.end = std::min(span_end(part.end), whole.end);
      tasks.push_back(part);
      ++split.parts;
    }
    if (split.parts == 1) {
      tasks.back() = whole;
      return;
    }
    splits.push_back(split);
    kept_vectors += split.spans * softmax_vectors(whole.queries, shape_.head_size);
  }

  const AttentionShape& shape_;
};

// Attention over packed tokens, with RoPE and the cache's update if it is given their inputs.
#pragma once

#include "ort.h"
#include "softmax.h"

class Attention {
 public:
  explicit Attention(const Node& node)
      : heads_(node.integer("heads")), kv_heads_(node.integer("kv_heads")), size_(node.integer("head_size")),
        window_(node.integer("window")), causal_(node.integer("causal")), joined_(node.integer("joined")),
        has_sinks_(node.integer("sinks")), scale_(node.real("scale")), softcap_(node.real("softcap")),
        threads_(node.threads()) {
    require(kv_heads_ > 0 && heads_ > 0 && heads_ < 1 << 16 && heads_ % kv_heads_ == 0, "attention has uneven groups");
    require(size_ > 0 && size_ % 16 == 0 && size_ <= MAX_HEAD_SIZE && window_ >= 0, "no kernel takes these heads");
  }

  void compute(const Run& run) const {
    const Batch batch = bind(run);
    const int64_t parts = batch.cache[0] ? divide_up(batch.tokens, WRITTEN_TOGETHER) : 0;
    run.parallel(batch.tokens > 1 ? threads_ : 1, parts * kv_heads_,
                 [&](int64_t task) { write_cache(batch, task / kv_heads_, task % kv_heads_); });

    // A task is a panel of a prompt's queries, or a span of a decoded token's keys, so that one token fills the cores.
    const int64_t group = heads_ / kv_heads_;
    std::vector<Task> tasks;
    int64_t spans = 0;
    for (int sequence = 0; sequence < batch.sequences; ++sequence)
      for (int head = 0; head < kv_heads_; ++head)
        if (const int64_t fresh = batch.fresh(sequence); fresh == 1 && batch.cache[0])
          for (int64_t key = first_key(batch.cached(sequence)); key <= batch.cached(sequence); key = span_end(key))
            tasks.push_back({sequence, head, key, spans++});
        else
          for (int64_t query = (divide_up(fresh * group, PANEL) - 1) * PANEL; query >= 0; query -= PANEL)
            tasks.push_back({sequence, head, query, -1});

    Scratch<Partial> partials(spans * group);
    Scratch<float> queries(spans * group * size_);
    run.parallel(threads_, tasks.size(), [&](int64_t index) {
      const Task& task = tasks[index];
      if (task.span < 0) return attend_prompt(batch, task);
      float* own = &queries[task.span * group * size_];
      for (int64_t i = 0; i < group; ++i)
        read_query(batch, batch.offsets[task.sequence], task.head * group + i, own + i * size_);
      const int64_t length = batch.cached(task.sequence) + 1;
      const PagedHead head = paged_head(batch, task.sequence, task.head);
      const FewQueries few(head, own, group, length);
      few.attend_span(task.start, std::min(span_end(task.start), length), &partials[task.span * group]);
    });

    for (const Task& task : tasks) {
      const int64_t position = batch.cached(task.sequence);
      if (task.span < 0 || task.start != first_key(position)) continue;
      float* out = batch.out + (batch.offsets[task.sequence] * heads_ + task.head * group) * size_;
      const int64_t count = position / SPAN - task.start / SPAN + 1;
      for (int64_t i = 0; i < group; ++i) {
        const float sink = batch.sink(task.head * group + i);
        merge(&partials[task.span * group + i], count, group, size_, sink, out + i * size_);
      }
    }
  }

 private:
  // A node may stop after OFFSETS or PAST_VALUE. If it has sinks, they come after whichever is its last.
  enum Input { QUERY, KEY, VALUE, OFFSETS, CACHED_LENGTHS, PAGE_TABLE, PAST_KEY, PAST_VALUE, COSINES, SINES };
  static constexpr int64_t WRITTEN_TOGETHER = 16;

  struct Batch {
    int64_t tokens, sequences, table_width;
    struct {
      const float* data;
      int64_t stride;
    } rows[3];                                // the new queries, keys and values
    const int32_t *offsets, *cached_lengths;  // [sequences + 1], and [sequences] or null
    const int32_t* page_table;                // [sequences, table_width], or null
    const float *cosines, *sines;             // [tokens, head_size / 2], or null
    const float* sinks;                       // [heads], or null
    float *cache[2], *out;                    // [pages, kv_heads, PAGE * head_size], or null

    int64_t fresh(int sequence) const { return offsets[sequence + 1] - offsets[sequence]; }
    int64_t cached(int sequence) const { return cached_lengths ? cached_lengths[sequence] : 0; }
    float sink(int64_t head) const { return sinks ? sinks[head] : -INFINITY; }
  };

  struct Task {
    int sequence, head;
    int64_t start, span;  // the first query and -1, or the first key and the span's number
  };

  // Checks every size and index that an address depends on.
  Batch bind(const Run& run) const {
    Batch batch = {};
    const Tensor<int32_t> offsets = run.input<int32_t>(OFFSETS);
    require(offsets.size && !offsets.data[0] && std::is_sorted(offsets.data, offsets.data + offsets.size),
            "query_offsets must rise from 0");
    batch.offsets = offsets.data, batch.sequences = offsets.size - 1, batch.tokens = offsets.data[batch.sequences];
    int64_t column = 0;
    for (int kind : {QUERY, KEY, VALUE}) {
      const Tensor<float> rows = run.input(kind);
      const int64_t own = (kind == QUERY ? heads_ : kv_heads_) * size_;
      const int64_t width = joined_ ? (heads_ + 2 * kv_heads_) * size_ : own;
      require(rows.size == batch.tokens * width, "attention's inputs do not have a row for each token");
      batch.rows[kind] = {rows.data + column, width};
      column += joined_ ? own : 0;
    }
    const int64_t shape[] = {batch.tokens, heads_ * size_};
    batch.out = run.output(0, shape, 2);
    const size_t input_count = run.input_count() - has_sinks_;
    if (has_sinks_) {
      const Tensor<float> sinks = run.input(input_count);
      require(sinks.size == heads_, "attention must have a sink for each head");
      batch.sinks = sinks.data;
    }
    if (input_count <= CACHED_LENGTHS) return batch;

    const Tensor<int32_t> cached = run.input<int32_t>(CACHED_LENGTHS);
    require(causal_ && cached.size == batch.sequences, "cached_lengths must have a length for each sequence");
    batch.cached_lengths = cached.data;
    const Tensor<int32_t> table = run.input<int32_t>(PAGE_TABLE);
    require(table.rank == 2 && table.shape[0] == batch.sequences && table.shape[1] < (1 << 30) / PAGE,
            "page_table must have a row for each sequence");
    batch.page_table = table.data, batch.table_width = table.shape[1];
    int64_t pages = INT32_MAX;
    for (int kind : {0, 1}) {
      const Tensor<float> past = run.input(PAST_KEY + kind);
      require(past.rank == 3 && past.shape[1] == kv_heads_ && past.shape[2] == PAGE * size_,
              "the cache has the wrong shape");
      pages = std::min(pages, past.shape[0]);
      batch.cache[kind] = run.output(1 + kind, past.shape, 3);
      require(batch.cache[kind] == past.data, "the past and the present must be bound to one buffer");
    }
    for (int sequence = 0; sequence < batch.sequences; ++sequence) {
      const int64_t used = divide_up(batch.cached(sequence) + batch.fresh(sequence), PAGE);
      require(batch.cached(sequence) >= 0 && used <= batch.table_width, "a sequence does not fit in the cache");
      const int32_t* const own = table.data + sequence * batch.table_width;
      require(std::all_of(own, own + used, [pages](int32_t page) { return 0 <= page && page < pages; }),
              "page_table names a page outside the cache");
    }
    if (input_count <= COSINES) return batch;

    const Tensor<float> cosines = run.input(COSINES), sines = run.input(SINES);
    require(size_ % 32 == 0 && cosines.size == batch.tokens * size_ / 2 && sines.size == cosines.size,
            "RoPE's tables do not have a row for each token");
    batch.cosines = cosines.data, batch.sines = sines.data;
    return batch;
  }

  int64_t first_key(int64_t position) const { return window_ ? std::max<int64_t>(position + 1 - window_, 0) : 0; }

  // Attention that is not causal has no cache, so `fresh` is then the sequence's length.
  int64_t last_key(int64_t position, int64_t fresh) const {
    if (causal_) return position;
    return (window_ ? std::min(position + window_, fresh) : fresh) - 1;
  }

  static int64_t span_end(int64_t key) { return key / SPAN * SPAN + SPAN; }

  PagedHead paged_head(const Batch& batch, int sequence, int64_t head) const {
    const int64_t start = head * PAGE * size_;
    return {{int(size_), softcap_}, batch.cache[0] + start, batch.cache[1] + start,
            batch.page_table + sequence * batch.table_width, kv_heads_ * PAGE * size_};
  }

  PackedHead packed_head(const Batch& batch, int sequence, int64_t head) const {
    const int64_t token = batch.offsets[sequence];
    return {{int(size_), softcap_}, row(batch, KEY, token, head), row(batch, VALUE, token, head),
            batch.rows[KEY].stride};
  }

  const float* row(const Batch& batch, Input kind, int64_t token, int64_t head) const {
    return batch.rows[kind].data + token * batch.rows[kind].stride + head * size_;
  }

  void rotate(const Batch& batch, int64_t token, const float* from, float factor, float* to) const {
    const int64_t half = size_ / 2;
    if (!batch.cosines)
      for (int64_t i = 0; i < size_; i += LANES) store(to + i, load(from + i) * factor);
    else
      for (int64_t i = 0; i < half; i += LANES) {
        const Floats cosine = load(batch.cosines + token * half + i), sine = load(batch.sines + token * half + i);
        const Floats low = load(from + i), high = load(from + half + i);
        store(to + i, fma(low, cosine, -high * sine) * factor);
        store(to + half + i, fma(high, cosine, low * sine) * factor);
      }
  }

  void read_query(const Batch& batch, int64_t token, int64_t head, float* to) const {
    rotate(batch, token, row(batch, QUERY, token, head), scale_, to);
  }

  // One head of a run of tokens. A page's keys share their cache lines, so those are written close together.
  void write_cache(const Batch& batch, int64_t part, int64_t head) const {
    const int64_t end = std::min((part + 1) * WRITTEN_TOGETHER, batch.tokens);
    for (int64_t token = part * WRITTEN_TOGETHER; token < end; ++token) {
      const int sequence = std::upper_bound(batch.offsets, batch.offsets + batch.sequences, token) - batch.offsets - 1;
      const int64_t position = batch.cached(sequence) + token - batch.offsets[sequence];
      const PagedHead cache = paged_head(batch, sequence, head);
      float key[MAX_HEAD_SIZE], *const column = cache.key(position);
      rotate(batch, token, row(batch, KEY, token, head), 1, key);
      for (int64_t i = 0; i < size_; ++i) column[i * PAGE] = key[i];
      std::memcpy(cache.value(position), row(batch, VALUE, token, head), 4 * size_);
    }
  }

  // A sequence's queries for one head of keys are numbered by token, and then by head within the group.
  void attend_prompt(const Batch& batch, const Task& task) const {
    const int64_t group = heads_ / kv_heads_, fresh = batch.fresh(task.sequence), start = batch.offsets[task.sequence];
    const int count = std::min<int64_t>(PANEL, fresh * group - task.start);
    ManyQueries many;
    float queries[PANEL][MAX_HEAD_SIZE + LANES], *outs[PANEL];
    for (int64_t lane = 0, token = task.start / group, member = task.start % group; lane < PANEL; ++lane) {
      const int64_t head = task.head * group + member, position = batch.cached(task.sequence) + token;
      read_query(batch, start + token, head, queries[lane]);
      many.first[lane / LANES][lane % LANES] = first_key(position);
      many.last[lane / LANES][lane % LANES] = last_key(position, fresh);
      many.sinks[lane / LANES][lane % LANES] = batch.sink(head);
      outs[lane] = batch.out + ((start + token) * heads_ + head) * size_;
      for (int i = 0; i < size_; i += 16) prefetch(outs[lane] + i);
      if (lane + 1 < count && ++member == group) member = 0, ++token;  // spare lanes repeat the last
    }
    Floats square[LANES];
    for (int half : {0, 1})
      for (int i = 0; i < size_; i += LANES) {
        UNROLL for (int j = 0; j < LANES; ++j) square[j] = load(queries[half * LANES + j] + i);
        transpose(square);
        UNROLL for (int j = 0; j < LANES; ++j) many.queries[i + j][half] = square[j];
      }
    if (batch.cache[0]) many.attend(paged_head(batch, task.sequence, task.head));
    else many.attend(packed_head(batch, task.sequence, task.head));
    for (int half : {0, 1})
      for (int i = 0; i < size_; i += LANES) {
        UNROLL for (int j = 0; j < LANES; ++j) square[j] = many.outputs[i + j][half];
        transpose(square);
        UNROLL for (int j = 0; j < LANES; ++j) store(outs[half * LANES + j] + i, square[j]);
      }
  }

  const int64_t heads_, kv_heads_, size_, window_;
  const bool causal_, joined_;  // joined: the three inputs are one tensor, of queries, keys and values side by side
  const bool has_sinks_;
  const float scale_, softcap_;
  const int threads_;
};

// Attention over packed tokens, with RoPE and the cache's update if it is given their inputs.
#pragma once

#include "attention_plan.h"
#include "node.h"

class Attention {
 public:
  explicit Attention(const Node& node)
      : heads_(node.integer("heads")), kv_heads_(node.integer("kv_heads")), size_(node.integer("head_size")),
        window_(node.integer("window")), causal_(node.integer("causal")), joined_(node.integer("joined")),
        has_sinks_(node.integer("sinks")), scale_(node.real("scale")), softcap_(node.real("softcap")) {
    require(kv_heads_ > 0 && heads_ > 0 && heads_ < 1 << 16 && heads_ % kv_heads_ == 0, "attention has uneven groups");
    require(size_ > 0 && size_ % 16 == 0 && size_ <= MAX_HEAD_SIZE && window_ >= 0, "no kernel takes these heads");
  }

  void compute(const Run& run) const {
    const Batch batch = bind(run);
    const AttentionPlan plan(batch, run.pool.count());
    if (!batch.cache[0]) compute_uncached(run, batch, plan);
    else if (batch.is_16_bit) compute_cached<Int16Pages>(run, batch, plan);
    else compute_cached<Fp32Pages>(run, batch, plan);
  }

 private:
  // A node may stop after OFFSETS or PAST_VALUE. If it has sinks, they come after whichever is its last.
  enum Input { QUERY, KEY, VALUE, OFFSETS, CACHED_LENGTHS, PAGE_TABLE, PAST_KEY, PAST_VALUE, COSINES, SINES };
  using Task = AttentionPlan::Task;

  struct Batch : AttentionShape {
    int64_t tokens, table_width;
    struct {
      const float* data;
      int64_t stride;
    } rows[3];                     // the new queries, keys and values
    const int32_t* page_table;     // [sequences, table_width], or null
    const float *cosines, *sines;  // [tokens, head_size / 2], or null
    const float* sinks;            // [heads], or null
    Word* cache[2];                // [pages, kv_heads, words], or null. The number of words tells its format.
    bool is_16_bit;
    float* out;

    float sink(int64_t head) const { return sinks ? sinks[head] : -INFINITY; }
  };

  // How many of a split's parts have ended.
  struct alignas(64) Count {
    std::atomic<int> value{0};
  };

  // Checks every size and index that an address depends on.
  Batch bind(const Run& run) const {
    Batch batch = {{kv_heads_, heads_ / kv_heads_, size_, window_, causal_}};
    const Tensor<int32_t> offsets = run.query_offsets(OFFSETS);
    batch.offsets = offsets.data;
    batch.sequences = offsets.size - 1;
    batch.tokens = offsets.data[batch.sequences];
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
    if (input_count > CACHED_LENGTHS) bind_cache(run, batch);
    if (input_count > COSINES) bind_rope(run, batch);
    return batch;
  }

  void bind_cache(const Run& run, Batch& batch) const {
    const Tensor<int32_t> cached = run.input<int32_t>(CACHED_LENGTHS);
    require(causal_ && cached.size == batch.sequences, "cached_lengths must have a length for each sequence");
    batch.cached_lengths = cached.data;
    const Tensor<int32_t> table = run.input<int32_t>(PAGE_TABLE);
    require(table.rank == 2 && table.shape[0] == batch.sequences && table.shape[1] < (1 << 30) / PAGE,
            "page_table must have a row for each sequence");
    batch.page_table = table.data;
    batch.table_width = table.shape[1];
    batch.is_16_bit = run.input(PAST_KEY).width() == Int16Pages::words(size_);
    const int64_t words = batch.is_16_bit ? Int16Pages::words(size_) : Fp32Pages::words(size_);
    int64_t pages = INT32_MAX;
    for (int kind : {0, 1}) {
      const Tensor<float> past = run.input(PAST_KEY + kind);
      require(past.rank == 3 && past.shape[1] == kv_heads_ && past.shape[2] == words, "the cache has the wrong shape");
      pages = std::min(pages, past.shape[0]);
      batch.cache[kind] = run.output(1 + kind, past.shape, 3);
      require(batch.cache[kind] == past.data, "the past and the present must be bound to one buffer");
    }
    for (int sequence = 0; sequence < batch.sequences; ++sequence) {
      const int64_t used = divide_up(batch.length(sequence), PAGE);
      require(batch.cached(sequence) >= 0 && used <= batch.table_width, "a sequence does not fit in the cache");
      const int32_t* const own = table.data + sequence * batch.table_width;
      require(std::all_of(own, own + used, [pages](int32_t page) { return 0 <= page && page < pages; }),
              "page_table names a page outside the cache");
    }
  }

  void bind_rope(const Run& run, Batch& batch) const {
    const Tensor<float> cosines = run.input(COSINES), sines = run.input(SINES);
    require(size_ % 32 == 0 && cosines.size == batch.tokens * size_ / 2 && sines.size == cosines.size,
            "RoPE's tables do not have a row for each token");
    batch.cosines = cosines.data;
    batch.sines = sines.data;
  }

  void compute_uncached(const Run& run, const Batch& batch, const AttentionPlan& plan) const {
    run.pool.parallel(plan.tasks.size(), [&](int64_t index) {
      const Task& task = plan.tasks[index];
      const int64_t token = batch.offsets[task.sequence];
      PackedKeys keys(row(batch, KEY, token, task.head), row(batch, VALUE, token, task.head), batch.rows[KEY].stride,
                      size_, task.end);
      QueryPanel<Fp32Pages> panel(size_, softcap_);
      read_queries(batch, task, panel);
      attend(panel, keys, task);
    });
  }

  template <class Format>
  void compute_cached(const Run& run, const Batch& batch, const AttentionPlan& plan) const {
    run.pool.parallel(plan.pages.size() * kv_heads_, [&](int64_t index) {
      const AttentionPlan::NewPage& page = plan.pages[index / kv_heads_];
      write_page<Format>(batch, page.sequence, index % kv_heads_, page.position);
    });

    Scratch<Floats> kept(plan.kept_vectors);
    Scratch<Count, 1024> ended(plan.splits.size());
    run.pool.parallel(plan.tasks.size(), [&](int64_t index) {
      const Task& task = plan.tasks[index];
      QueryPanel<Format> panel(size_, softcap_);
      const PagedKeys keys = paged_keys<Format>(batch, task.sequence, task.head);
      if (task.writes) {
        keys.locate(task.key / BLOCK * BLOCK).fetch(0, Format::words(size_) * sizeof(Word));
        for (int at = std::max<int>(task.key, batch.cached(task.sequence)); at < task.end; at = page_end(at))
          write_page<Format>(batch, task.sequence, task.head, at);
      }
      read_queries(batch, task, panel);
      if (task.split < 0) return attend(panel, keys, task);
      const AttentionPlan::Split& split = plan.splits[task.split];
      attend_part(panel, keys, task, split, &kept[split.start], ended[task.split]);
    });
  }

  template <class Format, class Keys>
  void attend(const QueryPanel<Format>& panel, Keys& keys, const Task& task) const {
    constexpr int64_t VECTORS = softmax_vectors(PANEL_TILES * TILE_QUERIES, MAX_HEAD_SIZE);
    Floats softmax[VECTORS], later[VECTORS];
    panel.attend(keys, task.key, std::min(span_end(task.key), task.end), softmax);
    for (int key = span_end(task.key); key < task.end; key = span_end(key)) {
      panel.attend(keys, key, std::min(span_end(key), task.end), later);
      panel.merge(softmax, later);
    }
    panel.finish(softmax);
  }

  template <class Format>
  void attend_part(const QueryPanel<Format>& panel, const PagedKeys& keys, const Task& task,
                   const AttentionPlan::Split& split, Floats* softmaxes, Count& ended) const {
    const int64_t vectors = softmax_vectors(task.queries, size_);
    for (int key = task.key, span = task.span; key < task.end; key = span_end(key), ++span)
      panel.attend(keys, key, std::min(span_end(key), task.end), softmaxes + span * vectors);
    if (ended.value.fetch_add(1, std::memory_order_acq_rel) + 1 < split.parts) return;
    for (int span = 1; span < split.spans; ++span) panel.merge(softmaxes, softmaxes + span * vectors);
    panel.finish(softmaxes);
  }

  template <class Format>
  PagedKeys paged_keys(const Batch& batch, int sequence, int64_t head) const {
    const int64_t words = Format::words(size_);
    const int first_page = batch.first_key(batch.cached(sequence)) / PAGE;
    const int last_page = (batch.length(sequence) - 1) / PAGE;
    return {batch.cache[0] + head * words, batch.cache[1] + head * words, kv_heads_ * words,
            batch.page_table + sequence * batch.table_width, first_page, last_page};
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

  template <class Format>
  void read_queries(const Batch& batch, const Task& task, QueryPanel<Format>& panel) const {
    const int64_t group = batch.group, start = batch.offsets[task.sequence];
    for (int64_t token = task.query / group; token * group < task.query + task.queries; ++token)
      prefetch_row(row(batch, QUERY, start + token, task.head * group), group * size_);
    int64_t token = start + task.query / group, member = task.query % group;
    for (int64_t i = 0; i < task.queries; ++i) {
      const int64_t head = task.head * group + member, position = batch.cached(task.sequence) + token - start;
      float* const out = batch.out + (token * heads_ + head) * size_;
      if (task.split < 0) prefetch_row(out, size_);
      alignas(64) float query[MAX_HEAD_SIZE];
      rotate(batch, token, row(batch, QUERY, token, head), scale_ * LOG2_E, query);
      panel.add_query(query, batch.first_key(position), batch.end_key(task.sequence, position), batch.sink(head), out);
      if (++member == group) {
        member = 0;
        ++token;
      }
    }
  }

  // One head of a sequence's new tokens, from `position` to the end of its page.
  template <class Format>
  void write_page(const Batch& batch, int sequence, int64_t head, int position) const {
    const PagedKeys cache = paged_keys<Format>(batch, sequence, head);
    const int page = position / PAGE, from = position % PAGE;
    const int to = std::min<int64_t>(batch.length(sequence) - page * PAGE, PAGE);
    const int64_t start = batch.offsets[sequence] + page * PAGE - batch.cached(sequence);  // among the packed tokens
    write_keys<Format>(cache.keys_of(page), size_, from, to, [&](int token, float* scratch) {
      rotate(batch, start + token, row(batch, KEY, start + token, head), 1, scratch);
      return scratch;
    });
    for (int token = from; token < to; ++token)
      Format::write_value(row(batch, VALUE, start + token, head), size_, token, cache.values_of(page));
  }

  const int64_t heads_, kv_heads_, size_, window_;
  const bool causal_, joined_;  // joined: the three inputs are one tensor, of queries, keys and values side by side
  const bool has_sinks_;
  const float scale_, softcap_;
};

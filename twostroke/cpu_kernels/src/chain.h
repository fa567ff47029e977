// Many of the kernels' nodes as one node. onnxruntime spends microseconds on each node that it runs, on one thread
// and from a cold cache, which for a small model would be a large part of a decode step.
#pragma once

#include <functional>

#include "node.h"

using Compute = std::function<void(const Run&)>;

// Makes the kernel of an operator. library.cpp has the list.
Compute make_kernel(const std::string& op_type, const Node& node);

// Values are numbered: the chain's inputs, then its outputs, then the inner ones, which only its links see. A link
// whose output is one of the chain's inputs updates that in place. A link's attributes have names such as "3:depth".
class Chain {
 public:
  explicit Chain(const Node& node)
      : inputs_(node.integer("inputs")), outputs_(node.integer("outputs")), values_(node.integer("values")),
        allocator_(node.allocator()) {
    require(0 <= inputs_ && 0 <= outputs_ && outputs_ <= values_ && inputs_ <= values_ - outputs_,
            "a chain has too few values");
    const int64_t links = node.integer("links");
    for (int64_t index = 0; index < links; ++index) {
      const Node link = {node.info, std::to_string(index) + ":"};
      links_.push_back({numbers(link, "inputs"), numbers(link, "outputs"), make_kernel(link.text("op_type"), link)});
    }
    find_last_uses();
  }

  void compute(const Run& run) const {
    Frame frame(*this, run);
    for (const Link& link : links_) frame.compute(link);
  }

 private:
  static constexpr size_t MOST_AXES = 8;

  // Part of `numbers_`. The links share that one array, so that a run reads it in order.
  struct Span {
    size_t start = 0, size = 0;
  };

  struct Link {
    Span inputs, outputs;
    Compute compute;
    Span dying = {};  // the inner values that no later link reads
  };

  Span append(const std::vector<int64_t>& values) {
    const Span span = {numbers_.size(), values.size()};
    numbers_.insert(numbers_.end(), values.begin(), values.end());
    return span;
  }

  Span numbers(const Node& link, const char* name) {
    const std::vector<int64_t> values = link.integers(name);
    for (int64_t value : values) require(0 <= value && value < values_, "a link names a value that its chain lacks");
    return append(values);
  }

  int64_t number(Span span, size_t index) const { return numbers_[span.start + index]; }
  bool is_inner(int64_t value) const { return value >= inputs_ + outputs_; }

  void find_last_uses() {
    std::vector<bool> is_used_later(values_);
    for (auto link = links_.rbegin(); link != links_.rend(); ++link) {
      std::vector<int64_t> dying;
      for (Span span : {link->inputs, link->outputs}) {
        for (size_t index = 0; index < span.size; ++index) {
          const int64_t value = number(span, index);
          if (is_inner(value) && !is_used_later[value]) dying.push_back(value);
          is_used_later[value] = true;
        }
      }
      link->dying = append(dying);
    }
  }

  // Memory for the inner values of one run. A few buffers serve them all, and stay in the cache.
  class Buffers {
   public:
    explicit Buffers(void* allocator) : allocator_(allocator) { buffers_.reserve(8); }
    Buffers(const Buffers&) = delete;

    ~Buffers() {
      for (const Buffer& buffer : buffers_) ort::call<void*>(ort::AllocatorFree, allocator_, buffer.data);
    }

    // The smallest free buffer that is large enough, or a new one.
    float* take(int64_t size) {
      Buffer* best = nullptr;
      for (Buffer& buffer : buffers_)
        if (buffer.is_free && buffer.size >= size && (!best || buffer.size < best->size)) best = &buffer;
      if (!best) {
        best = &buffers_.emplace_back(Buffer{nullptr, std::max<int64_t>(size, 1), true});
        ort::check(ort::AllocatorAlloc, allocator_, best->size * sizeof(float), &best->data);
      }
      best->is_free = false;
      return best->data;
    }

    void give_back(const void* data) {
      for (Buffer& buffer : buffers_)
        if (buffer.data == data) buffer.is_free = true;
    }

   private:
    struct Buffer {
      float* data;
      int64_t size;
      bool is_free;
    };

    void* const allocator_;
    std::vector<Buffer> buffers_;
  };

  // The values of one run, as the link that is running sees them.
  class Frame final : public Host {
   public:
    Frame(const Chain& chain, const Run& run)
        : chain_(chain), run_(run), values_(chain.values_), buffers_(chain.allocator_.get()) {
      for (int64_t index = 0; index < chain.inputs_; ++index) values_[index].tensor = run.input<void>(index);
    }

    void compute(const Link& link) {
      link_ = &link;
      Run own = run_;
      own.host = this;
      link.compute(own);
      for (size_t index = 0; index < link.dying.size; ++index) {
        Tensor<void>& tensor = values_[chain_.number(link.dying, index)].tensor;
        buffers_.give_back(tensor.data);
        tensor = {};
      }
    }

    size_t input_count() const override { return link_->inputs.size; }

    Tensor<void> input(size_t index) const override {
      require(index < link_->inputs.size, "an input is missing");
      const Tensor<void>& tensor = values_[chain_.number(link_->inputs, index)].tensor;
      require(tensor.type != ANY, "a link reads a value before it is written");
      return tensor;
    }

    float* output(size_t index, const int64_t* shape, size_t rank) override {
      require(index < link_->outputs.size, "an output is missing");
      const int64_t number = chain_.number(link_->outputs, index);
      Value& value = values_[number];
      if (number < chain_.inputs_) {
        require(std::equal(shape, shape + rank, value.tensor.shape, value.tensor.shape + value.tensor.rank),
                "a state has changed its shape");
        return static_cast<float*>(const_cast<void*>(value.tensor.data));
      }
      require(rank <= MOST_AXES, "a tensor has too many axes");
      std::copy_n(shape, rank, value.shape);
      const int64_t size = size_of(shape, rank);
      float* data = chain_.is_inner(number) ? buffers_.take(size) : run_.output(number - chain_.inputs_, shape, rank);
      value.tensor = {data, value.shape, rank, size, FLOAT};
      return data;
    }

   private:
    struct Value {
      Tensor<void> tensor;
      int64_t shape[MOST_AXES];  // of a link's output
    };

    const Chain& chain_;
    const Run& run_;
    std::vector<Value> values_;
    Buffers buffers_;
    const Link* link_ = nullptr;
  };

  const int64_t inputs_, outputs_, values_;  // how many
  const std::shared_ptr<void> allocator_;
  std::vector<int64_t> numbers_;
  std::vector<Link> links_;
};

// Runs a cpu bundle on onnxruntime: prefill.onnx as it is, or as it was rewritten for the shipped kernels.
#include "backend.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <optional>

#include "batch.h"
#include "errors.h"
#include "onnxruntime/kernels.h"
#include "onnxruntime/session.h"
#include "onnxruntime/state.h"

namespace twostroke {
namespace {

constexpr auto FLOAT = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr auto INT32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
constexpr int64_t MOST_PADDING = 1024;  // tokens. More would cost more than a second pass over the weights.

// The machine's, within a container's limit.
int64_t usable_memory() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  for (const char* file : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    int64_t limit;
    if (std::ifstream(file) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

// How many of the first chunks go through one run, where each is padded to the longest.
size_t alike_in_length(std::span<const Chunk> chunks) {
  int64_t longest = 0;
  int64_t tokens = 0;
  for (int64_t count = 1; count <= std::ssize(chunks); ++count) {
    longest = std::max(longest, std::ssize(chunks[count - 1].tokens));
    tokens += std::ssize(chunks[count - 1].tokens);
    if (longest * count - tokens > MOST_PADDING) return count - 1;
  }
  return chunks.size();
}

bool contains(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

Ort::Session open_graph(const Bundle& bundle, const LoadOptions& load, const std::function<void()>& before_fork) {
  // The kernels' tests fork, and the child could never take a lock that another thread's load was holding.
  static std::mutex one_load;
  const std::scoped_lock lock(one_load);

  const File& prefill = bundle.file("prefill.onnx");
  const File& weights = bundle.file("weights.bin");
  std::optional<ShippedKernels> kernels;
  if (load.engines) kernels = shipped_kernels(bundle, *load.engines, load.warn, before_fork);
  try {
    Ort::SessionOptions options = session_options(*load.threads);
    if (!kernels) return open_session(prefill.read(), weights, options);
    register_kernels(options, {kernels->library, weights.held_path()}, *load.threads);
    return open_session(kernels->graph, weights, options);
  } catch (const Ort::Exception& error) {
    const std::string cause = first_line(error);
    if (cause.find("bad_alloc") != cause.npos || cause.find("no memory left") != cause.npos) {
      fail("there is no memory left for the weights. Free some, or export the model with --quantize.");
    }
    prefill.refuse(cause);
  }
}

class OnnxRuntimeBackend final : public Backend {
 public:
  OnnxRuntimeBackend(const Bundle& bundle, const LoadOptions& options, Ort::Session session)
      : manifest_(bundle.manifest()), session_(std::move(session)) {
    limits_.max_batch = options.max_batch.value_or(limits_.max_batch);
    limits_.max_length = options.max_length.value_or(manifest_.max_length);

    index_names_ = session_.GetInputNames();
    form_.has_pages = contains(index_names_, "page_table") || contains(index_names_, "window_page_table");
    form_.has_slots = contains(index_names_, "read_slots");
    const std::vector<std::string> outputs = session_.GetOutputNames();
    for (const StateTensor& tensor : manifest_.state) {
      std::erase(index_names_, tensor.input);
      gives_present_.push_back(contains(outputs, tensor.output));
    }
  }

  Limits limits() const override { return limits_; }

  int start(std::span<const int> lengths) override {
    state_.reset();
    bound_version_.reset();
    int64_t room = usable_memory() / 2 - State::bytes_for(manifest_, form_, lengths.front());
    int count = 1;
    for (; count < std::min<int64_t>(limits_.max_batch, lengths.size()); ++count) {
      room -= State::bytes_for(manifest_, form_, lengths[count]);
      if (room < 0) break;
    }
    state_.emplace(manifest_, form_, lengths.first(count));
    return count;
  }

  Tokens run(std::span<const Chunk> chunks) override {
    Tokens chosen;
    while (!chunks.empty()) {
      const auto part = chunks.first(state_->pads_chunks() ? alike_in_length(chunks) : chunks.size());
      std::span<float> logits = forward(part);
      for (const Chunk& chunk : part) {
        if (!chunk.choice) continue;
        chosen.push_back(choose(logits.first(manifest_.vocab_size), *chunk.choice));
        logits = logits.subspan(manifest_.vocab_size);
      }
      chunks = chunks.subspan(part.size());
    }
    return chosen;
  }

 private:
  // The arguments of a run. The state's come first, and are kept from one run to the next.
  struct Arguments {
    std::vector<const char*> names;
    std::vector<Ort::Value> values;

    void add(const char* name, Ort::Value value) {
      names.push_back(name);
      values.push_back(std::move(value));
    }

    void keep_first(size_t count) {
      names.resize(count);
      values.erase(values.begin() + count, values.end());
    }
  };

  // Gives [rows, vocab] logits, which are valid until the next run.
  std::span<float> forward(std::span<const Chunk> chunks) try {
    const Batch batch = state_->place(chunks);
    if (bound_version_ != state_->version()) bind_state();

    inputs_.keep_first(manifest_.state.size());
    for (const std::string& name : index_names_) {
      const Indices indices = batch.input(name);
      inputs_.add(name.c_str(), tensor_at(indices.values.data(), indices.shape, INT32));
    }
    const int64_t rows = std::ssize(batch.logit_indices);
    logits_.resize(rows * manifest_.vocab_size);
    outputs_.keep_first(std::ranges::count(gives_present_, true));
    outputs_.add("logits", tensor_at(logits_.data(), {rows, manifest_.vocab_size}, FLOAT));

    session_.Run(Ort::RunOptions(nullptr), inputs_.names.data(), inputs_.values.data(), inputs_.names.size(),
                 outputs_.names.data(), outputs_.values.data(), outputs_.names.size());
    return logits_;
  } catch (const Ort::Exception& error) {
    fail("onnxruntime could not run the graph: ", first_line(error), ".");
  }

  void bind_state() {
    inputs_.keep_first(0);
    outputs_.keep_first(0);
    const std::vector<State::Binding> bindings = state_->bindings();
    for (size_t index = 0; index < bindings.size(); ++index) {
      const auto& [data, shape] = bindings[index];
      inputs_.add(manifest_.state[index].input.c_str(), tensor_at(data, shape, FLOAT));
      if (gives_present_[index]) outputs_.add(manifest_.state[index].output.c_str(), tensor_at(data, shape, FLOAT));
    }
    bound_version_ = state_->version();
  }

  const Manifest manifest_;
  Ort::Session session_;
  Limits limits_;
  StateForm form_;
  std::vector<std::string> index_names_;  // the graph's inputs other than the state
  std::vector<bool> gives_present_;       // by state tensor. The CPU kernels write into the input, and give no output.

  std::optional<State> state_;
  std::optional<int64_t> bound_version_;
  Arguments inputs_;
  Arguments outputs_;
  std::vector<float> logits_;
};

}  // namespace

std::unique_ptr<Backend> open_onnxruntime(const Bundle& bundle, const LoadOptions& options,
                                          const std::function<void()>& before_fork) {
  return std::make_unique<OnnxRuntimeBackend>(bundle, options, open_graph(bundle, options, before_fork));
}

}  // namespace twostroke

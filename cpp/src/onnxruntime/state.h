// The KV cache and the recurrent states of one group of sequences, in the form that the graph takes. The graph updates
// them in place, and they take memory only as they are written.
#pragma once

#include <span>
#include <vector>

#include "backend.h"
#include "batch.h"
#include "mapping.h"

namespace twostroke {

// The CPU kernels find a sequence's state in a pool, by a table. onnxruntime's operators take a row for each sequence.
struct StateForm {
  bool has_pages = false;
  bool has_slots = false;
};

class State {
 public:
  // A state tensor's past and its present, which share their memory.
  struct Binding {
    float* data;
    std::vector<int64_t> shape;
  };

  // For sequences that reach at most these lengths.
  State(const Manifest& manifest, StateForm form, std::span<const int> lengths);

  // The most that a sequence of this length takes.
  static int64_t bytes_for(const Manifest& manifest, StateForm form, int length);

  // Makes room for the chunks, which the graph must run next.
  Batch place(std::span<const Chunk> chunks);

  // Whether attention pads every chunk of a run to the longest.
  bool pads_chunks() const;

  // For the chunks that were placed last, in the order of the manifest's state. They hold until `version` changes.
  std::vector<Binding> bindings() const;
  int64_t version() const { return version_; }

 private:
  enum class Kind { pool, dense_rows, recurrent_rows };

  struct Tensor {
    Kind kind;
    std::vector<int64_t> shape;  // for dense rows, [sequences, heads, capacity, head_size]
    Mapping memory;

    int64_t row_size() const;
    float* row(int index) const { return memory.as<float>() + index * row_size(); }
    float* head(int row_index, int index) const { return row(row_index) + index * shape[2] * shape[3]; }
  };

  static Tensor zeros(Kind kind, std::vector<int64_t> shape);
  void reserve(int64_t tokens);
  void gather(std::span<const Chunk> chunks);
  void swap_rows(int first, int second);

  Layout layout_;
  std::vector<Tensor> tensors_;
  std::vector<int> owners_;  // the sequence in each row
  std::vector<int> filled_;  // tokens, by sequence
  int first_row_ = 0;        // of those that are bound
  int rows_ = 0;
  int64_t version_ = 0;
};

}  // namespace twostroke

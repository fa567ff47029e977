#include "onnxruntime/state.h"

#include <algorithm>
#include <numeric>

#include "numbers.h"

namespace twostroke {
namespace {

constexpr int PAGE_TOKENS = 16;     // as in the kernels' kv_pages.h
constexpr int FIRST_CAPACITY = 64;  // of a dense row, in tokens

// The 32-bit words of one head in a page, by which the kernel tells the cache's format.
int64_t page_words(int64_t head_size, int bits) {
  const int scales = bits == 16 ? PAGE_TOKENS : 0;
  return PAGE_TOKENS * head_size * bits / 32 + scales;
}

std::vector<int64_t> in_rows(int64_t rows, std::vector<int64_t> entry) {
  entry.insert(entry.begin(), rows);
  return entry;
}

}  // namespace

State::State(const Manifest& manifest, StateForm form, std::span<const int> lengths)
    : layout_(lengths, PAGE_TOKENS), owners_(lengths.size()), filled_(lengths.size()) {
  std::iota(owners_.begin(), owners_.end(), 0);
  const int64_t sequences = std::ssize(lengths);
  for (const StateTensor& tensor : manifest.state) {
    if (tensor.is_paged && form.has_pages) {
      const int64_t words = page_words(tensor.entry.at(1), manifest.cpu_cache_bits);
      tensors_.push_back(zeros(Kind::pool, {layout_.pages(), tensor.entry.at(0), words}));
    } else if (tensor.is_paged) {
      tensors_.push_back(zeros(Kind::dense_rows, {sequences, tensor.entry.at(0), FIRST_CAPACITY, tensor.entry.at(1)}));
    } else if (form.has_slots) {
      tensors_.push_back(zeros(Kind::pool, in_rows(layout_.slots(), tensor.entry)));
    } else {
      tensors_.push_back(zeros(Kind::recurrent_rows, in_rows(sequences, tensor.entry)));
    }
  }
}

int64_t State::bytes_for(const Manifest& manifest, StateForm form, int length) {
  const int64_t slots = form.has_slots ? 2 : 1;
  const int bits = form.has_pages ? manifest.cpu_cache_bits : 32;
  int64_t bytes = 0;
  for (const StateTensor& tensor : manifest.state) {
    bytes += tensor.is_paged ? tensor.entry_size() * length * bits / 8 : tensor.entry_size() * slots * 4;
  }
  return bytes;
}

Batch State::place(std::span<const Chunk> chunks) {
  if (std::ranges::any_of(tensors_, [](const Tensor& tensor) { return tensor.kind != Kind::pool; })) {
    int64_t most_cached = 0;
    int64_t most_new = 0;
    for (const Chunk& chunk : chunks) {
      most_cached = std::max<int64_t>(most_cached, chunk.cached);
      most_new = std::max<int64_t>(most_new, chunk.tokens.size());
    }
    reserve(most_cached + most_new);  // GroupQueryAttention wants room in every row for the longest chunk
    gather(chunks);
  }
  for (const Chunk& chunk : chunks) filled_[chunk.sequence] = chunk.cached + chunk.tokens.size();
  return layout_.pack(chunks);
}

bool State::pads_chunks() const {
  return std::ranges::any_of(tensors_, [](const Tensor& tensor) { return tensor.kind == Kind::dense_rows; });
}

std::vector<State::Binding> State::bindings() const {
  std::vector<Binding> bindings;
  for (const Tensor& tensor : tensors_) {
    Binding& binding = bindings.emplace_back(Binding{tensor.row(0), tensor.shape});
    if (tensor.kind != Kind::pool) {
      binding.data = tensor.row(first_row_);
      binding.shape[0] = rows_;
    }
  }
  return bindings;
}

int64_t State::Tensor::row_size() const { return product(std::span(shape).subspan(1)); }

State::Tensor State::zeros(Kind kind, std::vector<int64_t> shape) {
  return {kind, shape, Mapping::of_zeros(product(shape) * sizeof(float))};
}

// Dense rows grow with use, since attention's working memory follows their capacity.
void State::reserve(int64_t tokens) {
  for (Tensor& tensor : tensors_) {  // one at a time, so that the cache is never held twice
    if (tensor.kind != Kind::dense_rows || tokens <= tensor.shape[2]) continue;
    Tensor grown = zeros(tensor.kind, {tensor.shape[0], tensor.shape[1], 2 * tokens, tensor.shape[3]});
    for (int row = 0; row < tensor.shape[0]; ++row) {
      for (int head = 0; head < tensor.shape[1]; ++head) {
        std::copy_n(tensor.head(row, head), filled_[owners_[row]] * tensor.shape[3], grown.head(row, head));
      }
    }
    tensor = std::move(grown);
    ++version_;
  }
}

// The graph reads a run of adjacent rows, so the rows move to close the gap that an ended sequence leaves.
void State::gather(std::span<const Chunk> chunks) {
  const auto row_of = [&](const Chunk& chunk) -> int {
    return std::ranges::find(owners_, chunk.sequence) - owners_.begin();
  };
  const int rows = chunks.size();
  const int first = std::min<int>(row_of(chunks.front()), owners_.size() - rows);
  for (int index = 0; index < rows; ++index) {
    if (owners_[first + index] != chunks[index].sequence) swap_rows(first + index, row_of(chunks[index]));
  }
  if (first != first_row_ || rows != rows_) ++version_;
  first_row_ = first;
  rows_ = rows;
}

void State::swap_rows(int first, int second) {
  const int tokens = std::max(filled_[owners_[first]], filled_[owners_[second]]);
  for (const Tensor& tensor : tensors_) {
    if (tensor.kind == Kind::recurrent_rows) {
      std::swap_ranges(tensor.row(first), tensor.row(first + 1), tensor.row(second));
    } else if (tensor.kind == Kind::dense_rows) {
      for (int head = 0; head < tensor.shape[1]; ++head) {
        float* const start = tensor.head(first, head);
        std::swap_ranges(start, start + tokens * tensor.shape[3], tensor.head(second, head));
      }
    }
  }
  std::swap(owners_[first], owners_[second]);
}

}  // namespace twostroke

#include "tensorrt/decoder.h"

#include <algorithm>
#include <bit>

namespace twostroke::tensorrt {

Decoder::Decoder(Loaded& loaded, int max_batch, int max_rows)
    : loaded_(loaded), max_batch_(max_batch), vocab_size_(loaded.manifest.vocab_size),
      state_(loaded.device, loaded.manifest, loaded.profiles),
      inputs_(loaded.device, loaded.manifest, loaded.profiles, max_batch),
      sampler_(loaded.device, loaded.kernels, max_batch, vocab_size_), logits_(loaded.device, max_rows * vocab_size_),
      prefill_(loaded.engines.new_context(false)) {}

// A context must outlive the work that it has enqueued.
Decoder::~Decoder() { loaded_.device.drain(); }

int Decoder::start(std::span<const int> lengths) {
  const int count = state_.fitting(lengths.first(std::min<size_t>(lengths.size(), max_batch_)));
  const bool has_moved = state_.start(lengths.first(count));
  if (has_moved) {
    loaded_.device.synchronize();
    graphs_.clear();  // they hold the old addresses
  }
  return count;
}

Tokens Decoder::run(std::span<const Chunk> chunks) {
  std::vector<const Choice*> choices;
  for (const Chunk& chunk : chunks) {
    if (chunk.choice) choices.push_back(chunk.choice);
  }
  launch(state_.pack(chunks), choices);
  const std::span<const Token> sampled = sampler_.download(choices.size());
  loaded_.device.synchronize();

  Tokens tokens(sampled.begin(), sampled.end());
  for (size_t row = 0; row < choices.size(); ++row) {
    if (!Sampler::takes(*choices[row])) tokens[row] = choose(download_logits(row), *choices[row]);
  }
  return tokens;
}

void Decoder::run_forced(std::span<const Chunk> chunks, std::span<const int32_t> position_ids,
                         std::span<const int32_t> logit_indices) {
  PlacedBatch batch = state_.pack(chunks);
  batch.position_ids.assign(position_ids.begin(), position_ids.end());
  if (!logit_indices.empty()) batch.logit_indices.assign(logit_indices.begin(), logit_indices.end());
  launch(std::move(batch), {});
  loaded_.device.synchronize();
}

std::span<float> Decoder::download_logits(int row) {
  logits_.download(row * vocab_size_, vocab_size_);
  loaded_.device.synchronize();
  return logits_.host().subspan(row * vocab_size_, vocab_size_);
}

void Decoder::launch(PlacedBatch batch, std::span<const Choice* const> choices) {
  const size_t sequences = batch.cached_lengths.size();
  const bool is_decode = batch.input_ids.size() == sequences && batch.logit_indices.size() == sequences;
  if (is_decode) add_fillers(batch, std::min<int>(std::bit_ceil(sequences), max_batch_));
  inputs_.upload(batch);
  sampler_.upload(choices);
  if (is_decode) {
    launch_decode(batch);
  } else {
    prefill_.bind(bindings(batch));
    enqueue(prefill_, choices.size());
  }
}

void Decoder::launch_decode(const PlacedBatch& batch) {
  const int size = std::ssize(batch.cached_lengths);
  if (const auto found = graphs_.find(size); found != graphs_.end()) return found->second.replay();

  DecodeGraph& graph = graphs_.emplace(size, DecodeGraph{loaded_.engines.new_context(true), {}}).first->second;
  graph.context.bind(bindings(batch));
  graph.replay = [this, &graph, size] { enqueue(graph.context, size); };
  graph.replay();  // this step's work. TensorRT must have run a shape once before it can be captured.
  try {
    graph.replay = loaded_.device.capture(graph.replay);
  } catch (const Error& error) {
    loaded_.warn(join("decoding runs without a CUDA graph, and so more slowly: ", error.what()));
  }
}

void Decoder::enqueue(Context& context, int sampled_rows) {
  context.enqueue();
  if (sampled_rows) sampler_.enqueue(logits_.address(), sampled_rows);
}

Bindings Decoder::bindings(const PlacedBatch& batch) const {
  Bindings all = {{"logits", {logits_.address(), nvinfer1::DataType::kFLOAT, {}}}};
  inputs_.add_bindings(batch, all);
  state_.add_bindings(all);
  return all;
}

}  // namespace twostroke::tensorrt

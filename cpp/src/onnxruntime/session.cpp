#include "onnxruntime/session.h"

#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <limits>

#include "errors.h"
#include "mapping.h"
#include "numbers.h"
#include "onnxruntime/tied_head.h"

namespace twostroke {
namespace {

// onnxruntime reads this as it makes its environment. It is set as the library loads, since setenv is not safe once
// the program has threads.
[[maybe_unused]] const int telemetry_is_off = setenv("ORT_DISABLE_TELEMETRY", "1", /*overwrite=*/0);

const Ort::Env& environment() {
  // It is never freed, so a model may be a static object.
  static const Ort::Env* const only = new Ort::Env(ORT_LOGGING_LEVEL_FATAL, "twostroke");
  return *only;
}

}  // namespace

Ort::SessionOptions session_options(int threads) {
  environment();  // the options log through it
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(threads);
  options.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);  // failures arrive as exceptions
  options.DisableMemPattern();                           // it would keep a plan and a buffer for each shape ever seen
  // A 16-bit weight is widened once. By default, one of over 1 GB would be widened again at every step.
  const std::string unlimited = std::to_string(std::numeric_limits<int64_t>::max());
  options.AddConfigEntry("optimization.constant_folding_max_output_size_in_bytes", unlimited.c_str());
  return options;
}

void register_kernels(Ort::SessionOptions& options, const KernelFiles& files, int threads) {
  static std::atomic<int64_t> sessions;
  options.RegisterCustomOpsLibrary(files.library.c_str());
  options.AddConfigEntry("twostroke.weights", files.weights.c_str());
  options.AddConfigEntry("twostroke.threads", std::to_string(threads).c_str());
  options.AddConfigEntry("twostroke.session", std::to_string(++sessions).c_str());  // whose nodes share matrices
  options.AddConfigEntry("session.intra_op.allow_spinning", "0");  // the kernels' own threads need the cores
}

Ort::Session open_session(std::string_view graph, const Ort::SessionOptions& options) {
  return {environment(), graph.data(), graph.size(), options};
}

Ort::Session open_session(std::string_view graph, const File& weights, Ort::SessionOptions& options) {
  if (weights.size() == 0) return open_session(graph, options);
  const Mapping mapping = Mapping::of(weights);
  options.AddExternalInitializersFromFilesInMemory({"weights.bin"}, {mapping.as<char>()}, {weights.size()});
  Ort::Session session = open_session(with_tied_head_unpacked(graph), options);
  malloc_trim(0);  // of the copies that onnxruntime has packed, and then freed
  return session;
}

Ort::Value tensor_at(const void* data, const std::vector<int64_t>& shape, ONNXTensorElementDataType type) {
  const auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const size_t bytes = bytes_in(shape, type);
  return Ort::Value::CreateTensor(host, const_cast<void*>(data), bytes, shape.data(), shape.size(), type);
}

size_t bytes_in(const std::vector<int64_t>& shape, ONNXTensorElementDataType type) {
  return product(shape) * (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 ? 8 : 4);
}

std::string first_line(const std::exception& error) {
  const std::string message = error.what();
  std::string line = message.substr(0, message.find('\n'));
  if (line.ends_with('.')) line.pop_back();
  return line;
}

}  // namespace twostroke

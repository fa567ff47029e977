// Opens a graph with the settings of twostroke/runtime/backends/onnxruntime/session.py, so that both compute alike.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <string>
#include <string_view>
#include <vector>

#include "files.h"

namespace twostroke {

// What a session on the CPU kernels needs. Both are paths.
struct KernelFiles {
  std::string library;
  std::string weights;  // they are read only while the session starts
};

Ort::SessionOptions session_options(int threads);
void register_kernels(Ort::SessionOptions& options, const KernelFiles& files, int threads);

// Of a graph that has no external data.
Ort::Session open_session(std::string_view graph, const Ort::SessionOptions& options);

// The session keeps a copy of each tensor that it needs, and reads the file no more.
Ort::Session open_session(std::string_view graph, const File& weights, Ort::SessionOptions& options);

// The type is fp32, int32 or int64. The tensor borrows the memory.
Ort::Value tensor_at(const void* data, const std::vector<int64_t>& shape, ONNXTensorElementDataType type);
size_t bytes_in(const std::vector<int64_t>& shape, ONNXTensorElementDataType type);

std::string first_line(const std::exception& error);  // of its message, with no full stop

}  // namespace twostroke

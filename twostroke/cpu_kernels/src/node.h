// What a kernel sees of the graph: its node's attributes, and the tensors of one run.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "ort.h"
#include "session.h"

struct Node {
  const void* info;
  std::string prefix = "";  // of its attributes' names, if it is a link of a chain

  int64_t integer(const std::string& name) const {
    int64_t value;
    ort::check(ort::KernelInfoGetAttribute_int64, info, (prefix + name).c_str(), &value);
    return value;
  }

  float real(const char* name) const {
    float value;
    ort::check(ort::KernelInfoGetAttribute_float, info, (prefix + name).c_str(), &value);
    return value;
  }

  std::vector<int64_t> integers(const char* name) const {
    const std::string key = prefix + name;
    size_t count = 0;
    ort::check(ort::KernelInfoGetAttributeArray_int64, info, key.c_str(), static_cast<int64_t*>(nullptr), &count);
    std::vector<int64_t> values(count);
    ort::check(ort::KernelInfoGetAttributeArray_int64, info, key.c_str(), values.data(), &count);
    return values;
  }

  std::string text(const char* name) const {
    char value[64];
    size_t size = sizeof(value);
    ort::check(ort::KernelInfoGetAttribute_string, info, (prefix + name).c_str(), value, &size);
    return value;
  }

  // The session's arena.
  std::shared_ptr<void> allocator() const {
    void* arena;
    ort::check(ort::KernelInfoGetAllocator, info, 0, &arena);
    return {arena, [](void* held) { ort::call<void>(ort::ReleaseAllocator, held); }};
  }

  std::string setting(const char* name) const {
    void* entries;
    ort::check(ort::KernelInfo_GetConfigEntries, info, &entries);
    const char* found = ort::call<const char*>(ort::GetKeyValue, entries, name);
    const std::string value = found ? found : "";
    ort::call<void>(ort::ReleaseKeyValuePairs, entries);
    return value;
  }

  std::shared_ptr<Session> session() const {
    return shared<Session>(setting("twostroke.session"), [&] {
      return std::make_shared<Session>(setting("twostroke.weights"), std::stoi(setting("twostroke.threads")));
    });
  }
};

template <class T>
struct Tensor {
  const T* data = nullptr;
  const int64_t* shape = nullptr;
  size_t rank = 0;
  int64_t size = 0;
  int type = ANY;

  int64_t width() const { return rank ? shape[rank - 1] : 1; }
};

inline int64_t size_of(const int64_t* shape, size_t rank) {
  int64_t size = 1;
  for (size_t axis = 0; axis < rank; ++axis) size *= shape[axis];
  return size;
}

// The tensors of a link of a chain, which onnxruntime does not see.
struct Host {
  virtual size_t input_count() const = 0;
  virtual Tensor<void> input(size_t index) const = 0;
  virtual float* output(size_t index, const int64_t* shape, size_t rank) = 0;
};

// One run of one node. Runs of one node may overlap, so a kernel keeps nothing between them.
struct Run {
  void* context;
  Threads& pool;
  Host* host = nullptr;  // if it is a link of a chain

  size_t input_count() const {
    if (host) return host->input_count();
    size_t count;
    ort::check(ort::KernelContext_GetInputCount, context, &count);
    return count;
  }

  // With `void`, of any type.
  template <class T = float>
  Tensor<T> input(size_t index) const {
    const Tensor<void> tensor = host ? host->input(index) : session_input(index);
    require(std::is_void_v<T> || tensor.type == (std::is_same_v<T, float> ? FLOAT : INT32),
            "an input has the wrong type");
    return {static_cast<const T*>(tensor.data), tensor.shape, tensor.rank, tensor.size, tensor.type};
  }

  // [sequences + 1]: where each sequence starts among the packed tokens.
  Tensor<int32_t> query_offsets(size_t index) const {
    const Tensor<int32_t> offsets = input<int32_t>(index);
    require(offsets.size && !offsets.data[0] && std::is_sorted(offsets.data, offsets.data + offsets.size),
            "query_offsets must rise from 0");
    return offsets;
  }

  Tensor<void> session_input(size_t index) const {
    Tensor<void> tensor;
    void* value = nullptr;
    ort::check(ort::KernelContext_GetInput, context, index, &value);
    require(value, "an input is missing");
    ort::check(ort::GetTensorElementTypeAndShapeDataReference, value, &tensor.type, &tensor.shape, &tensor.rank);
    ort::check(ort::GetTensorMutableData, value, &tensor.data);
    tensor.size = size_of(tensor.shape, tensor.rank);
    return tensor;
  }

  float* output(size_t index, const int64_t* shape, size_t rank) const {
    if (host) return host->output(index, shape, rank);
    void* value = nullptr;
    float* data;
    ort::check(ort::KernelContext_GetOutput, context, index, shape, rank, &value);
    require(value, "an output is missing");
    ort::check(ort::GetTensorMutableData, value, &data);
    return data;
  }
};

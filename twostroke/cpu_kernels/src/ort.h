// What a kernel needs from onnxruntime. Its wheel has no headers, but its C interface is a table of functions that only
// ever grows, so each is called by its place in that table.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "shared.h"
#include "threads.h"

inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Uninitialised items, on the stack if they fit: in a decode step, malloc's own data has long left the cache.
template <class T, size_t STACK_BYTES = 24 << 10>
class Scratch {
 public:
  explicit Scratch(size_t count) : heap_(count > FITS ? new T[count] : nullptr) {}
  T& operator[](size_t index) { return heap_ ? heap_[index] : stack_[index]; }

 private:
  static constexpr size_t FITS = STACK_BYTES / sizeof(T);
  const std::unique_ptr<T[]> heap_;
  alignas(64) alignas(T) T stack_[FITS];
};

// ONNX's numbers for them.
enum Type { ANY = 0, FLOAT = 1, INT32 = 6, INT64 = 7, FLOAT16 = 10, BFLOAT16 = 16 };

namespace ort {

constexpr uint32_t VERSION = 24;

enum Function {
  CreateStatus = 0,
  GetErrorMessage = 2,
  CreateCustomOpDomain = 26,
  CustomOpDomain_Add = 27,
  AddCustomOpDomain = 28,
  GetTensorMutableData = 51,
  AllocatorAlloc = 75,
  AllocatorFree = 76,
  KernelInfoGetAttribute_float = 85,
  KernelInfoGetAttribute_int64 = 86,
  KernelInfoGetAttribute_string = 87,
  KernelContext_GetInputCount = 88,
  KernelContext_GetInput = 90,
  KernelContext_GetOutput = 91,
  ReleaseStatus = 93,
  ReleaseAllocator = 132,
  KernelInfoGetAttributeArray_int64 = 163,
  KernelInfoGetAllocator = 278,
  GetKeyValue = 297,
  ReleaseKeyValuePairs = 300,
  KernelInfo_GetConfigEntries = 391,
  GetTensorElementTypeAndShapeDataReference = 414,
};

inline void* const* api;

template <class Result, class... Arguments>
Result call(Function function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(api[function])(arguments...);
}

// For the functions that return a status.
template <class... Arguments>
void check(Function function, Arguments... arguments) {
  if (void* status = call<void*>(function, arguments...)) {
    const std::string message = call<const char*>(GetErrorMessage, status);
    call<void>(ReleaseStatus, status);
    throw std::runtime_error(message);
  }
}

}  // namespace ort

// A node's attributes, and the session's settings.
struct Node {
  const void* info;
  std::string prefix = "";  // of its attributes' names, if it is a link of a chain

  int64_t integer(const char* name) const {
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

  int threads() const { return std::stoi(setting("twostroke.threads")); }
  std::shared_ptr<Threads> pool() const { return shared<Threads>(setting("twostroke.session"), threads()); }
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

  size_t input_count() const {
    if (host) return host->input_count();
    size_t count;
    ort::check(ort::KernelContext_GetInputCount, context, &count);
    return count;
  }

  Host* host = nullptr;  // if it is a link of a chain

  // With `void`, of any type.
  template <class T = float>
  Tensor<T> input(size_t index) const {
    const Tensor<void> tensor = host ? host->input(index) : session_input(index);
    require(std::is_void_v<T> || tensor.type == (std::is_same_v<T, float> ? FLOAT : INT32),
            "an input has the wrong type");
    return {static_cast<const T*>(tensor.data), tensor.shape, tensor.rank, tensor.size, tensor.type};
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

  // Calls work(0) to work(count - 1) on up to that many of the session's threads.
  template <class Work>
  void parallel(int64_t threads, int64_t count, const Work& work) const {
    pool.parallel(threads, count, work);
  }
};

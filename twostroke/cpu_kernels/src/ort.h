// onnxruntime's C interface. Its wheel has no headers, but the interface is a table of functions that only ever grows,
// so each is called by its place in that table.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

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

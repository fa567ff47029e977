// libcuda.so.1
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <utility>
#include <vector>

#include "stand_in.h"

using Work = std::vector<std::function<void()>>;

struct CUctx_st {};

struct CUstream_st {
  Work pending;
};

struct CUgraph_st {
  Work work;
};

struct CUgraphExec_st {
  Work work;
};

namespace stand_in {
namespace {

using Allocations = std::map<const char*, size_t>;

struct Counts : std::map<std::string, long> {
  ~Counts() {
    const char* const path = std::getenv("STAND_IN_COUNTS");
    std::ofstream file(path ? path : "/dev/null");
    for (const auto& [event, number] : *this) {
      expect(!event.starts_with("live") || !number, event + " were left at exit");
      file << event << ": " << number << "\n";
    }
  }
};

Counts counts;
Allocations device_memory;
Allocations pinned_memory;
CUctx_st primary_context;
CUstream last_stream;  // the one that was given work last
CUgraph capture;
bool is_initialised;
bool is_running;
thread_local int context_depth;

size_t setting(const char* name, size_t fallback) {
  const char* const value = std::getenv(name);
  return value ? std::stoull(value) : fallback;
}

size_t free_memory() {
  size_t free = setting("STAND_IN_MEMORY", 1ull << 32);
  for (const auto& [address, bytes] : device_memory) free -= bytes;
  return free;
}

void expect_inside(const Allocations& allocations, const void* address, size_t bytes) {
  const char* const first = static_cast<const char*>(address);
  const auto next = allocations.upper_bound(first);
  expect(next != allocations.begin(), "an address is in no live allocation of the right kind");
  const auto [start, size] = *std::prev(next);
  expect(first + bytes <= start + size, std::to_string(bytes) + " bytes are in no live allocation of the right kind");
}

void* allocate(Allocations& allocations, size_t bytes) {
  expect_context();
  expect(bytes > 0 && !capture, "an allocation is empty, or made during a capture");
  char* const address = static_cast<char*>(operator new(bytes, std::align_val_t(256)));
  std::memset(address, 0xFF, bytes);
  allocations[address] = bytes;
  count("allocations");
  count("live allocations");
  return address;
}

CUresult release(Allocations& allocations, void* address) {
  expect_idle("memory was freed");
  expect(allocations.erase(static_cast<char*>(address)), "what was freed is no allocation");
  operator delete(address, std::align_val_t(256));
  count("live allocations", -1);
  return CUDA_SUCCESS;
}

CUresult copy(const Allocations& to_kind, void* to, const Allocations& from_kind, const void* from, size_t bytes,
              CUstream stream) {
  submit(stream, [=, &to_kind, &from_kind] {
    expect_inside(to_kind, to, bytes);
    expect_inside(from_kind, from, bytes);
    std::memcpy(to, from, bytes);
  });
  return CUDA_SUCCESS;
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

template <class T, class Value>
CUresult answer(T* out, Value value) {
  expect(is_initialised, "cuInit comes first");
  *out = value;
  return CUDA_SUCCESS;
}

}  // namespace

void broken(const std::string& rule) {
  std::fprintf(stderr, "stand-in: %s\n", rule.c_str());
  std::_Exit(99);
}

bool has_fault(const std::string& name) {
  const char* const fault = std::getenv("STAND_IN_FAULT");
  return fault && name == fault;
}

long count(const std::string& event, long by) { return counts[event] += by; }

void expect_context() { expect(context_depth > 0, "no context is current on this thread"); }

void expect_idle(const std::string& action) {
  expect_context();
  expect(!capture && (!last_stream || last_stream->pending.empty()), action + " under pending work or a capture");
}

bool is_capturing() { return capture; }

void expect_on_device(const void* address, size_t bytes) { expect_inside(device_memory, address, bytes); }

void submit(void* stream, std::function<void()> work) {
  if (!stream && !count("live streams", 0)) return work();
  expect_context();
  expect(stream && (stream == last_stream || !(is_running || capture)), "work went to another stream");
  if (is_running) return work();
  last_stream = static_cast<CUstream>(stream);
  (capture ? capture->work : last_stream->pending).push_back(std::move(work));
}

}  // namespace stand_in

using namespace stand_in;

CUresult cuInit(unsigned) {
  is_initialised = !has_fault("no GPU");
  return is_initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = status == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* version) { return answer(version, 1000 * setting("STAND_IN_CUDA", 13) + 10); }
CUresult cuDeviceGetCount(int* devices) { return answer(devices, 1); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return answer(context, &primary_context); }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "Stand-in");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  const int sm = setting("STAND_IN_SM", 89);
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return answer(value, sm / 10);
  expect(which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, "it has no such attribute");
  return answer(value, sm % 10);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  expect(context == &primary_context, "that is not the primary context");
  ++context_depth;
  count("live pushes of the context");
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  expect_context();
  --context_depth;
  count("live pushes of the context", -1);
  return answer(context, &primary_context);
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  expect_context();
  expect(flags == CU_STREAM_NON_BLOCKING, "a stream must not wait for the default one");
  count("live streams");
  return answer(stream, new CUstream_st);
}

CUresult cuStreamDestroy(CUstream stream) {
  expect_idle("a stream was destroyed");
  delete stream;
  last_stream = nullptr;
  count("live streams", -1);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  expect_context();
  expect(!capture, "a stream was synchronised during a capture");
  last_stream = stream;
  is_running = true;
  for (const auto& work : std::exchange(stream->pending, {})) work();
  is_running = false;
  const bool has_faulted = has_fault("bad address") && count("replays", 0);
  return has_faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t*) {
  expect_context();
  return answer(free, free_memory());
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (bytes > free_memory()) return CUDA_ERROR_OUT_OF_MEMORY;
  const size_t held = setting("STAND_IN_MEMORY", 1ull << 32) - free_memory() + bytes;
  counts["most bytes"] = std::max<long>(counts["most bytes"], held);
  return answer(address, reinterpret_cast<CUdeviceptr>(allocate(device_memory, bytes)));
}

CUresult cuMemAllocHost(void** address, size_t bytes) { return answer(address, allocate(pinned_memory, bytes)); }
CUresult cuMemFree(CUdeviceptr address) { return release(device_memory, pointer(address)); }
CUresult cuMemFreeHost(void* address) { return release(pinned_memory, address); }

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t bytes, CUstream stream) {
  submit(stream, [=] {
    expect_on_device(pointer(address), bytes);
    std::memset(pointer(address), byte, bytes);
  });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return copy(device_memory, pointer(to), pinned_memory, from, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  count("bytes downloaded", bytes);
  return copy(pinned_memory, to, device_memory, pointer(from), bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr, CUdeviceptr, size_t, CUstream) { broken("the state was copied"); }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  expect_context();
  expect(!capture, "a capture is under way");
  last_stream = stream;
  capture = new CUgraph_st;
  count("live graphs");
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  expect(capture && stream == last_stream, "no capture is under way on that stream");
  *graph = std::exchange(capture, nullptr);
  if (!has_fault("no capture")) return CUDA_SUCCESS;
  cuGraphDestroy(std::exchange(*graph, nullptr));
  return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  expect_context();
  count("captures");
  count("live graphs");
  return answer(instance, new CUgraphExec_st{graph->work});
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  count("replays");
  for (const auto& work : instance->work) submit(stream, work);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  count("live graphs", -1);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  expect_context();
  delete instance;
  count("live graphs", -1);
  return CUDA_SUCCESS;
}

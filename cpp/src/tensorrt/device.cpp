#include "tensorrt/device.h"

#include <cstring>

#include "errors.h"
#include "tensorrt/shared_library.h"

namespace twostroke::tensorrt {
namespace {

constexpr int OLDEST_SM = 80;

struct Driver {
  const SharedLibrary library{"libcuda.so.1", "NVIDIA's driver", "A tensorrt bundle needs a GPU. Check nvidia-smi."};

#define DRIVER_FUNCTION(function) const decltype(&::function) function = FUNCTION_IN(library, function)
  DRIVER_FUNCTION(cuInit);
  DRIVER_FUNCTION(cuDriverGetVersion);
  DRIVER_FUNCTION(cuGetErrorName);
  DRIVER_FUNCTION(cuDeviceGetCount);
  DRIVER_FUNCTION(cuDeviceGet);
  DRIVER_FUNCTION(cuDeviceGetName);
  DRIVER_FUNCTION(cuDeviceGetAttribute);
  DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  DRIVER_FUNCTION(cuCtxPushCurrent);
  DRIVER_FUNCTION(cuCtxPopCurrent);
  DRIVER_FUNCTION(cuStreamCreate);
  DRIVER_FUNCTION(cuStreamDestroy);
  DRIVER_FUNCTION(cuStreamSynchronize);
  DRIVER_FUNCTION(cuMemGetInfo);
  DRIVER_FUNCTION(cuMemAlloc);
  DRIVER_FUNCTION(cuMemFree);
  DRIVER_FUNCTION(cuMemAllocHost);
  DRIVER_FUNCTION(cuMemFreeHost);
  DRIVER_FUNCTION(cuMemsetD8Async);
  DRIVER_FUNCTION(cuMemcpyHtoDAsync);
  DRIVER_FUNCTION(cuMemcpyDtoHAsync);
  DRIVER_FUNCTION(cuMemcpyDtoDAsync);
  DRIVER_FUNCTION(cuStreamBeginCapture);
  DRIVER_FUNCTION(cuStreamEndCapture);
  DRIVER_FUNCTION(cuGraphInstantiateWithFlags);
  DRIVER_FUNCTION(cuGraphDestroy);
  DRIVER_FUNCTION(cuGraphLaunch);
  DRIVER_FUNCTION(cuGraphExecDestroy);
#undef DRIVER_FUNCTION
};

// It outlives every model, even one in a static variable.
const Driver& driver() {
  static const Driver* const loaded = new Driver;
  return *loaded;
}

std::string name_of(CUresult status) {
  const char* name = nullptr;
  return driver().cuGetErrorName(status, &name) == CUDA_SUCCESS ? name : join("error ", status);
}

void require(CUresult status, const char* action) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) fail_out_of_memory();
  if (status != CUDA_SUCCESS) {
    fail("CUDA could not ", action, ": ", name_of(status), ". Check nvidia-smi, and restart the process.");
  }
}

CUdeviceptr on_gpu(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  require(driver().cuDeviceGetAttribute(&value, which, device), "describe the GPU");
  return value;
}

}  // namespace

void fail_out_of_memory() {
  fail("the GPU is out of memory. Ask for fewer tokens, lower max_batch, or use engines built as shared.");
}

int copy_on_device(void* to, const void* from, size_t bytes, CUstream stream) {
  return driver().cuMemcpyDtoDAsync(on_gpu(to), on_gpu(from), bytes, stream);
}

Device::Active::Active(const Device& device) noexcept
    : is_pushed_(driver().cuCtxPushCurrent(device.context_) == CUDA_SUCCESS) {}

Device::Active::~Active() {
  CUcontext popped;
  if (is_pushed_) driver().cuCtxPopCurrent(&popped);
}

Device::Device(int index) {
  if (const CUresult status = driver().cuInit(0)) fail("CUDA finds no GPU (", name_of(status), "). Check nvidia-smi.");
  int count = 0;
  require(driver().cuDeviceGetCount(&count), "count the GPUs");
  if (index < 0 || index >= count) fail("there is no GPU ", index, ": CUDA finds ", count, ". Pass another device.");
  require(driver().cuDeviceGet(&device_, index), "find the GPU");

  char name[256] = {};
  require(driver().cuDeviceGetName(name, sizeof name - 1, device_), "name the GPU");
  name_ = name;
  const int major = attribute(device_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  sm_ = 10 * major + attribute(device_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (sm_ < OLDEST_SM) fail(name_, " is sm_", sm_, ", and twostroke needs sm_", OLDEST_SM, " or later.");

  // TensorRT and the kernels use this context too. It is kept for good, as their CUDA runtimes keep it.
  require(driver().cuDevicePrimaryCtxRetain(&context_, device_), "start on the GPU");
  const Active active(*this);
  // Not blocking, so that others' work on the default stream neither waits for ours nor breaks a capture.
  require(driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream");
}

Device::~Device() {
  const Active active(*this);
  driver().cuStreamDestroy(stream_);
}

int Device::driver_cuda() const {
  int version = 0;
  require(driver().cuDriverGetVersion(&version), "give its version");
  return version / 1000;
}

size_t Device::free_bytes() const {
  size_t free = 0;
  size_t total = 0;
  require(driver().cuMemGetInfo(&free, &total), "measure the GPU's memory");
  return free;
}

Memory Device::allocate(size_t bytes) const {
  bytes = std::max<size_t>(bytes, 1);
  CUdeviceptr address = 0;
  require(driver().cuMemAlloc(&address, bytes), "allocate memory");
  Memory memory(reinterpret_cast<std::byte*>(address), [this](std::byte* held) {
    drain();
    driver().cuMemFree(on_gpu(held));
  });
  require(driver().cuMemsetD8Async(address, 0, bytes, stream_), "clear memory");
  return memory;
}

Memory Device::allocate_pinned(size_t bytes) const {
  void* address = nullptr;
  require(driver().cuMemAllocHost(&address, bytes), "pin memory");
  std::memset(address, 0, bytes);
  return Memory(static_cast<std::byte*>(address), [this](std::byte* held) {
    drain();
    driver().cuMemFreeHost(held);
  });
}

void Device::upload(void* address, const void* pinned, size_t bytes) const {
  require(driver().cuMemcpyHtoDAsync(on_gpu(address), pinned, bytes, stream_), "copy to the GPU");
}

void Device::download(void* pinned, const void* address, size_t bytes) const {
  require(driver().cuMemcpyDtoHAsync(pinned, on_gpu(address), bytes, stream_), "copy from the GPU");
}

void Device::synchronize() const { require(driver().cuStreamSynchronize(stream_), "finish a step"); }

void Device::drain() const noexcept { driver().cuStreamSynchronize(stream_); }

std::function<void()> Device::capture(const std::function<void()>& enqueue) const {
  // Relaxed, so that another thread's allocation does not end the capture.
  require(driver().cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_RELAXED), "begin a capture");
  CUgraph graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    if (driver().cuStreamEndCapture(stream_, &graph) == CUDA_SUCCESS) driver().cuGraphDestroy(graph);
    throw;
  }
  require(driver().cuStreamEndCapture(stream_, &graph), "capture a step");

  CUgraphExec instance = nullptr;
  const CUresult status = driver().cuGraphInstantiateWithFlags(&instance, graph, 0);
  driver().cuGraphDestroy(graph);
  require(status, "instantiate a graph");
  const std::shared_ptr<CUgraphExec_st> owned(instance, driver().cuGraphExecDestroy);
  return [this, owned] { require(driver().cuGraphLaunch(owned.get(), stream_), "launch a graph"); };
}

}  // namespace twostroke::tensorrt

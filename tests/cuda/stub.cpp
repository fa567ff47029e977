// Stands in for CUDA's libraries, so that onnxruntime's real CUDA provider starts without a GPU.
// Device memory is host memory, and no kernel runs. Whatever else the provider imports does nothing and succeeds.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>

namespace {

constexpr int kMajor = 8, kMinor = 6;
constexpr size_t kMemory = size_t{24} << 30;
constexpr int kComputeIn16Bits = 64;  // CUBLAS_COMPUTE_16F

struct Counts {
  long uploads, downloads, bytes_copied_on_the_card, waits, allocations, products, products_summed_in_fp16;
} counts;

cudaError_t allocate(void** address, size_t size) {
  if (posix_memalign(address, 256, size + 1)) return cudaErrorMemoryAllocation;
  ++counts.allocations;
  std::memset(*address, 0, size);
  return cudaSuccess;
}

template <typename Handle>
cudaError_t create(Handle* handle) {
  *handle = static_cast<Handle>(std::malloc(1));
  return cudaSuccess;
}

template <typename T, typename Value>
cudaError_t give(T* result, Value value) {
  *result = value;
  return cudaSuccess;
}

cudaError_t count(long& counter) {
  ++counter;
  return cudaSuccess;
}

int count_product(int compute_type) {
  counts.products_summed_in_fp16 += compute_type == kComputeIn16Bits;
  return count(counts.products);
}

cudaDeviceProp properties() {
  cudaDeviceProp card{};
  std::strcpy(card.name, "Stub");
  card.major = kMajor;
  card.minor = kMinor;
  card.totalGlobalMem = kMemory;
  card.l2CacheSize = 6 << 20;
  card.multiProcessorCount = 82;
  card.warpSize = 32;
  card.regsPerBlock = 65536;
  card.maxThreadsPerBlock = 1024;
  card.maxThreadsPerMultiProcessor = 1536;
  card.sharedMemPerBlock = 48 << 10;
  card.sharedMemPerBlockOptin = 99 << 10;
  card.sharedMemPerMultiprocessor = 100 << 10;
  card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxGridSize[0] = 0x7fffffff;
  card.maxGridSize[1] = card.maxGridSize[2] = 65535;
  return card;
}

}  // namespace

extern "C" {

// Gives what has been counted since the last call.
void stub_take_counts(Counts* taken) {
  *taken = counts;
  counts = {};
}

// The card

cudaError_t cudaGetDeviceCount(int* devices) { return give(devices, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) { return give(card, properties()); }
const char* cudaGetErrorName(cudaError_t) { return "stub"; }
const char* cudaGetErrorString(cudaError_t) { return "stub"; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const cudaDeviceProp card = properties();
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return give(value, card.major);
    case cudaDevAttrComputeCapabilityMinor: return give(value, card.minor);
    case cudaDevAttrMultiProcessorCount: return give(value, card.multiProcessorCount);
    case cudaDevAttrWarpSize: return give(value, card.warpSize);
    case cudaDevAttrMaxGridDimX: return give(value, card.maxGridSize[0]);
    case cudaDevAttrMaxSharedMemoryPerBlock: return give(value, card.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return give(value, card.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return give(value, card.sharedMemPerMultiprocessor);
    default: return give(value, card.maxThreadsPerBlock);
  }
}

// Memory

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size); }
cudaError_t cudaMallocHost(void** address, size_t size) { return allocate(address, size); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(address, size); }
cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaFree(void* address) {
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kMemory;
  return give(free, kMemory);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  counts.uploads += kind == cudaMemcpyHostToDevice;
  counts.downloads += kind == cudaMemcpyDeviceToHost;
  counts.bytes_copied_on_the_card += kind == cudaMemcpyDeviceToDevice ? size : 0;
  std::memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemcpyFromSymbol(void* to, const void*, size_t size, size_t, cudaMemcpyKind) {
  std::memset(to, 0, size);
  return count(counts.downloads);
}

// Streams and events

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return give(milliseconds, 1); }
cudaError_t cudaDeviceSynchronize() { return count(counts.waits); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return count(counts.waits); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return count(counts.waits); }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}

// Kernels

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 10 * kMajor + kMinor;
  return give(&attributes->maxThreadsPerBlock, properties().maxThreadsPerBlock);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return give(blocks, 2);
}

// cuDNN

int cudnnCreate(void** handle) { return create(handle); }
size_t cudnnGetVersion() { return 91000; }

// cuBLAS. Of a product's arguments, only the type of its sums matters here.

using Pointer = const void*;

int cublasGemmEx(Pointer, int, int, int, int, int, Pointer, Pointer, int, int, Pointer, int, int, Pointer, Pointer, int,
                 int, int compute_type, int) {
  return count_product(compute_type);
}

int cublasGemmStridedBatchedEx(Pointer, int, int, int, int, int, Pointer, Pointer, int, int, long long, Pointer, int,
                               int, long long, Pointer, Pointer, int, int, long long, int, int compute_type, int) {
  return count_product(compute_type);
}
}

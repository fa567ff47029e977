// One GPU, through CUDA's driver: its primary context, a stream, memory and CUDA graphs.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace twostroke::tensorrt {

[[noreturn]] void fail_out_of_memory();

// For a plugin, which has TensorRT's stream and cannot throw. It gives CUDA's code.
int copy_on_device(void* to, const void* from, size_t bytes, CUstream stream);

// Frees what it holds once the stream is idle.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// All work goes to one stream. What takes memory or the stream, and the end of any such memory, needs an `Active`.
class Device {
 public:
  // Makes the context current on the calling thread, and then gives that thread back what it had.
  class Active {
   public:
    explicit Active(const Device& device) noexcept;
    Active(const Active&) = delete;
    ~Active();

   private:
    const bool is_pushed_;  // if not, every call that follows fails with the reason
  };

  explicit Device(int index);
  Device(const Device&) = delete;
  ~Device();

  const std::string& name() const { return name_; }
  int sm() const { return sm_; }
  int driver_cuda() const;  // the latest major version that the driver runs
  CUstream stream() const { return stream_; }

  size_t free_bytes() const;
  Memory allocate(size_t bytes) const;         // zeros, on the GPU
  Memory allocate_pinned(size_t bytes) const;  // zeros, on the host

  void upload(void* address, const void* pinned, size_t bytes) const;
  void download(void* pinned, const void* address, size_t bytes) const;
  void synchronize() const;
  void drain() const noexcept;  // for a destructor. A failed launch is reported by the step that made it.

  // What replays the work that `enqueue` puts on the stream. None of it runs now.
  std::function<void()> capture(const std::function<void()>& enqueue) const;

 private:
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  std::string name_;
  int sm_ = 0;
};

// An array on the GPU, and its copy in pinned memory. After a transfer, the host's is not to be used until a wait.
template <class T>
class Mirror {
 public:
  Mirror(const Device& device, size_t size)
      : device_(device), size_(size), host_(device.allocate_pinned(size * sizeof(T))),
        gpu_(device.allocate(size * sizeof(T))) {}

  std::span<T> host() const { return {reinterpret_cast<T*>(host_.get()), size_}; }
  T* address() const { return reinterpret_cast<T*>(gpu_.get()); }

  void upload(size_t first, size_t count) { device_.upload(address() + first, &host()[first], count * sizeof(T)); }
  void download(size_t first, size_t count) { device_.download(&host()[first], address() + first, count * sizeof(T)); }

  // Uploads these values if they are new. It is for an array that only the host writes.
  void update(size_t first, std::span<const T> values) {
    const std::span<T> known = host().subspan(first, values.size());
    if (std::ranges::equal(std::as_bytes(known), std::as_bytes(values))) return;
    std::ranges::copy(values, known.begin());
    upload(first, values.size());
  }

 private:
  const Device& device_;
  const size_t size_;
  const Memory host_;
  const Memory gpu_;
};

}  // namespace twostroke::tensorrt

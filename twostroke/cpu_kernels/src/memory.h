// Memory for weights: a view of their file, and huge pages for their packed form.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <string>

#include "threads.h"

using Memory = std::shared_ptr<char>;

inline Memory map_memory(size_t bytes, int protection, int flags, int descriptor, int64_t offset) {
  void* start = mmap(nullptr, bytes, protection, flags | MAP_PRIVATE, descriptor, offset);
  require(start != MAP_FAILED, "there is no memory left for the weights");
  return Memory(static_cast<char*>(start), [bytes](char* mapped) { munmap(mapped, bytes); });
}

inline Memory map_file(const std::string& path, int64_t offset, int64_t bytes, Threads& pool) {
  struct File {
    int descriptor;
    ~File() { close(descriptor); }
  } file{open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  struct stat status;
  require(file.descriptor >= 0 && !fstat(file.descriptor, &status), "the weights file cannot be opened");
  require(offset >= 0 && offset % 4 == 0 && offset <= status.st_size - bytes, "a weight is outside the weights file");
  const int64_t skipped = offset % getpagesize();
  const Memory pages = map_memory(skipped + bytes, PROT_READ, 0, file.descriptor, offset - skipped);
  // glibc names it from 2.35. A kernel that refuses it reads each page when it is used.
  constexpr int POPULATE_READ = 22;
  constexpr int64_t PART = 1 << 20;
  pool.parallel(divide_up(skipped + bytes, PART), [&](int64_t part) {
    madvise(pages.get() + part * PART, std::min(PART, skipped + bytes - part * PART), POPULATE_READ);
  });
  return Memory(pages, pages.get() + skipped);
}

// A step reads all the weights, and would miss the TLB on every small page. Linux may refuse the advice.
// No page is touched here, so each goes to the NUMA node of the thread that first writes to it.
inline Memory map_huge_pages(size_t bytes) {
  constexpr size_t HUGE_PAGE = 2 << 20;
  const Memory pages = map_memory(bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_ANONYMOUS, -1, 0);
  char* aligned = pages.get() + -reinterpret_cast<uintptr_t>(pages.get()) % HUGE_PAGE;
  madvise(aligned, bytes, MADV_HUGEPAGE);
  return Memory(pages, aligned);
}

// Small matrices would fill no huge page alone, so they share regions.
class PackedMemory {
 public:
  Memory allocate(size_t bytes) {
    if (bytes > REGION / 4) return map_huge_pages(bytes);
    const std::lock_guard lock(mutex_);
    if (!region_ || used_ + bytes > REGION) {
      region_ = map_huge_pages(REGION);
      used_ = 0;
    }
    char* start = region_.get() + used_;
    used_ += divide_up(bytes, 64) * 64;
    return Memory(region_, start);
  }

 private:
  static constexpr size_t REGION = 64 << 20;

  std::mutex mutex_;
  Memory region_;
  size_t used_ = 0;
};

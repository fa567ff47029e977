// Pages that are mapped for as long as the object lives.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "errors.h"
#include "files.h"

namespace twostroke {

class Mapping {
 public:
  // They take memory only where they are written, a small page at a time.
  static Mapping of_zeros(size_t bytes) {
    bytes = std::max<size_t>(bytes, 1);
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) fail("there is no memory left for the KV cache. Lower max_batch or max_new_tokens.");
    madvise(start, bytes, MADV_NOHUGEPAGE);
    return {start, bytes};
  }

  static Mapping of(const File& file) {
    void* start = mmap(nullptr, file.size(), PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
    if (start == MAP_FAILED) fail("cannot map ", file.path(), " into memory: ", std::strerror(errno), ".");
    return {start, file.size()};
  }

  template <class Item>
  Item* as() const {
    return static_cast<Item*>(start_.get());
  }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* start) const { munmap(start, bytes); }
  };

  Mapping(void* start, size_t bytes) : start_(start, Unmap{bytes}) {}

  std::unique_ptr<void, Unmap> start_;
};

}  // namespace twostroke

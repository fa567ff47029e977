// A stand-in for a GPU, over host memory, that holds its caller to CUDA's and TensorRT's rules. Work waits until the
// stream is synchronised, so a missing wait gives stale data. Fresh memory is NaN. Every address must lie in a live
// allocation, every call needs the context current, and nothing may be left at exit. A broken rule ends the process.
//
//   STAND_IN_SM, STAND_IN_CUDA, STAND_IN_MEMORY   the GPU, if not sm_89 with CUDA 13 and 4 GiB
//   STAND_IN_KERNELS                              the host build of the kernels
//   STAND_IN_FAULT                                what is to go wrong: see the calls of `has_fault`
//   STAND_IN_COUNTS                               a file that gets the counts at exit
#pragma once

#include <cuda.h>

#include <functional>
#include <string>

namespace stand_in {

[[noreturn]] void broken(const std::string& rule);

inline void expect(bool holds, const std::string& rule) {
  if (!holds) broken(rule);
}

bool has_fault(const std::string& name);
long count(const std::string& event, long by = 1);  // gives the new count. One that begins "live" must end as 0.

void expect_context();
void expect_idle(const std::string& action);  // no work is pending, and no capture is under way
bool is_capturing();
void expect_on_device(const void* address, size_t bytes);

// Work that other work submits runs at once, and so does any in a process that has no stream.
void submit(void* stream, std::function<void()> work);

}  // namespace stand_in

// The host twin of the kernels' calls to the CUDA runtime.
#pragma once

#include "types.cuh"

namespace twostroke {

inline const char* runtime_error(int) { return "unknown error"; }

// By an H100's shared memory and threads. Registers, which may allow fewer, are not known here.
template <class Arguments>
int resident_blocks(void (*)(Arguments), const Grid& grid, int& blocks) {
    blocks = shim::processors() * min(228 * 1024 / (grid.shared_bytes + 1024), 2048 / grid.threads);
    return 0;
}

template <class Arguments>
int launch(void (*kernel)(Arguments), const Grid& grid, void*, const Arguments& arguments, Start = Start::kInOrder) {
    if (grid.blocks > INT32_MAX) return kBadShape;
    if (grid.shared_bytes > kSharedLimit) shim::fail("a block asks for more shared memory than sm_86 has");
    const auto body = [&] { kernel(arguments); };
    const auto call = [](const void* closure) { (*static_cast<decltype(body)*>(closure))(); };
    shim::run_grid(grid.blocks, grid.threads, grid.shared_bytes, call, &body);
    return 0;
}

}  // namespace twostroke

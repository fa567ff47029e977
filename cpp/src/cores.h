// How many threads to run by default: the twin of twostroke/runtime/cores.py.
#pragma once

namespace twostroke {

constexpr int MOST_THREADS = 4096;

// Physical cores, within the process's affinity mask and its container's CPU quota.
int usable_cores();

}  // namespace twostroke

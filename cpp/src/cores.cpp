#include "cores.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>
#include <string_view>
#include <thread>

#include "errors.h"
#include "numbers.h"

namespace twostroke {
namespace {

int chosen_threads(std::string_view text) {
  const int threads = parse_number<int>(text).value_or(0);
  if (threads < 1 || threads > MOST_THREADS) {
    fail("TWOSTROKE_THREADS must be a number from 1 to ", grouped(MOST_THREADS), ", not '", text, "'.");
  }
  return threads;
}

int physical_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return std::max(1u, std::thread::hardware_concurrency());
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string siblings = std::to_string(cpu);  // the same for all the hardware threads of one core
    std::ifstream(join("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")) >> siblings;
    cores.insert(siblings);
  }
  return cores.size();
}

// In cores, rounded up.
int64_t quota() {
  int64_t time = 0;
  int64_t period = 0;
  std::ifstream version_2("/sys/fs/cgroup/cpu.max");
  if (version_2) {
    version_2 >> time >> period;  // both stay 0 if it says "max"
  } else {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> time;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return time > 0 && period > 0 ? (time + period - 1) / period : MOST_THREADS;
}

}  // namespace

int usable_cores() {
  const char* chosen = std::getenv("TWOSTROKE_THREADS");
  if (chosen && *chosen) return chosen_threads(chosen);
  return std::min<int64_t>(physical_cores(), quota());
}

}  // namespace twostroke

// Runs many jobs on a pool of argv[1] threads, and exits with a message if a task is not done exactly once.
#include "threads.h"

#include <sys/wait.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

static void check(bool condition, const char* what) {
  if (condition) return;
  std::fputs(what, stderr);
  std::_Exit(1);
}

static void run_jobs(Threads& pool, int jobs, unsigned seed) {
  for (int job = 0; job < jobs; ++job) {
    std::vector<int> calls(rand_r(&seed) % (job % 2 ? 200 : pool.count() + 1));  // half are too few for all threads
    pool.parallel(calls.size(), [&](int64_t task) {
      if (task == job % 1000) std::this_thread::yield();  // others take over this thread's share
      ++calls[task];
    });
    check(std::count(calls.begin(), calls.end(), 1) == int(calls.size()), "a task was skipped or repeated");
    if (job % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));  // the workers fall asleep
  }
}

// Each task waits for all the others to start, so this ends only if every thread takes one.
static void meet(Threads& pool) {
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<int> started = 0;
  pool.parallel(pool.count(), [&](int64_t) {
    for (++started; started < pool.count();) std::this_thread::yield();
  });
}

static void fail(Threads& pool) {
  for (int failing = 0; failing < 100; ++failing) {
    try {
      pool.parallel(100, [&](int64_t task) {
        if (task == failing) throw std::bad_alloc();
      });
      check(false, "an exception was lost");
    } catch (const std::bad_alloc&) {
    }
  }
}

int main(int, char** arguments) {
  Threads pool(std::atoi(arguments[1]));
  meet(pool);
  fail(pool);
  std::thread overlapping(run_jobs, std::ref(pool), 1000, 1);
  run_jobs(pool, 3000, 2);
  overlapping.join();

  if (!fork()) {  // the child has none of the workers
    run_jobs(pool, 100, 3);
    std::_Exit(0);
  }
  int status;
  wait(&status);
  check(!status, "a forked child failed");
  for (int i = 0; i < 20; ++i) Threads(pool.count());  // each stops at once
}

// Shares out numbered tasks among a session's threads.
// A decode step has hundreds of jobs of a few microseconds, and onnxruntime's pool takes about as long to start one.
// Here a job moves only a few cache lines between cores, and no line is written by every thread.
#pragma once

#include <immintrin.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#include "read_ahead.h"

struct alignas(8) Range {
  uint32_t begin, end;

  uint32_t size() const { return end - begin; }
};

static_assert(std::atomic<Range>::is_always_lock_free);

class Tasks;

// What a thread calls once it has claimed a task.
struct Job {
  void (*call)(const void* body, Tasks& tasks);
  const void* body;
  Layout upcoming = {};  // the weights of a later job, if they are known
};

// One thread's share of a job. The owner takes tasks from the front, so that it reads memory in order, and others from
// the back.
struct alignas(128) Share {
  std::atomic<Range> left{};
  Job job{};                                   // valid while any task of it is unfinished
  alignas(128) std::atomic<uint64_t> done{0};  // tasks that this thread has ever finished
  std::exception_ptr failure;                  // of this thread, in this job

  Range take_front() {
    return take([](Range all) { return Range{all.begin, all.begin + (all.size() + 3) / 4}; });
  }

  Range take_back() {
    return take([](Range all) { return Range{all.begin + all.size() / 2, all.end}; });
  }

 private:
  template <class Choose>
  Range take(Choose choose) {
    for (Range all = left.load(); all.size();) {
      const Range taken = choose(all);
      const Range rest = taken.end == all.end ? Range{all.begin, taken.begin} : Range{taken.end, all.end};
      if (left.compare_exchange_weak(all, rest)) return taken;
    }
    return {};
  }
};

// The tasks that one thread gets: its own share, and then parts of the next few threads'.
class Tasks {
 public:
  explicit Tasks(uint32_t count) : claimed_{0, count} {}

  Tasks(Share* shares, int count, int thread, int others)
      : shares_(shares), count_(count), thread_(thread), reach_(1 + others) {}

  int64_t first() const { return claimed_.begin; }

  // Calls work(task) for each.
  template <class Work>
  void each(const Work& work) {
    do {
      for (uint32_t task = claimed_.begin; task < claimed_.end; ++task) work(int64_t{task});
      finished_ += claimed_.size();
    } while (claim());
  }

  // Works on a job, if there is one with tasks left, and returns its upcoming weights.
  Layout join() {
    if (!claim()) return {};
    const Job job = current().job;
    try {
      job.call(job.body, *this);
    } catch (...) {
      shares_[thread_].failure = std::current_exception();
      each([](int64_t) {});
    }
    std::atomic<uint64_t>& done = shares_[thread_].done;
    done.store(done.load(std::memory_order_relaxed) + finished_, std::memory_order_release);
    return job.upcoming;
  }

 private:
  Share& current() const { return shares_[thread_ + turn_ - (thread_ + turn_ < count_ ? 0 : count_)]; }

  bool claim() {
    for (; turn_ < reach_; ++turn_) {
      claimed_ = turn_ ? current().take_back() : current().take_front();
      if (claimed_.size()) return true;
    }
    return false;
  }

  Share* const shares_ = nullptr;
  const int count_ = 0, thread_ = 0, reach_ = 0;
  int turn_ = 0;
  Range claimed_ = {};
  uint64_t finished_ = 0;
};

class Threads {
 public:
  explicit Threads(int count) : shares_(std::max(count, 1)) {
    try {
      for (int thread = 1; thread < count; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Threads() { stop(); }

  int count() const { return shares_.size(); }

  // Has tasks 0 to count - 1 done by the pool's threads, this one among them. Each that gets any calls
  // body(tasks) once, which must call tasks.each. A thread that has claimed no task is never waited for.
  template <class Body>
  void share(int64_t count, const Body& body, Succession* weights = nullptr) {
    const Job job = {[](const void* body, Tasks& tasks) { (*static_cast<const Body*>(body))(tasks); }, &body};
    if (count) run(std::min<int64_t>(count, this->count()), count, job, weights);
  }

  // The same, with work(task) for each task.
  template <class Work>
  void parallel(int64_t count, const Work& work, Succession* weights = nullptr) {
    share(count, [&](Tasks& tasks) { tasks.each(work); }, weights);
  }

  // Calls work(0) to work(count - 1), for work so small that a task is a strip of `length` calls.
  template <class Work>
  void in_strips(int64_t count, int64_t length, const Work& work) {
    parallel(divide_up(count, length), [&](int64_t strip) {
      for (int64_t index = strip * length; index < std::min(count, (strip + 1) * length); ++index) work(index);
    });
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int NEIGHBOURS = 2;                          // that a worker helps
  static constexpr std::chrono::microseconds SPIN{20};          // then a waiting thread lets others have its core
  static constexpr std::chrono::microseconds STAY_AWAKE{1000};  // longer than the pause between two steps

  void run(int threads, int64_t count, Job job, Succession* weights) {
    // Runs of one session may overlap. The later one does without help.
    if (threads <= 1 || is_busy_.exchange(true, std::memory_order_acquire)) {
      Tasks all(count);
      return job.call(job.body, all);
    }
    if (weights) {
      if (last_weights_) last_weights_->next = weights->own;
      last_weights_ = weights;
      job.upcoming = weights->next;
    }
    for (int thread = 0; thread < threads; ++thread) {
      const Range range = {uint32_t(count * thread / threads), uint32_t(count * (thread + 1) / threads)};
      shares_[thread].job = job;
      shares_[thread].left.store(range, std::memory_order_release);
    }
    posted_ += count;
    std::atomic_thread_fence(std::memory_order_seq_cst);  // a worker sees its share, or is seen to sleep
    if (has_sleepers_) wake();

    Tasks(shares_.data(), this->count(), 0, threads - 1).join();
    wait([&] { return done() == posted_; }, Clock::duration::max());
    std::exception_ptr failure;
    for (Share& share : shares_)
      if (share.failure) failure = std::exchange(share.failure, nullptr);
    is_busy_.store(false, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
  }

  uint64_t done() const {
    uint64_t sum = 0;
    for (const Share& share : shares_) sum += share.done.load(std::memory_order_acquire);
    return sum;
  }

  void serve(int thread) {
    const auto is_called = [&] { return shares_[thread].left.load().size() || is_stopping_; };
    for (ReadAhead ahead; !is_stopping_;) {
      while (!is_called() && ahead.step()) continue;
      if (!wait(is_called, STAY_AWAKE)) sleep(is_called);
      const Layout upcoming = Tasks(shares_.data(), count(), thread, std::min(NEIGHBOURS, count() - 1)).join();
      if (upcoming.start) ahead = ReadAhead(upcoming, thread, count());
    }
  }

  // False if the time ran out.
  template <class Condition>
  static bool wait(const Condition& condition, Clock::duration limit) {
    if (condition()) return true;
    for (const Clock::time_point start = Clock::now();;) {
      for (int i = 0; i < 64; ++i, _mm_pause())
        if (condition()) return true;
      const Clock::duration waited = Clock::now() - start;
      if (waited > limit) return false;
      if (waited > SPIN) std::this_thread::yield();
    }
  }

  // Until any job comes. Its share of that one may be gone by then, but the next will follow soon.
  template <class Condition>
  void sleep(const Condition& is_called) {
    const uint32_t alarms = alarms_;
    has_sleepers_ = true;
    if (!is_called()) syscall(SYS_futex, &alarms_, FUTEX_WAIT_PRIVATE, alarms, nullptr);
  }

  // With no lock, which a forked child could inherit from a thread that it does not have.
  void wake() {
    has_sleepers_ = false;
    ++alarms_;
    syscall(SYS_futex, &alarms_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  void stop() {
    is_stopping_ = true;
    wake();
    for (std::thread& worker : workers_) worker.join();
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic<bool> is_stopping_ = false;
  alignas(128) std::atomic<bool> is_busy_ = false;  // from here on, a spinning worker reads nothing
  uint64_t posted_ = 0;                             // tasks, ever
  Succession* last_weights_ = nullptr;
  std::atomic<bool> has_sleepers_ = false;
  std::atomic<uint32_t> alarms_ = 0;
};

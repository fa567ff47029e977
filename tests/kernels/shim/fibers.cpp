// Runs a grid on the calling thread: one block after another, with a fiber for each CUDA thread.
//
// A fiber runs until it must wait, and the most recently woken runs next. So one warp gets as far ahead of the others
// as the barriers let it. Under ThreadSanitizer each fiber is a thread, ordered by barriers and by nothing else.
//
// Two variables plant faults, to show that the sanitizers catch them. SHIM_SKIP_BARRIER=decode.cu:42 removes the
// barrier on that line, and SHIM_SHORT_SHARED=16 takes that many bytes from the end of shared memory.
// SHIM_PROCESSORS=2 shrinks the chip from an H100's 132, so that small calls give each block much to do.
#include "fibers.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <mutex>
#include <utility>

#ifdef SHIM_TSAN
#include <sanitizer/tsan_interface.h>
#else
constexpr unsigned __tsan_switch_to_fiber_no_sync = 1;
static void* __tsan_get_current_fiber() { return nullptr; }
static void* __tsan_create_fiber(unsigned) { return nullptr; }
static void __tsan_switch_to_fiber(void*, unsigned) {}
static void __tsan_acquire(void*) {}
static void __tsan_release(void*) {}
#endif

Index threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
namespace {

constexpr int kMostThreads = 1024, kMostCopies = 256;
constexpr size_t kStackBytes = 256 * 1024;

struct Fiber {
    void* registers[5];  // for __builtin_setjmp: swapcontext makes a system call at every switch
    void* sanitizer;
    ucontext_t* birth;  // until it first runs
    Fiber* next;        // in the list of the ready, or of a barrier
    // The copies in flight are a queue, in a ring. Each knows how many groups had been committed before it.
    unsigned first_copy, copy_count, groups;
    Copy copies[kMostCopies];
    unsigned copy_groups[kMostCopies];
};

struct Barrier {
    Fiber* waiting;
    int count;
    intptr_t site;  // which barrier or instruction they wait at
    int round;
    char clocks[2];  // in turn, so that a fiber that wakes late is not ordered after the next round's early comers
};

struct Warp {
    Barrier barrier;
    void* operands[32];
};

// What a block did, for tests of how work is divided. host.py has its twin.
struct Activity {
    int64_t launch;
    int64_t copied_bytes;
    int64_t overlapped_bytes;  // that stayed in flight past a wait, summed over the waits
    int64_t warp_instructions;
};

std::mutex one_grid;
Activity activity, *watched;
int64_t watch_capacity, watch_count;
Fiber fibers[kMostThreads], host, *current, *ready;
Barrier block;
Warp warps[kMostThreads / 32];
int born, running;
char block_start, block_end;
char* shared;
size_t shared_size;
void (*body)(const void*);
const void* closure;
const char* const skipped_barrier = getenv("SHIM_SKIP_BARRIER");
const char* const short_shared = getenv("SHIM_SHORT_SHARED");

[[gnu::noinline]] void jump(Fiber* to) {
    current = to;
    if (to != &host) threadIdx.x = to - fibers;
    ucontext_t* const birth = to->birth;
    to->birth = nullptr;
    __tsan_switch_to_fiber(to->sanitizer, __tsan_switch_to_fiber_no_sync);
    if (birth) setcontext(birth);
    __builtin_longjmp(to->registers, 1);
}

[[gnu::noinline]] void yield() {
    Fiber* const to = ready ? ready : &host;
    if (ready) ready = ready->next;
    if (!__builtin_setjmp(current->registers)) jump(to);
}

void live() {
    for (;;) {
        __tsan_acquire(&block_start);
        body(closure);
        if (current->copy_count) fail("a thread ended with copies in flight");
        __tsan_release(&block_end);
        --running;
        yield();
    }
}

void create(Fiber& fiber) {
    static ucontext_t births[kMostThreads];
    void* const stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, 4096, PROT_NONE)) fail("no memory for a stack");
    fiber.birth = &births[&fiber - fibers];
    getcontext(fiber.birth);
    // Staggered, or the tops of all stacks would share a few sets of the processor's cache.
    fiber.birth->uc_stack = {stack, 0, kStackBytes - (&fiber - fibers) % 64 * 1088};
    makecontext(fiber.birth, live, 0);
    fiber.sanitizer = __tsan_create_fiber(0);
}

// True for the last to come, which goes on running.
bool meet(Barrier& barrier, int size, intptr_t site) {
    if (barrier.count && barrier.site != site) fail("threads wait at different barriers or instructions");
    barrier.site = site;
    if (++barrier.count < size) {
        current->next = barrier.waiting;
        barrier.waiting = current;
        yield();
        return false;
    }
    while (Fiber* const fiber = barrier.waiting) {
        barrier.waiting = fiber->next;
        fiber->next = ready;
        ready = fiber;
    }
    barrier.count = 0;
    return true;
}

void synchronise(Barrier& barrier, int size, const char* file, int line) {
    if (skipped_barrier) {
        char site[256];
        snprintf(site, sizeof site, "%s:%d", basename(file), line);
        if (!strcmp(site, skipped_barrier)) return;
    }
    char* const clock = &barrier.clocks[barrier.round % 2];
    __tsan_release(clock);
    if (meet(barrier, size, line)) ++barrier.round;
    __tsan_acquire(clock);
}

}  // namespace

void fail(const char* message) {
    fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, message);
    abort();
}

void run_grid(int blocks, int threads, int shared_bytes, void (*kernel)(const void*), const void* arguments) {
    const std::lock_guard lock(one_grid);
    if (blocks < 1 || threads < 32 || threads > kMostThreads || threads % 32) fail("the launch has a bad shape");
    while (born < threads) create(fibers[born++]);
    gridDim.x = blocks, blockDim.x = threads, body = kernel, closure = arguments;
    shared_size = shared_bytes;
    const size_t bytes = shared_bytes - (shared_bytes && short_shared ? atoi(short_shared) : 0);
    if (posix_memalign(reinterpret_cast<void**>(&shared), 128, bytes)) fail("no memory");
    host.sanitizer = __tsan_get_current_fiber();
    current = &host;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        memset(shared, 0xff, bytes);  // NaN in every type
        // The first warp leads in one block and the last in the next.
        for (int i = 0; i < threads; ++i) {
            Fiber& fiber = fibers[blockIdx.x % 2 ? i : threads - 1 - i];
            fiber.next = ready;
            ready = &fiber;
        }
        activity = {activity.launch};
        running = threads;
        __tsan_release(&block_start);
        yield();
        __tsan_acquire(&block_end);
        if (running) fail("some threads wait for others that will never come");
        if (watched && watch_count == watch_capacity) fail("too many blocks to watch");
        if (watched) watched[watch_count++] = activity;
    }
    ++activity.launch;
    free(shared);
}

char* shared_memory() { return shared; }

bool is_shared(const void* pointer) { return uintptr_t(pointer) - uintptr_t(shared) < shared_size; }

void sync_block(const char* file, int line) { synchronise(block, blockDim.x, file, line); }

void sync_warp(const char* file, int line) { synchronise(warps[threadIdx.x / 32].barrier, 32, file, line); }

void in_lockstep(void (*instruction)(void* const*), void* operands) {
    Warp& warp = warps[threadIdx.x / 32];
    warp.operands[threadIdx.x % 32] = operands;
    if (!meet(warp.barrier, 32, reinterpret_cast<intptr_t>(instruction))) return;
    instruction(warp.operands);
    ++activity.warp_instructions;
}

void queue_copy(Copy copy) {
    if (current->copy_count == kMostCopies) fail("too many copies in flight");
    const unsigned at = (current->first_copy + current->copy_count++) % kMostCopies;
    current->copies[at] = copy;
    current->copy_groups[at] = current->groups;
    activity.copied_bytes += sizeof(uint4);
}

bool next_copy(Copy& copy) {
    if (!current->copy_count) return false;
    copy = current->copies[current->first_copy];
    current->first_copy = (current->first_copy + 1) % kMostCopies;
    --current->copy_count;
    return true;
}

void commit_copies() { ++current->groups; }

bool next_committed_copy(Copy& copy, int groups_left) {
    const bool is_due = current->groups - current->copy_groups[current->first_copy] > unsigned(groups_left);
    if (is_due) return next_copy(copy);
    activity.overlapped_bytes += current->copy_count * sizeof(uint4);
    return false;
}

int processors() {
    const char* const count = getenv("SHIM_PROCESSORS");
    return count ? atoi(count) : 132;
}

// Records each later block's Activity, until it is called with null. Returns how many it had recorded.
extern "C" [[gnu::visibility("default")]] int64_t shim_watch(void* blocks, int64_t capacity) {
    const std::lock_guard lock(one_grid);
    watched = static_cast<Activity*>(blocks);
    watch_capacity = capacity;
    activity.launch = 0;
    return std::exchange(watch_count, 0);
}

}  // namespace shim

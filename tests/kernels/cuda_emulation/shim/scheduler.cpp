// Compiled without sanitizers, so that they check only the kernels' accesses.
#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

// Null unless ThreadSanitizer is loaded.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace emulator {
namespace {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024, kMaxCopies = 1024;
constexpr size_t kStackBytes = 256 * 1024;
constexpr unsigned kSwitchWithoutSync = 1;

struct Barrier {
  unsigned expected, arrived, generation;
  // ThreadSanitizer clocks. They alternate, so that a thread that resumes late does not acquire the
  // accesses that others made after this barrier.
  uint64_t clock[2];
};

struct Warp {
  Barrier barrier;
  LaneSlot slots[2][kWarpSize];
};

struct Fiber {
  void* registers[5];
  void* tsan;
  bool started, finished, has_synced_dependency;
  unsigned index;
  uint3 position;
  const Barrier* awaited_barrier;
  unsigned awaited_generation;
  unsigned copy_count, committed_count, dequeued_count;
};

Fiber host, fibers[kMaxThreads], *running = &host;
Copy copies[kMaxThreads][kMaxCopies];
Warp warps[kMaxThreads / kWarpSize];
Barrier block_barrier;
uint64_t block_start, block_end;
const Launch* active_launch;
void* shared_memory;
const char* error;

void release(void* clock) {
  if (__tsan_release) __tsan_release(clock);
}

void acquire(void* clock) {
  if (__tsan_acquire) __tsan_acquire(clock);
}

// ThreadSanitizer intercepts memcpy.
void copy_uninstrumented(void* to, const void* from, size_t bytes) {
  for (size_t i = 0; i < bytes; i += 4) {
    static_cast<volatile uint32_t*>(to)[i / 4] = static_cast<const uint32_t*>(from)[i / 4];
  }
}

void fiber_main();

[[gnu::noinline]] void enter_fiber(Fiber& fiber) {
  if (!fiber.started) {
    fiber.started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_size = kStackBytes;
    context.uc_stack.ss_sp =
        mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    makecontext(&context, fiber_main, 0);
    if (__tsan_create_fiber) {
      fiber.tsan = __tsan_create_fiber(0);
      __tsan_switch_to_fiber(fiber.tsan, kSwitchWithoutSync);
    }
    setcontext(&context);
  }
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(fiber.tsan, kSwitchWithoutSync);
  __builtin_longjmp(fiber.registers, 1);
}

// swapcontext would make a system call at each switch.
[[gnu::noinline]] void switch_to(Fiber& fiber) {
  if (__builtin_setjmp(running->registers)) return;
  running = &fiber;
  enter_fiber(fiber);
}

void fiber_main() {
  for (;;) {
    acquire(&block_start);
    active_launch->thread(active_launch->closure);
    if (!running->has_synced_dependency)
      abort_launch("a thread did not call sync_grid_dependency()");
    release(&block_end);
    running->finished = true;
    switch_to(host);
  }
}

void wait(Barrier& barrier) {
  if (++barrier.arrived == barrier.expected) {
    barrier.arrived = 0;
    ++barrier.generation;
    return;
  }
  running->awaited_barrier = &barrier;
  running->awaited_generation = barrier.generation;
  switch_to(host);
  running->awaited_barrier = nullptr;
}

void wait_and_order_memory(Barrier& barrier) {
  void* clock = &barrier.clock[barrier.generation % 2];
  release(clock);
  wait(barrier);
  acquire(clock);
}

Warp& get_full_warp(unsigned mask) {
  if (mask != 0xffffffffu) abort_launch("the emulator takes only whole-warp masks");
  return warps[running->index / kWarpSize];
}

// Returns all lanes' values, which stay valid until the caller's next exchange.
const auto& exchange_values(unsigned mask, const void* value, size_t bytes) {
  Warp& warp = get_full_warp(mask);
  auto& slots = warp.slots[warp.barrier.generation % 2];
  copy_uninstrumented(slots[get_lane()], value, bytes);
  wait(warp.barrier);
  return slots;
}

bool can_run(const Fiber& fiber) {
  if (fiber.finished) return false;
  return !fiber.awaited_barrier || fiber.awaited_barrier->generation != fiber.awaited_generation;
}

void prepare_block(unsigned threads) {
  block_barrier.expected = threads;
  block_barrier.arrived = 0;
  for (unsigned i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    fiber.index = i;
    fiber.position = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    fiber.finished = fiber.has_synced_dependency = false;
    fiber.awaited_barrier = nullptr;
    fiber.copy_count = fiber.committed_count = fiber.dequeued_count = 0;
    warps[i / kWarpSize].barrier.expected =
        std::min(kWarpSize, threads - i / kWarpSize * kWarpSize);
    warps[i / kWarpSize].barrier.arrived = 0;
  }
  // NaN in all three dtypes, so that a read of uninitialized memory corrupts the result.
  std::memset(shared_memory, 0xff, active_launch->shared_bytes);
}

void run_block() {
  const unsigned threads = blockDim.x * blockDim.y * blockDim.z;
  prepare_block(threads);
  release(&block_start);
  for (unsigned remaining_count = threads; remaining_count > 0 && !error;) {
    bool progressed = false;
    for (unsigned i = 0; i < threads && !error; ++i) {
      if (!can_run(fibers[i])) continue;
      threadIdx = fibers[i].position;
      switch_to(fibers[i]);
      remaining_count -= fibers[i].finished;
      progressed = true;
    }
    if (!progressed) error = "deadlock: some threads never reach a barrier or shuffle";
  }
  acquire(&block_end);
  if (!error) return;
  // Unfinished fibers cannot be reused.
  for (unsigned i = 0; i < threads; ++i) fibers[i].started &= fibers[i].finished;
}

}  // namespace

const char* run_grid(const Launch& launch) {
  active_launch = &launch;
  error = nullptr;
  gridDim = launch.grid;
  blockDim = launch.block;
  host.started = true;
  if (__tsan_get_current_fiber) host.tsan = __tsan_get_current_fiber();
  shared_memory = std::malloc(launch.shared_bytes);
  const uint64_t plane = uint64_t{gridDim.x} * gridDim.y;
  for (uint64_t i = 0; i < plane * gridDim.z && !error; ++i) {
    blockIdx = {unsigned(i % gridDim.x), unsigned(i % plane / gridDim.x), unsigned(i / plane)};
    run_block();
  }
  std::free(shared_memory);
  return error;
}

void* get_dynamic_shared() { return shared_memory; }

void record_dependency_sync() { running->has_synced_dependency = true; }

void sync_block() { wait_and_order_memory(block_barrier); }

void sync_warp(unsigned mask) { wait_and_order_memory(get_full_warp(mask).barrier); }

void shuffle(unsigned mask, void* value, size_t bytes, unsigned source) {
  copy_uninstrumented(value, exchange_values(mask, value, bytes)[source], bytes);
}

const LaneSlot* gather_lanes(const void* value, size_t bytes) {
  return exchange_values(0xffffffffu, value, bytes);
}

void enqueue_copy(Copy copy) {
  if (running->copy_count - running->dequeued_count == kMaxCopies)
    abort_launch("a thread has too many copies in flight");
  copies[running->index][running->copy_count++ % kMaxCopies] = copy;
}

void commit_copies() { running->committed_count = running->copy_count; }

Copy dequeue_committed_copy() {
  if (running->dequeued_count == running->committed_count) return {};
  return copies[running->index][running->dequeued_count++ % kMaxCopies];
}

unsigned get_lane() { return running->index % kWarpSize; }

void abort_launch(const char* message) {
  error = message;
  switch_to(host);
  std::abort();
}

}  // namespace emulator

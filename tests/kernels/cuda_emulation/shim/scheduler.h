// Runs a grid on the host: one block after another, with a fiber for each thread.
#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

using LaneSlot = unsigned char[32];

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  void (*thread)(const void* closure);
  const void* closure;
};

// Returns null, or an error message.
const char* run_grid(const Launch& launch);

// Kernels call the following functions.

void* get_dynamic_shared();
void record_dependency_sync();
void sync_block();
void sync_warp(unsigned mask);

// Replaces the `bytes` at `value` by those of lane `source`. It is not a memory barrier.
void shuffle(unsigned mask, void* value, size_t bytes, unsigned source);

// Returns the `bytes` at each lane's `value`, which stay valid until the caller's next exchange. It
// is not a memory barrier.
const LaneSlot* gather_lanes(const void* value, size_t bytes);

struct Copy {
  void* target;
  const void* source;
  size_t bytes;
};

// The running thread's asynchronous copies. With none left, dequeuing returns one of 0 bytes.
void enqueue_copy(Copy copy);
void commit_copies();
Copy dequeue_committed_copy();

unsigned get_lane();

// Aborts the launch.
[[noreturn]] void abort_launch(const char* message);

}  // namespace emulator

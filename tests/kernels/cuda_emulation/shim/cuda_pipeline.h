// Asynchronous copies. The target is undefined until its thread has committed and awaited the copy.
#pragma once

#include <cuda_runtime.h>

inline void __pipeline_memcpy_async(void* shared, const void* global, size_t bytes) {
  assert((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % bytes == 0);
  for (size_t i = 0; i < bytes / 4; ++i) static_cast<uint32_t*>(shared)[i] = 0xffffffffu;
  emulator::enqueue_copy({shared, global, bytes});
}

inline void __pipeline_commit() { emulator::commit_copies(); }

inline void __pipeline_wait_prior(size_t pending_group_count) {
  assert(pending_group_count == 0);
  for (emulator::Copy copy; copy = emulator::dequeue_committed_copy(), copy.bytes > 0;) {
    for (size_t i = 0; i < copy.bytes / 4; ++i)
      static_cast<uint32_t*>(copy.target)[i] = static_cast<const uint32_t*>(copy.source)[i];
  }
}

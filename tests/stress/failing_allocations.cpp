// The sanitized module's scratch memory and `new` pass through here, so a test can make one fail.
#include <atomic>
#include <cstddef>
#include <new>

extern "C" {

// Allocations to grant before the one that fails. None fails while it is negative.
std::atomic<long> allocations_until_failure{-1};

void* __real_aligned_alloc(std::size_t alignment, std::size_t bytes);
void* __real__Znwm(std::size_t bytes);

void* __wrap_aligned_alloc(std::size_t alignment, std::size_t bytes) {
  return allocations_until_failure-- == 0 ? nullptr : __real_aligned_alloc(alignment, bytes);
}

void* __wrap__Znwm(std::size_t bytes) {  // operator new
  if (allocations_until_failure-- == 0) throw std::bad_alloc();
  return __real__Znwm(bytes);
}
}

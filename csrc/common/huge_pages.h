// Fresh memory costs a fault for each page, which can take several times as long as a kernel's own
// pass over it. Huge pages remove nearly all of those faults, but Linux commonly waits to be asked.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

namespace fastcnn {

// Smaller blocks may not hold one whole huge page.
constexpr std::size_t kLeastHugeBytes = std::size_t{4} << 20;

inline void prefer_huge_pages([[maybe_unused]] std::uintptr_t address, std::size_t bytes) {
  if (bytes < kLeastHugeBytes) return;
#ifdef MADV_HUGEPAGE
  static const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  const std::uintptr_t start = address / page * page;
  madvise(reinterpret_cast<void*>(start), address + bytes - start, MADV_HUGEPAGE);
#endif
}

}  // namespace fastcnn

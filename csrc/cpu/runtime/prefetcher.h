// Prefetches a later block's tensors into L2 from the arithmetic loops. Otherwise the memory
// accesses and the arithmetic of a kernel would not overlap.
#pragma once

#include <initializer_list>

#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA {

constexpr Index kCacheLineBytes = 64;

FASTCNN_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// Equally long runs of memory, at a constant stride. The default is empty.
struct MemoryRegion {
  MemoryRegion() = default;

  // `run_length` and `stride` are in elements.
  template <class T>
  MemoryRegion(const T* first, Index run_length, Index run_count = 1, Index stride = 0)
      : start(reinterpret_cast<const char*>(first)),
        run_bytes(run_length * Index{sizeof(T)}),
        run_count(run_count),
        stride_bytes(stride * Index{sizeof(T)}) {}

  const char* start = nullptr;
  Index run_bytes = 0, run_count = 0, stride_bytes = 0;
};

// The prefetch state of one inner loop, which fits in two registers.
struct PrefetchCursor {
  const char* address;
  Index stride;

  FASTCNN_INLINE void advance() {
    prefetch_to_l2(address);
    address += stride;
  }
};

// Distributes the cache lines of some regions evenly over `step_count` steps, in the given order.
class SoftwarePrefetcher {
 public:
  static constexpr int kMaxRegions = 5;

  SoftwarePrefetcher(Index step_count, std::initializer_list<MemoryRegion> regions) {
    Index bytes = 0;
    for (const MemoryRegion& region : regions) {
      if (!region.start || region.run_bytes <= 0 || region.run_count <= 0) continue;
      regions_.at(region_count_++) = region;
      bytes += region.run_count * round_up(region.run_bytes, kCacheLineBytes);
    }
    step_bytes_ = ceil_div(bytes, std::max<Index>(step_count, 1));
  }

  // Takes one step, which prefetches whole cache lines.
  FASTCNN_INLINE void advance() {
    for (Index remaining = step_bytes_; remaining > 0 && !is_finished();) {
      const MemoryRegion run = take_run((remaining + kCacheLineBytes - 1) & -kCacheLineBytes);
      for (Index at = 0; at < run.run_bytes; at += kCacheLineBytes, remaining -= kCacheLineBytes) {
        prefetch_to_l2(run.start + at);
      }
    }
  }

  // Hands `step_count` steps to an inner loop, which advances the cursor once per iteration.
  FASTCNN_INLINE PrefetchCursor make_cursor(Index step_count) {
    if (is_finished()) return {reinterpret_cast<const char*>(this), 0};
    const MemoryRegion run = take_run(step_count * step_bytes_);
    // An iteration prefetches at most one cache line, so any further lines are prefetched here.
    for (Index at = step_count * kCacheLineBytes; at < run.run_bytes; at += kCacheLineBytes) {
      prefetch_to_l2(run.start + at);
    }
    return {run.start, std::min(step_bytes_, kCacheLineBytes)};
  }

 private:
  bool is_finished() const { return index_ == region_count_; }

  // Removes up to `max_bytes` from the front of the current run.
  FASTCNN_INLINE MemoryRegion take_run(Index max_bytes) {
    MemoryRegion& region = regions_[index_];
    const MemoryRegion run(region.start + offset_, std::min(max_bytes, region.run_bytes - offset_));
    if ((offset_ += max_bytes) >= region.run_bytes) {
      offset_ = 0;
      region.start += region.stride_bytes;
      index_ += --region.run_count == 0;
    }
    return run;
  }

  std::array<MemoryRegion, kMaxRegions> regions_;
  int region_count_ = 0, index_ = 0;
  Index step_bytes_, offset_ = 0;
};

}  // namespace fastcnn::FASTCNN_ISA

// The memory of a program's small arena, which each thread reuses from call to call.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace fastcnn {

// Owns the thread's block while it lives, so a program that a callback runs gets another block.
class ThreadScratch {
 public:
  explicit ThreadScratch(std::size_t bytes) {
    if (bytes == 0) return;
    block_ = std::exchange(get_idle_block(), {});
    const std::size_t line_count = (bytes + sizeof(CacheLine) - 1) / sizeof(CacheLine);
    if (block_.size() < line_count) block_ = std::vector<CacheLine>(line_count);
  }

  ~ThreadScratch() {
    if (!block_.empty()) get_idle_block() = std::move(block_);
  }

  ThreadScratch(const ThreadScratch&) = delete;
  ThreadScratch& operator=(const ThreadScratch&) = delete;

  std::byte* data() { return reinterpret_cast<std::byte*>(block_.data()); }

 private:
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };

  static std::vector<CacheLine>& get_idle_block() {
    thread_local std::vector<CacheLine> block;
    return block;
  }

  std::vector<CacheLine> block_;
};

}  // namespace fastcnn

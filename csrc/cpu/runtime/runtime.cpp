#include "runtime/runtime.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <new>
#include <utility>

#include "../../common/huge_pages.h"

// The calls that GCC generates for `#pragma omp parallel`. Clang would generate calls into LLVM's
// OpenMP library, whose threads would compete with those of the libgomp that torch has loaded.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* state, unsigned thread_count, unsigned flags);
int omp_get_num_threads();
int omp_get_thread_num();
}

namespace fastcnn {
namespace {

constexpr std::size_t kAlignment = 64;

// A thread's unused scratch blocks.
class BlockCache {
 public:
  struct Block {
    void* memory = nullptr;
    std::size_t capacity = 0;
  };

  ~BlockCache() {
    for (const Block& block : blocks_) std::free(block.memory);
  }

  Block acquire(std::size_t bytes) {
    Block* best = nullptr;
    for (Block& block : blocks_) {
      if (block.capacity >= bytes && (!best || block.capacity < best->capacity)) best = &block;
    }
    if (best) return remove_block(*best);
    void* memory = std::aligned_alloc(kAlignment, bytes);
    if (!memory) throw std::bad_alloc();
    prefer_huge_pages(reinterpret_cast<std::uintptr_t>(memory), bytes);
    return {memory, bytes};
  }

  // Caches `block` and evicts the smallest blocks, because a large block can serve any request.
  void release(Block block) {
    if (block.capacity > kMaxCachedBytes) return std::free(block.memory);
    // The entry that `acquire` emptied is usually still free.
    const auto free_entry = std::ranges::find(blocks_, nullptr, &Block::memory);
    if (free_entry != blocks_.end() && cached_bytes_ + block.capacity <= kMaxCachedBytes) {
      *free_entry = block;
      cached_bytes_ += block.capacity;
      return;
    }
    std::ranges::sort(blocks_, {}, &Block::capacity);
    std::free(remove_block(blocks_[0]).memory);
    for (int i = 1; cached_bytes_ + block.capacity > kMaxCachedBytes; ++i)
      std::free(remove_block(blocks_[i]).memory);
    blocks_[0] = block;
    cached_bytes_ += block.capacity;
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  // Reusing a larger block would hide buffer overruns.
  static constexpr std::size_t kMaxCachedBytes = 0;
#else
  static constexpr std::size_t kMaxCachedBytes = std::size_t{64} << 20;
#endif

  Block remove_block(Block& block) {
    cached_bytes_ -= block.capacity;
    return std::exchange(block, {});
  }

  std::array<Block, 12> blocks_;
  std::size_t cached_bytes_ = 0;
};

thread_local BlockCache cache;

Index query_cache_bytes(int level) {
#ifdef _SC_LEVEL2_CACHE_SIZE
  const Index reported = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return level == 1 ? 32 << 10 : 1 << 20;  // Typical sizes.
}

}  // namespace

Index get_l1_bytes() {
  static const Index bytes = query_cache_bytes(1);
  return bytes;
}

Index get_l2_bytes() {
  static const Index bytes = query_cache_bytes(2);
  return bytes;
}

ScratchBytes::ScratchBytes(std::size_t bytes) {
  const auto block = cache.acquire(round_up(bytes, kAlignment) + kAlignment);
  memory_ = block.memory;
  capacity_ = block.capacity;
}

ScratchBytes::~ScratchBytes() { cache.release({memory_, capacity_}); }

void ParallelContext::run_parallel_region(void (*callback)(const void*, int),
                                          const void* state) const {
  std::exception_ptr first_exception;
  std::atomic_flag failed;
  auto region = [&] {
    for (int worker = omp_get_thread_num(); worker < worker_count_;
         worker += omp_get_num_threads()) {
      try {
        callback(state, worker);
      } catch (...) {
        if (!failed.test_and_set()) first_exception = std::current_exception();
      }
    }
  };
  // Request all threads even for fewer workers. libgomp terminates the threads that a region does
  // not use, and torch's next region would have to create them again.
  GOMP_parallel([](void* body) { (*static_cast<decltype(region)*>(body))(); }, &region,
                thread_count_, 0);
  if (first_exception) std::rethrow_exception(first_exception);
}

}  // namespace fastcnn

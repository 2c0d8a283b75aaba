// Reuses the storage of large CPU tensors.
//
// The C allocator returns large blocks to the system, so each step would fault all their pages in
// again, at several times the cost of a kernel's own pass over them.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "../common/huge_pages.h"
#include "tensor_reader.h"

namespace fastcnn {

// The GIL protects the pool. Allocating or freeing a tensor can release the GIL, so neither happens
// while `blocks_` is being iterated.
class TensorPool {
 public:
  // `get_use_count(storage._cdata)` counts the C++ references to a storage. The pool holds at most
  // `max_bytes`, in use or idle.
  TensorPool(py::object get_use_count, std::size_t max_bytes)
      : get_use_count_(std::move(get_use_count)), max_bytes_(max_bytes) {}

  // Returns `make_empty().set_(storage, *geometry)` for an idle storage of `bytes`, or else
  // `make_tensor()`. While the tensor is in use, idle blocks may take `slack_bytes` more.
  py::object allocate(const py::object& make_tensor, const py::object& make_empty,
                      const py::tuple& geometry, std::size_t bytes, std::size_t slack_bytes) {
    if (const py::object storage = reuse_storage(bytes, slack_bytes)) {
      return make_empty().attr("set_")(storage, *geometry);
    }
    const bool has_capacity = evict_blocks(bytes);
    py::object tensor = make_tensor();
    const py::object storage = tensor.attr("untyped_storage")();
    const auto address = storage.attr("data_ptr")().cast<std::uintptr_t>();
    prefer_huge_pages(address, bytes);
    Block block{storage, storage.attr("_cdata"), address, bytes, slack_bytes, clock_ + bytes};
    if (has_capacity && is_intact(block)) blocks_.push_back(std::move(block));
    return tensor;
  }

  void clear() {
    const std::vector<Block> freed = std::exchange(blocks_, {});
    limit_bytes_ = 0;
  }

  std::size_t get_total_bytes() const {
    std::size_t total = 0;
    for (const Block& block : blocks_) total += block.bytes;
    return total;
  }

 private:
  struct Block {
    py::object storage, storage_handle;
    std::uintptr_t address;
    std::size_t bytes, slack_bytes;
    std::uint64_t priority;  // `clock_` at its last use, plus `bytes`.
  };

  // Whether no tensor uses the storage, and no Python object but the pool refers to it.
  bool is_idle(const Block& block) const {
    return Py_REFCNT(block.storage.ptr()) == 1 &&
           get_use_count_(block.storage_handle).cast<int>() == 1;
  }

  // False once the storage was resized, moved to shared memory, or exported to NumPy, which makes
  // it non-resizable.
  static bool is_intact(const Block& block) {
    const auto call = [&](const char* method) { return block.storage.attr(method)(); };
    return call("data_ptr").cast<std::uintptr_t>() == block.address &&
           call("nbytes").cast<std::size_t>() == block.bytes && call("resizable").cast<bool>() &&
           !call("is_shared").cast<bool>();
  }

  Block remove_block(std::size_t index) {
    Block block = std::move(blocks_[index]);
    blocks_.erase(blocks_.begin() + index);
    return block;
  }

  py::object reuse_storage(std::size_t bytes, std::size_t slack_bytes) {
    for (std::size_t index = blocks_.size(); index-- > 0;) {
      if (blocks_[index].bytes != bytes || !is_idle(blocks_[index])) continue;
      Block block = remove_block(index);
      if (!is_intact(block)) break;
      block.slack_bytes = slack_bytes;
      block.priority = clock_ + bytes;
      return blocks_.emplace_back(std::move(block)).storage;
    }
    return {};
  }

  // Frees idle blocks by the GreedyDual policy, where a block's cost is its size: small blocks go
  // first, and a large one once it is stale. LRU would free a huge block for a small excess.
  // Returns whether a new block of `bytes` may be kept.
  bool evict_blocks(std::size_t bytes) {
    std::size_t total_bytes = bytes + get_total_bytes(), active_bytes = bytes;
    std::vector<Block*> idle_blocks;
    for (Block& block : blocks_) {
      if (is_idle(block)) {
        idle_blocks.push_back(&block);
      } else {
        active_bytes += block.bytes + block.slack_bytes;
      }
    }
    limit_bytes_ = std::max(limit_bytes_, active_bytes);
    const std::size_t limit = std::min(max_bytes_, limit_bytes_);
    std::ranges::stable_sort(idle_blocks, {}, &Block::priority);
    std::vector<Block> evicted;
    for (Block* block : idle_blocks) {
      if (total_bytes <= limit) break;
      total_bytes -= block->bytes;
      clock_ = std::max(clock_, block->priority);
      evicted.push_back(std::move(*block));
    }
    std::erase_if(blocks_, [](const Block& block) { return !block.storage; });
    return total_bytes <= max_bytes_;
  }

  py::object get_use_count_;
  std::size_t max_bytes_;
  std::size_t limit_bytes_ = 0;  // The peak of the bytes in use, their slack included.
  std::uint64_t clock_ = 0;      // The highest priority of an evicted block.
  std::vector<Block> blocks_;    // The most recently used come last.
};

}  // namespace fastcnn

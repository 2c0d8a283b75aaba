// Runs several forward kernels depth-first. Each thread takes a tile of the batch through all of
// them, so the intermediates stay in its own cache and threads never wait for each other.
#pragma once

#include "../../common/kernel.h"
#include "runtime/task_queue.h"

namespace fastcnn {

class BatchTiledKernel final : public NativeKernel {
 public:
  // The launches' slots are this kernel's operands, then `scratch_bytes` of per-thread memory.
  // `tile_strides` are the operands' bytes per tile, which is zero for one that all images share.
  // The last tile may be smaller, so it has launches of its own.
  BatchTiledKernel(std::vector<Launch> launches, std::vector<Launch> last_launches,
                   std::vector<Index> tile_strides, Index tile_count, Index scratch_bytes)
      : launches_(std::move(launches)),
        last_launches_(std::move(last_launches)),
        tile_strides_(std::move(tile_strides)),
        tile_count_(tile_count),
        scratch_bytes_(scratch_bytes) {}

  void launch(const std::vector<void*>& operands, const LaunchContext& context) const override {
    const ParallelContext workers =
        ParallelContext(context.thread_count).limit_workers(tile_count_);
    TaskQueue queue(workers, tile_count_);
    workers.run([&](int worker) {
      const Scratch<std::byte> scratch(scratch_bytes_);
      std::vector<void*> addresses;
      queue.run_items(worker, [&](Index tile, Index) {
        const auto get_slot_address = [&](std::size_t slot) {
          if (slot == operands.size()) return scratch.data();
          return static_cast<std::byte*>(operands[slot]) + tile * tile_strides_[slot];
        };
        for (const Launch& launch : tile + 1 < tile_count_ ? launches_ : last_launches_) {
          launch.resolve_operands(addresses, get_slot_address);
          launch.kernel().launch(addresses, LaunchContext{});
        }
      });
    });
  }

 private:
  std::vector<Launch> launches_, last_launches_;
  std::vector<Index> tile_strides_;
  Index tile_count_, scratch_bytes_;
};

}  // namespace fastcnn

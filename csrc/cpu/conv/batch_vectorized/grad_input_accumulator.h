// Accumulates the overlapping patches of an input gradient without data races, in a fixed order.
#pragma once

#include "conv/batch_vectorized/packer.h"

namespace fastcnn::FASTCNN_ISA {

// The worker that computes an image's first patch owns the image. A worker whose partition starts
// inside an image accumulates into a private partial image, which `merge` adds to the tensor.
class GradInputAccumulator {
 public:
  GradInputAccumulator(const Packer& packer, const Tiling& tiling, float* tensor,
                       ParallelContext context)
      : packer_(packer),
        tensor_tiling_(packer.tensor_tiling()),
        tensor_(tensor),
        tiling_(tiling),
        context_(context),
        partial_images_(has_shared_images()
                            ? (context.worker_count() - 1) * tensor_tiling_.get_image_size()
                            : 0) {}

  // Each worker must pass the tile batches of `tiling.get_worker_patches` in order.
  void add(const float* packed, Range tile_batch, int worker) const {
    const Index size = tensor_tiling_.get_image_size();
    // Clear each image just before its first use, so that it is in cache for the additions.
    const Range images = get_started_images(tile_batch, tensor_tiling_);
    std::fill_n(tensor_ + images.begin * size, images.size() * size, 0.0f);

    LaneBounds bounds = packer_.get_lane_bounds(tile_batch);
    const Range shared_patches = get_shared_patches(worker);
    if (tile_batch.begin < shared_patches.end) {
      float* const scratch = get_partial_image(worker);
      if (tile_batch.begin == shared_patches.begin) {
        for_each_run(get_rows(shared_patches),
                     [&](Index at, Index n) { std::fill_n(scratch + at, n, 0.0f); });
      }
      const Index shared_lane_count =
          std::min(tile_batch.end, shared_patches.end) - tile_batch.begin;
      const IntVec is_shared = make_prefix_mask(shared_lane_count);
      LaneBounds scratch_bounds = bounds;
      scratch_bounds.end_row &= is_shared;
      for (Index& origin : scratch_bounds.origins) origin -= get_image_index(shared_patches) * size;
      packer_.unpack_and_add(packed, scratch_bounds, scratch);
      if (shared_lane_count == tile_batch.size()) return;
      bounds.end_row &= ~is_shared;
    }
    packer_.unpack_and_add(packed, bounds, tensor_);
  }

  // Call this after all workers have finished.
  void merge() const {
    if (!has_shared_images()) return;
    context_.limit_by_work(context_.worker_count() * tensor_tiling_.get_image_size())
        .parallel_for(tensor_tiling_.rows.size, [&](Range partition) {
          for (int worker = 1; worker < context_.worker_count(); ++worker) {
            const Range shared_patches = get_shared_patches(worker);
            if (shared_patches.size() == 0) continue;
            const Range rows = get_rows(shared_patches);
            const float* const scratch = get_partial_image(worker);
            float* const image =
                tensor_ + get_image_index(shared_patches) * tensor_tiling_.get_image_size();
            for_each_run({std::max(rows.begin, partition.begin), std::min(rows.end, partition.end)},
                         [&](Index at, Index n) {
                           for (Index i = at; i < at + n; ++i) image[i] += scratch[i];
                         });
          }
        });
  }

 private:
  // The patches of `worker` in an image that another worker owns.
  Range get_shared_patches(int worker) const {
    const Range partition = tiling_.get_worker_patches(context_, worker);
    return {
        partition.begin,
        std::min(partition.end, round_up(partition.begin, tensor_tiling_.get_patches_per_image()))};
  }

  bool has_shared_images() const {
    for (int worker = 1; worker < context_.worker_count(); ++worker) {
      if (get_shared_patches(worker).size() > 0) return true;
    }
    return false;
  }

  float* get_partial_image(int worker) const {
    return &partial_images_[(worker - 1) * tensor_tiling_.get_image_size()];
  }
  Index get_image_index(Range shared_patches) const {
    return shared_patches.begin / tensor_tiling_.get_patches_per_image();
  }

  // The input rows covered by `patches`, which belong to one image.
  Range get_rows(Range patches) const {
    const AxisTiling& rows = tensor_tiling_.rows;
    const auto top = [&](Index patch) {
      return rows.get_origin(patch / tensor_tiling_.columns.count % rows.count);
    };
    return {std::max<Index>(top(patches.begin), 0),
            std::min(top(patches.end - 1) + rows.extent, rows.size)};
  }

  // Calls `body(offset, count)` for each contiguous run of an image's elements in `rows`.
  template <class Body>
  void for_each_run(Range rows, const Body& body) const {
    if (rows.size() <= 0) return;
    const Index step = tensor_tiling_.row_stride();
    for (Index plane = 0; plane < tensor_tiling_.get_plane_count(); ++plane) {
      body(plane * tensor_tiling_.channel_stride() + rows.begin * step, rows.size() * step);
    }
  }

  const Packer& packer_;
  const TensorTiling& tensor_tiling_;
  float* tensor_;
  const Tiling& tiling_;
  ParallelContext context_;
  Scratch<float> partial_images_;
};

}  // namespace fastcnn::FASTCNN_ISA

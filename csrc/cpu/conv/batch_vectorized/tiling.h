// The tiling of the batch-vectorized direct convolution ("cpu/patches").
//
// Each SIMD lane computes one *patch* of the output: a whole image, a band of rows or a rectangle.
// So vectors are full for any channel count, and pooling needs no shuffles. Patches are numbered
// image by image, and a *tile batch* is kLanes consecutive patches. A packed tile batch has one
// vector per element of a patch. A register tile covers an *output tile* of four pixels: one
// pooling window, or four consecutive pixels.
//
// A *batch-blocked* tensor has the shape [ceil(N / kLanes)][C][H][W][kLanes], so packing it needs
// no transposes. If a convolution has one, a tile batch is the same window of the images of one
// block. In the last block, the lanes past N hold finite values in activations, and zeros in
// gradients.
#pragma once

#include <functional>
#include <vector>

#include "conv/conv_shape.h"

namespace fastcnn::FASTCNN_ISA {

// The patches' windows on one axis of a tensor. All have the same extent. The last is shifted back
// instead of padded, because a padded zero gradient times an infinite input would give NaN.
struct AxisTiling {
  Index size;         // The axis length.
  Index count;        // The number of windows.
  Index extent;       // The length of each window.
  Index first, last;  // The origins of the first and last windows; negative in the padding.
  Index step;
  bool exclusive;  // Each element belongs only to the first window that covers it.

  Index get_origin(Index i) const { return std::min(first + i * step, last); }

  // The elements that window `i` reads or writes, relative to its origin.
  Range get_valid_range(Index i) const {
    const Index begin = exclusive ? first + i * step : 0;
    return {std::clamp<Index>(begin - get_origin(i), 0, extent),
            std::clamp<Index>(size - get_origin(i), 0, extent)};
  }

  bool is_single_window() const { return count == 1 && first + extent >= size; }
};

// Which of a convolution's activations, and with them their gradients, are batch-blocked.
struct Blocking {
  explicit Blocking(const Options& options)
      : input(options.flag("input_blocked")), output(options.flag("output_blocked")) {}

  bool input, output;
};

// The patches' windows on one tensor.
struct TensorTiling {
  AxisTiling rows, columns;
  Index batch_size, channels;
  bool channels_last, is_blocked;
  // The consecutive images that take a window together: kLanes if any tensor is blocked, else 1.
  Index images_per_block;

  Index get_patches_per_image() const { return rows.count * columns.count; }
  Index get_image_size() const { return channels * rows.size * columns.size; }

  // Strides are in elements.
  Index channel_stride() const { return channels_last ? 1 : rows.size * columns.size; }
  Index column_stride() const { return channels_last ? channels : 1; }
  Index row_stride() const { return columns.size * column_stride(); }
  Index get_plane_count() const { return channels_last ? 1 : channels; }

  // In memory, a window consists of equally long runs of contiguous elements.
  Index get_run_length() const {
    if (!columns.is_single_window()) return columns.extent * column_stride();
    return rows.is_single_window() ? get_image_size() : rows.extent * row_stride();
  }
  Index get_run_count() const {
    if (!columns.is_single_window()) return get_plane_count() * rows.extent;
    return rows.is_single_window() ? 1 : get_plane_count();
  }
};

// The properties of a pass that affect the fastest patch size.
struct Pass {
  bool backward;
  bool input_gradient;
  bool weight_gradient;
};

class Tiling {
 public:
  Tiling(const ConvShape& shape, Blocking blocking, Pair patch, Index thread_count);

  // Selects the patch size with the lowest estimated cost.
  static Tiling choose_fastest(const ConvShape& shape, Blocking blocking, Pass pass,
                               Index thread_count);

  Index get_patch_count() const {
    return round_up(shape.batch_size, output.images_per_block) * output.get_patches_per_image();
  }
  // Workers share out patches in multiples of this, so that each block has one owner.
  Index get_patches_per_task() const {
    return output.images_per_block == 1 ? 1 : kLanes * output.get_patches_per_image();
  }
  Range get_worker_patches(ParallelContext context, int worker) const {
    const Index unit = get_patches_per_task();
    const Range tasks = context.get_partition(get_patch_count() / unit, worker);
    return {tasks.begin * unit, tasks.end * unit};
  }
  // Per patch, before pooling.
  Index get_pixel_count() const {
    return patch.area() * shape.get_pool_size() * shape.get_pool_size();
  }
  Index get_output_tile_count() const { return ceil_div(get_pixel_count(), kOutputTileSize); }

  // The packed input has one plane of vectors per channel. An odd size avoids cache set conflicts.
  Index get_input_plane_size() const { return (input.rows.extent * input.columns.extent) | 1; }
  Index get_input_index(Index channel, Index row, Index column) const {
    return channel * get_input_plane_size() + row * input.columns.extent + column;
  }

  // Tap t of pixel p reads the packed input at `get_pixel_offsets()[p] +
  // get_tap_offsets(group)[t]`. Pixels are ordered by output tile, and the last is repeated to fill
  // its tile. Taps are in the weight's memory order.
  std::vector<Offset32> get_pixel_offsets() const;
  std::vector<Offset32> get_tap_offsets(Index group) const;

  ConvShape shape;
  Pair patch;  // In output pixels, after pooling.
  TensorTiling input, output;
  Index worker_count;

 private:
  double estimate_cycles(Pass pass) const;
};

// The fastest patch size depends on the thread count, which is known only at run time. The returned
// plan calls `make` once for each distinct thread count.
PlanPtr make_plan_per_thread_count(std::function<PlanPtr(Index thread_count)> make);

}  // namespace fastcnn::FASTCNN_ISA

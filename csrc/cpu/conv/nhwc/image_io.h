// Image input and output for the NHWC algorithms. They compute on channels-last pixels, in place
// where possible. All epilogues and their backward masks are implemented here.
#pragma once

#include "conv/batch_norm_fusion.h"
#include "conv/batch_statistics.h"
#include "conv/deferred_norm.h"
#include "conv/nhwc/layouts.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

// The size of the convolution's output before pooling, without the rows and columns it drops.
inline Pair get_unpooled_size(const ConvShape& shape) {
  return {shape.output_size.h * shape.get_pool_size(), shape.output_size.w * shape.get_pool_size()};
}

// Maps each cell of a grid to its window in an image.
struct Footprint {
  Pair step, origin, extent;

  static Footprint make_tiling(Pair cell) { return {cell, {0, 0}, cell}; }

  Region get_region(const Region& cells) const {
    const auto axis = [&](Range range, Index Pair::* a) {
      return Range{range.begin * step.*a + origin.*a,
                   (range.end - 1) * step.*a + origin.*a + extent.*a};
    };
    return {cells.image, axis(cells.rows, &Pair::h), axis(cells.columns, &Pair::w)};
  }
};

// The cells (units of work) that cover a batch, numbered in image-major, then row-major order.
struct Grid {
  Pair size;
  Index batch_size;

  Grid(Pair pixels, Pair cell, Index batch_size)
      : size{ceil_div(pixels.h, cell.h), ceil_div(pixels.w, cell.w)}, batch_size(batch_size) {}

  Index cell_count() const { return batch_size * size.area(); }

  // Splits `cells` into rectangles of at most `limit` cells, and calls `body(region, first_cell)`.
  template <class Body>
  void for_each_rectangle(Range cells, Index limit, const Body& body) const {
    for (Index cell = cells.begin; cell < cells.end;) {
      const Index row = cell / size.w % size.h, column = cell % size.w;
      const Index max_count = std::min(cells.end - cell, limit);
      const Index width = std::min(size.w - column, max_count);
      const Index height = width == size.w ? std::min(max_count / width, size.h - row) : 1;
      body(Region{cell / size.area(), {row, row + height}, {column, column + width}}, cell);
      cell += height * width;
    }
  }

  // The rows that `cells` access and earlier cells do not, numbered across the batch.
  Range get_new_rows(Range cells, const Footprint& footprint, Index height) const;
};

// The input footprint of cells of `cell` output pixels.
Footprint get_input_footprint(const ConvShape& shape, Pair cell);

// Some rows of a tensor, and those of its mask or residual.
using ImageRegions = std::array<MemoryRegion, 2>;

template <class T>
struct TensorRef {
  const T* data;
  TensorLayout layout;
};

// Reads the input, or grad_output after the backward pass of the ReLU and pooling epilogue.
class ImageReader {
 public:
  static ImageReader for_input(const ConvShape& shape, const float* x,
                               const DeferredInput& deferred);
  static ImageReader for_gradient(const ConvShape& shape, bool channels_last,
                                  const Tensors& tensors);

  Pair size() const { return {layout_.size.h * pool_, layout_.size.w * pool_}; }
  Index channels() const { return layout_.channels; }
  bool is_in_place() const {
    return layout_.channels_last && epilogue_ == Epilogue::kNone && !deferred_;
  }
  bool is_plain_nchw() const { return !layout_.channels_last && epilogue_ == Epilogue::kNone; }

  // The tensor's elements in memory order, before masking or a deferred norm.
  std::span<const float> get_elements(Index batch_size) const {
    return {data_, std::size_t(batch_size * layout_.size.area() * layout_.channels)};
  }

  // Returns a region inside the image, in place if possible and otherwise copied to `scratch`.
  Pixels<const float> get_view(const Region& region, Range channels, float* scratch) const;

  // Copies any region. Pixels outside the image and the padding lanes of each pixel are zeros.
  void gather(const Region& region, Range channels, Pixels<float> to) const;

  // The same for all channels, without a transpose. Requires `is_plain_nchw()`.
  void gather_planes(const Region& region, float* to, Index row_stride, Index channel_stride) const;

  // The gradient of a max-pool before unpooling: one value and one argmax index per window.
  TensorRef<float> get_values() const { return {data_, layout_}; }
  TensorRef<Byte> get_argmax() const { return {static_cast<const Byte*>(mask_), mask_layout_}; }

  // The parts of the data and the mask that `cells` access and earlier cells do not.
  ImageRegions get_new_regions(const Grid& grid, Range cells, const Footprint& footprint,
                               std::optional<Range> channels = {}) const;

 private:
  friend class StagedReader;

  void gather_inside(const Region& region, Range channels, Pixels<float> to) const;
  void unpool(const Region& region, Range channels, Pixels<float> to) const;

  const float* data_ = nullptr;
  const void* mask_ = nullptr;
  const DeferredInput* deferred_ = nullptr;
  TensorLayout layout_{}, mask_layout_{};
  Epilogue epilogue_ = Epilogue::kNone;
  Index pool_ = 1;
  float pool_scale_ = 1;
};

// For passes that read an image many times: transposes and masks it once, if that is needed.
class StagedReader {
 public:
  StagedReader(const ImageReader& source, Index batch_size, ParallelContext context);

  const ImageReader& source() const { return source_; }

 private:
  Scratch<float> copy_;
  ImageReader source_;
};

// Writes the output through its epilogue, or writes the input gradient.
class ImageWriter {
 public:
  // A `pixel_stride` over the channel count is for a slice of a wider channels-last tensor, with
  // no mask and no residual.
  static ImageWriter for_output(const ConvShape& shape, const NormFusion& norm,
                                const FoldedNorm& folded, const Tensors& tensors,
                                const BatchStatistics& statistics, Index pixel_stride);
  static ImageWriter for_input_gradient(const ConvShape& shape, float* dx,
                                        const DeferredInput& deferred);

  Pair size() const { return {layout_.size.h * pool_, layout_.size.w * pool_}; }

  Index pixel_stride() const { return layout_.channels; }

  // The buffer to pass to `write`: the tensor itself if there is no epilogue, otherwise `scratch`.
  Pixels<float> get_destination(const Region& region, Range channels, float* scratch) const;

  // A channel range of the tensor, viewed as a single row of pixels.
  struct Row {
    Pixels<float> pixels;
    std::optional<GemmEpilogue> epilogue;
  };

  // The row that starts at `pixel`, or nullopt unless a GEMM can store to it without `write`.
  std::optional<Row> get_row(Index pixel, Range channels) const;

  // Stores a region inside the image. It may overwrite `sums`.
  void write(const Region& region, Range channels, Pixels<float> sums) const;

  // Does a batch norm's part for pixels that were stored without `write`: it updates the statistics
  // of the following norm, or backpropagates through the preceding one.
  void finish_pixels(Pixels<float> result, Pair size, Range channels) const;

  // Returns a copy that accumulates into the sums of a task: see TaskSums.
  ImageWriter bind_task(Index task) const {
    ImageWriter writer = *this;
    writer.task_ = task;
    return writer;
  }

  // The parts of the output and the residual or deferred input that `cells` access and earlier
  // cells do not.
  ImageRegions get_new_regions(const Grid& grid, Range cells, Pair cell,
                               std::optional<Range> channels = {}) const;

 private:
  void apply_activation(const Region& region, Range channels, Pixels<const float> sums,
                        Pixels<float> to) const;
  void apply_pool(const Region& region, Range channels, Pixels<const float> sums) const;

  float* data_ = nullptr;
  std::uint8_t* mask_ = nullptr;
  const FoldedNorm* folded_ = nullptr;  // Null if there is no bias or epilogue.
  const BatchStatistics* statistics_ = nullptr;
  const DeferredInput* deferred_ = nullptr;
  Index task_ = 0;
  TensorLayout layout_{};
  Activation activation_;
  Epilogue epilogue_ = Epilogue::kNone;
  Index pool_ = 1;
  float pool_scale_ = 1;
};

// Prefetches for a block, such as its output and the next block's input, in `step_count` steps.
inline SoftwarePrefetcher make_block_prefetcher(const ImageRegions& a, const ImageRegions& b,
                                                Index step_count) {
  return {step_count, {a[0], a[1], b[0], b[1]}};
}

// Sums the masked gradient over pixels, with private totals per task.
class BiasGradient {
 public:
  // Does nothing if `result` is null.
  BiasGradient(float* result, Index filters, ParallelContext context);

  void add(Index task, Pixels<const float> gradient, Pair size, Range filters);
  void add(Index task, Index filter, float sum) {
    if (result_) totals_.get(task)[filter] += sum;
  }
  void finish() const;

  // For a backward pass without a weight gradient, which would otherwise accumulate the sums.
  static void compute_standalone(const ImageReader& gradient, Index batch_size, float* result,
                                 ParallelContext context);

 private:
  float* result_;
  Index filters_;
  TaskSums totals_;
};

}  // namespace fastcnn::FASTCNN_ISA::nhwc

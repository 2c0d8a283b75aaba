// Global average pooling, which accesses each image sequentially.
#include "pool/pool.h"

namespace fastcnn::FASTCNN_ISA::pooling {
namespace {

FASTCNN_INLINE float sum_elements(const float* x, Index size) {
  Vec sums[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    FASTCNN_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] += load(x + i + j * kLanes);
  }
  Vec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for_each_vector(size - i,
                  [&](Index j, int count) FASTCNN_INLINE_LAMBDA { sum += load(x + i + j, count); });
  return reduce_sum(sum);
}

// Adds the rows of `x` to `sums`, which is padded to whole vectors.
void add_rows(float* sums, const float* x, Index rows, Index width) {
  const auto add = [&](auto block, const float* first) FASTCNN_INLINE_LAMBDA {
    for_each_vector(width, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
      Vec sum = load(first + i, count);
      FASTCNN_UNROLL
      for (int row = 1; row < decltype(block)::value; ++row)
        sum += load(first + row * width + i, count);
      store(sums + i, load(sums + i) + sum);
    });
  };
  Index row = 0;
  for (; row + 8 <= rows; row += 8) add(std::integral_constant<int, 8>{}, x + row * width);
  for (; row < rows; ++row) add(std::integral_constant<int, 1>{}, x + row * width);
}

// Each plane is divided into segments, whose sums are reduced in a second stage. This parallelizes
// a single image, and bounds the rounding error of a large one.
class GlobalAverage final : public Plan {
 public:
  explicit GlobalAverage(const Options& options)
      : shape_(options),
        pixels_(shape_.input_size.area()),
        segment_(std::max<Index>(8192 / shape_.pixel_size, 256)),
        segments_(ceil_div(pixels_, segment_)),
        merged_pixels_(shape_.pixel_size % kLanes && shape_.pixel_size < 4 * kLanes &&
                               pixels_ >= 4 * kLanes
                           ? kLanes
                           : 1) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    context = context.limit_by_work(shape_.get_input_numel());
    shape_.backward ? backward(Buffers::from_tensors(tensors), context)
                    : forward(Buffers::from_tensors(tensors), context);
  }

 private:
  // Calls `body(plane, offset, pixels)` for each segment.
  template <class Body>
  FASTCNN_INLINE void for_each_segment(Range partition, const Body& body) const {
    Index plane = partition.begin / segments_, start = partition.begin % segments_ * segment_;
    for (Index i = partition.begin; i < partition.end; ++i) {
      body(plane, (plane * pixels_ + start) * shape_.pixel_size,
           std::min(segment_, pixels_ - start));
      start += segment_;
      if (start >= pixels_) ++plane, start = 0;
    }
  }

  // Writes the sum of the pixels of `x` / `divisor`. `workspace` holds `get_workspace_size()`
  // floats.
  FASTCNN_INLINE void sum_pixels(float* result, const float* x, Index pixels, float divisor,
                                 float* workspace) const {
    const Index pixel_size = shape_.pixel_size, merged_size = merged_pixels_ * pixel_size;
    if (pixel_size == 1) {
      *result = sum_elements(x, pixels) / divisor;
      return;
    }
    std::fill_n(workspace, get_workspace_size(), 0.0f);
    Index merged_count = 0;
    if (merged_pixels_ > 1) {
      float* merged_sums = workspace + round_up(pixel_size, kLanes);
      add_rows(merged_sums, x, pixels / merged_pixels_, merged_size);
      add_rows(workspace, merged_sums, merged_pixels_, pixel_size);
      merged_count = pixels / merged_pixels_ * merged_pixels_;
    }
    add_rows(workspace, x + merged_count * pixel_size, pixels - merged_count, pixel_size);
    for_each_overlapping_vector(pixel_size, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
      store(result + i, load(workspace + i) / divisor, count);
    });
  }

  Index get_workspace_size() const {
    return round_up(shape_.pixel_size, kLanes) +
           (merged_pixels_ > 1 ? merged_pixels_ * shape_.pixel_size : 0);
  }

  void forward(const Buffers& buffers, ParallelContext context) const {
    const Index pixel_size = shape_.pixel_size;
    const bool is_single_segment = segments_ == 1;
    const float divisor = shape_.get_full_divisor();
    const Scratch<float> partial(is_single_segment ? 0 : shape_.planes * segments_ * pixel_size);
    context.parallel_for(shape_.planes * segments_, [&](Range partition) {
      const Scratch<float> workspace(get_workspace_size());
      float* result =
          (is_single_segment ? buffers.destination : partial.data()) + partition.begin * pixel_size;
      for_each_segment(partition, [&](Index, Index offset, Index pixels) FASTCNN_INLINE_LAMBDA {
        sum_pixels(result, buffers.source + offset, pixels, is_single_segment ? divisor : 1,
                   workspace.data());
        result += pixel_size;
      });
    });
    if (is_single_segment) return;
    const Scratch<float> workspace(get_workspace_size());
    for (Index plane = 0; plane < shape_.planes; ++plane) {
      sum_pixels(buffers.destination + plane * pixel_size, &partial[plane * segments_ * pixel_size],
                 segments_, divisor, workspace.data());
    }
  }

  void backward(const Buffers& buffers, ParallelContext context) const {
    const Index pixel_size = shape_.pixel_size, merged_size = merged_pixels_ * pixel_size;
    const float divisor = shape_.get_full_divisor();
    context.parallel_for(shape_.planes * segments_, [&](Range partition) {
      const Scratch<float> pattern(merged_size);
      for_each_segment(
          partition, [&](Index plane, Index offset, Index pixels) FASTCNN_INLINE_LAMBDA {
            const float* gradient = buffers.source + plane * pixel_size;
            float* dx = buffers.destination + offset;
            if (pixel_size == 1) {
              const Vec value = splat(*gradient / divisor);
              return for_each_overlapping_vector(
                  pixels, [&](Index i, int count) { store(dx + i, value, count); });
            }
            float* repeated = pattern.data();
            for (Index copy = 0; copy < merged_size; copy += pixel_size) {
              for_each_vector(pixel_size, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
                store(repeated + copy + i, load(gradient + i, count) / divisor);
              });
            }
            for (Index done = 0; done < pixels * pixel_size; done += merged_size) {
              float* to = dx + done;
              for_each_overlapping_vector(
                  std::min(merged_size, pixels * pixel_size - done),
                  [=](Index i, int count) { store(to + i, load(repeated + i), count); });
            }
          });
    });
  }

  Shape shape_;
  Index pixels_, segment_, segments_;
  Index merged_pixels_;  // Pixels treated as one, so that few channels fill whole vectors.
};

}  // namespace
}  // namespace fastcnn::FASTCNN_ISA::pooling

namespace fastcnn::FASTCNN_ISA {

PlanPtr pool_global(const Options& options) {
  return std::make_unique<pooling::GlobalAverage>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

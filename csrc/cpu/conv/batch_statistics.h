// Computes each output channel's mean and variance while the convolution's output is in cache.
#pragma once

#include "conv/pixels.h"
#include "runtime/task_queue.h"

namespace fastcnn::FASTCNN_ISA {

class BatchStatistics {
 public:
  // `stats` is the batch norm's statistics tensor. If it is null, nothing is computed.
  BatchStatistics(float* stats, Index channels, ParallelContext context)
      : stats_(stats),
        channels_(channels),
        stride_(round_up(channels, 16) + 16),
        totals_(context, stats ? kArrayCount * stride_ : 0) {}

  explicit operator bool() const { return stats_ != nullptr; }

  // `pixels` points at the first of `channels`.
  void add(Index task, Pixels<const float> pixels, Pair size, Range channels) const {
    double* const totals = totals_.get(task) + channels.begin;
    if (pixels.row_stride == size.w * pixels.pixel_stride) size = {1, size.area()};
    for_each_pixel_chunk(size, kMaxPixels, [&](Pair origin, Pair chunk) FASTCNN_INLINE_LAMBDA {
      for_each_vector(channels.size(), [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        add_vector(split_totals(totals + i), pixels.from(origin.h, origin.w).from_channel(i), chunk,
                   count);
      });
    });
  }

  void finish() const {
    if (!stats_) return;
    const RunningTotals merged = split_totals(totals_.get(0));
    totals_.for_each_other([&](double* totals) {
      const RunningTotals other = split_totals(totals);
#pragma omp simd
      for (Index c = 0; c < channels_; ++c)
        merged.merge(c, other.count[c], other.mean[c], other.squares[c]);
    });
    for (Index c = 0; c < channels_; ++c) {
      stats_[c] = static_cast<float>(merged.mean[c]);
      const double variance = merged.squares[c] / merged.count[c];
      stats_[2 * channels_ + c] = static_cast<float>(variance < 0 ? 0 : variance);
    }
  }

 private:
  static constexpr int kArrayCount = 3;
  static constexpr int kAccumulatorCount = 4;  // Hides the latency of an addition.
  static constexpr Index kMaxPixels = 128;     // Per float32 partial sum.

  // Per channel: the element count, the mean, and the sum of squared deviations from the mean.
  struct RunningTotals {
    double *count, *mean, *squares;

    FASTCNN_INLINE void merge(Index c, double other_count, double other_mean,
                              double other_squares) const {
      const double delta = other_mean - mean[c],
                   fraction = other_count / std::max(count[c] + other_count, 1.0);
      mean[c] += delta * fraction;
      squares[c] += other_squares + delta * delta * count[c] * fraction;
      count[c] += other_count;
    }
  };

  RunningTotals split_totals(double* first) const {
    return {first, first + stride_, first + 2 * stride_};
  }

  // Sums the deviations from a pivot, the mean of four sampled pixels. This limits cancellation,
  // and is exact for a constant channel.
  static FASTCNN_INLINE void add_vector(RunningTotals totals, Pixels<const float> block, Pair size,
                                        int count) {
    const Index height = size.h, width = size.w;
    const auto load_pixel = [&](Index row, Index column) FASTCNN_INLINE_LAMBDA {
      return load(block.at(row, column), count);
    };
    const Vec first = load_pixel(height / 4, width / 8);
    const Vec pivot = first + 0.25f * ((load_pixel(height / 2, width * 3 / 8) - first) +
                                       (load_pixel(height * 3 / 4, width * 5 / 8) - first) +
                                       (load_pixel(height / 3, width * 7 / 8) - first));
    Vec sums[kAccumulatorCount] = {}, squares[kAccumulatorCount] = {};
    const auto accumulate = [&](int index, Vec value) FASTCNN_INLINE_LAMBDA {
      const Vec deviation = value - pivot;
      sums[index] += deviation;
      squares[index] += deviation * deviation;
    };
    for (Index row = 0; row < height; ++row) {
      Index column = 0;
      for (; column + kAccumulatorCount <= width; column += kAccumulatorCount) {
        FASTCNN_UNROLL
        for (int i = 0; i < kAccumulatorCount; ++i) accumulate(i, load_pixel(row, column + i));
      }
      for (; column < width; ++column) accumulate(0, load_pixel(row, column));
    }

    float pivots[kLanes], sum[kLanes], square[kLanes];
    store(pivots, pivot);
    store(sum, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    store(square, (squares[0] + squares[1]) + (squares[2] + squares[3]));
    const double pixels = height * width, inverse_count = 1 / pixels;
#pragma omp simd
    for (int c = 0; c < count; ++c) {
      const double mean_offset = sum[c] * inverse_count;
      totals.merge(c, pixels, pivots[c] + mean_offset, square[c] - sum[c] * mean_offset);
    }
  }

  float* stats_;
  Index channels_, stride_;
  TaskSums totals_;
};

}  // namespace fastcnn::FASTCNN_ISA

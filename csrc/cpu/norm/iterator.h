// Parallel iteration over the tensors of a batch norm, a group norm or a scale.
//
// A *pass* is a function of (coefficients, offset, count). It is called for each vector, with the
// coefficients of its lanes' channels. `ChannelIterator::sum` reduces its results per channel.
#pragma once

#include <numeric>

#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA::norm {

struct Coefficients {
  Vec mean, scale, bias;
  // The gradient through the statistics is proportional to grad_mean + (x - mean) * grad_slope.
  Vec grad_mean, grad_slope;

  // Forward and backward must round identically, so that they agree on a ReLU's mask.
  FASTCNN_INLINE Vec normalize(Vec x) const { return (x - mean) * scale + bias; }
};

// The per-channel coefficients, in arrays of `stride` floats.
struct CoefficientTable {
  static constexpr int kArrayCount = 5;

  float* mean;
  Index stride;

  float* scale() const { return mean + stride; }
  float* bias() const { return mean + 2 * stride; }
  float* grad_mean() const { return mean + 3 * stride; }
  float* grad_slope() const { return mean + 4 * stride; }

  // Per-channel arrays, each of which may be null.
  struct Source {
    const float *mean, *invstd, *weight, *bias;
  };
  __attribute__((noinline)) void fill(Range channels, const Source& source) const {
    for_each_vector(channels.size(), [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
      const Index c = channels.begin + i;
      const auto read = [&](const float* from, float default_value) FASTCNN_INLINE_LAMBDA {
        return from ? load(from + c, count) : splat(default_value);
      };
      store(mean + c, read(source.mean, 0), count);
      store(scale() + c, read(source.weight, 1) * read(source.invstd, 1), count);
      // Adding -0.0 preserves the sign of zero.
      store(bias() + c, read(source.bias, -0.0f), count);
    });
  }

  // After inlining, a pass loads only the coefficients that it uses.
  template <class Read>
  FASTCNN_INLINE Coefficients at(Index i, const Read& read) const {
    return {read(mean + i), read(scale() + i), read(bias() + i), read(grad_mean() + i),
            read(grad_slope() + i)};
  }
};

struct SumPair {
  Vec first{}, second{};

  FASTCNN_INLINE SumPair operator+(SumPair other) const {
    return {first + other.first, second + other.second};
  }

  FASTCNN_INLINE SumPair mask_lanes(int count) const {
    if (is_known_full(count)) return *this;
    const IntVec mask = make_prefix_mask(count);
    return {select(mask, first, Vec{}), select(mask, second, Vec{})};
  }
};

struct DoubleSumPair {
  double first, second;

  void operator+=(DoubleSumPair other) { first += other.first, second += other.second; }
};

// Views a batch as rows, which are the threads' units of work.
//
// In NCHW, a row is one segment of each plane of an image, and a vector has a single channel. In
// channels-last, a row is `width` floats of whole pixels, and a vector's lanes are channels.
struct Layout {
  // The number of float32 additions per lane before the sum is flushed to a double.
  static constexpr Index kTermsPerFlush = 64;
  // Enough independent sums to hide the latency of accumulating in memory.
  static constexpr Index kMinRowWidth = 8 * kLanes;

  Index channels, pixels, size;
  bool is_nchw;
  Index width;         // Of a segment (NCHW) or a row (channels-last).
  Index segments = 1;  // Per plane.
  Index rows;

  Layout(Index batch_size, Index channel_count, Index pixel_count, bool channels_last)
      : channels(channel_count), pixels(pixel_count), size(batch_size * channels * pixels) {
    is_nchw = channels == 1 || (pixels > 1 && !channels_last);
    if (channels == 1) pixels = size;
    if (is_nchw) {
      width = round_up(ceil_div(pixels, ceil_div(pixels, 2 * kTermsPerFlush * kLanes)), kLanes);
      segments = ceil_div(pixels, width);
      rows = get_channel_size() / pixels * segments;
    } else {
      // With few channels, a row holds enough pixels to fill whole vectors.
      const Index period = channels < kMinRowWidth ? std::lcm(channels, kLanes) : channels;
      width = round_up(kMinRowWidth, period);
      rows = ceil_div(size, width);
    }
  }

  // Reads the options "channels", "input_size" and "channels_last". Without `has_channels`, all
  // elements are in one channel.
  static Layout from_options(const Options& options, Index batch_size, bool has_channels = true) {
    const Index channels = options.integer("channels"), pixels = options.pair("input_size").area();
    return {batch_size, has_channels ? channels : 1, has_channels ? pixels : channels * pixels,
            options.flag("channels_last")};
  }

  // The number of elements per channel.
  Index get_channel_size() const { return size / channels; }
  Index channel_stride() const { return is_nchw ? pixels : 1; }
  Index get_offset_in_channel(Index i) const {
    return is_nchw ? i / pixels * channels * pixels + i % pixels : i * channels;
  }

  // The extra cache line avoids cache set conflicts between the arrays.
  Index get_table_stride() const { return round_up(is_nchw ? channels : width, 16) + 16; }
};

// Runs passes over a range of channels, with the workers of a ParallelContext.
class ChannelIterator {
 public:
  ChannelIterator(const Layout& layout, Range channels, CoefficientTable table,
                  ParallelContext context)
      : channels(channels),
        table(table),
        layout_(layout),
        context_(context.limit_workers(layout.rows)) {}

  const Range channels;
  const CoefficientTable table;

  // Sets `totals[i]` to the sum of the pass's results over channel `channels.begin + i`.
  template <class Pass>
  void sum(const Pass& pass, DoubleSumPair* totals) const {
    replicate_table();
    const Index count = channels.size();
    const Scratch<DoubleSumPair> partial_sums(context_.worker_count() * count);
    context_.run([&](int worker) {
      const Range rows = context_.get_partition(layout_.rows, worker);
      DoubleSumPair* worker_sums = &partial_sums[worker * count];
      std::fill_n(worker_sums, count, DoubleSumPair{});
      layout_.is_nchw ? sum_planes(pass, rows, worker_sums) : sum_pixels(pass, rows, worker_sums);
    });
    std::copy_n(partial_sums.data(), count, totals);
    for (int worker = 1; worker < context_.worker_count(); ++worker) {
      for (Index i = 0; i < count; ++i) totals[i] += partial_sums[worker * count + i];
    }
  }

  // Visits blocks from the end of each partition, which a preceding `sum` or layer left in cache.
  // Within a block it iterates forwards, for the hardware prefetchers.
  template <class Pass>
  void map(const Pass& pass) const {
    constexpr Index kBlockFloats = 1 << 13;
    replicate_table();
    const Index step =
        ceil_div(kBlockFloats, layout_.width * (layout_.is_nchw ? channels.size() : 1));
    context_.parallel_for(layout_.rows, [&](Range partition) {
      for (Index end = partition.end; end > partition.begin; end -= step) {
        const Range rows{std::max(end - step, partition.begin), end};
        layout_.is_nchw ? map_planes(pass, rows) : map_pixels(pass, rows);
      }
    });
  }

 private:
  __attribute__((noinline)) void replicate_table() const {
    if (layout_.is_nchw) return;
    for (int array = 0; array < CoefficientTable::kArrayCount; ++array) {
      float* values = table.mean + array * table.stride;
      for (Index done = layout_.channels; done < layout_.width; done *= 2) {
        std::copy_n(values, std::min(done, layout_.width - done), values + done);
      }
    }
  }

  // The loops below copy their state to locals, because any store could alias a reference.

  // Calls `body(i, coefficients, offset, size)` for each segment of channel `channels.begin + i`.
  template <class Body>
  FASTCNN_INLINE void for_each_segment(Range rows, const Body& body) const {
    const Layout layout = layout_;
    const CoefficientTable table = this->table;
    const Range channels = this->channels;
    Index image = rows.begin / layout.segments, pixel = rows.begin % layout.segments * layout.width;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index size = std::min(layout.width, layout.pixels - pixel);
      for (Index c = channels.begin; c < channels.end; ++c) {
        const auto read = [](const float* from) FASTCNN_INLINE_LAMBDA { return splat(*from); };
        body(c - channels.begin, table.at(c, read),
             (image * layout.channels + c) * layout.pixels + pixel, size);
      }
      pixel += size;
      if (pixel == layout.pixels) pixel = 0, ++image;
    }
  }

  // Calls `body(column, coefficients, offset, count)` for each vector of channels-last rows.
  template <class Body>
  FASTCNN_INLINE void for_each_row_vector(Range rows, const Body& body) const {
    const Index width = layout_.width, size = layout_.size;
    const CoefficientTable table = this->table;
    for (Index start = rows.begin * width; start < rows.end * width; start += width) {
      for_each_vector(std::min(width, size - start), [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        const auto read = [&](const float* from)
                              FASTCNN_INLINE_LAMBDA { return load(from, count); };
        body(i, table.at(i, read), start + i, count);
      });
    }
  }

  template <class Pass>
  void map_planes(const Pass& shared_pass, Range rows) const {
    const Pass pass = shared_pass;
    for_each_segment(
        rows, [&](Index, Coefficients k, Index start, Index size) FASTCNN_INLINE_LAMBDA {
          for_each_vector(
              size, [&](Index i, int count) FASTCNN_INLINE_LAMBDA { pass(k, start + i, count); });
        });
  }

  template <class Pass>
  void map_pixels(const Pass& shared_pass, Range rows) const {
    const Pass pass = shared_pass;
    for_each_row_vector(rows, [&](Index, Coefficients k, Index offset, int count)
                                  FASTCNN_INLINE_LAMBDA { pass(k, offset, count); });
  }

  template <class Pass>
  void sum_planes(const Pass& shared_pass, Range rows, DoubleSumPair* totals) const {
    const Pass pass = shared_pass;
    const Scratch<SumPair> scratch(channels.size());
    SumPair* const sums = scratch.data();
    const Index step = ceil_div(Layout::kTermsPerFlush * kLanes, layout_.width);
    for (Index row = rows.begin; row < rows.end; row += step) {
      std::fill_n(sums, channels.size(), SumPair{});
      const Range block{row, std::min(row + step, rows.end)};
      for_each_segment(
          block, [&](Index c, Coefficients k, Index start, Index size) FASTCNN_INLINE_LAMBDA {
            SumPair even, odd;  // Two accumulators hide the latency of an addition.
            const Index end = start + size;
            for (; start + 2 * kLanes <= end; start += 2 * kLanes) {
              even = even + pass(k, start, kLanes);
              odd = odd + pass(k, start + kLanes, kLanes);
            }
            for_each_vector(end - start, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
              even = even + pass(k, start + i, count).mask_lanes(count);
            });
            sums[c] = sums[c] + (even + odd);
          });
      for (Index c = 0; c < channels.size(); ++c) {
        totals[c].first += reduce_sum(sums[c].first);
        totals[c].second += reduce_sum(sums[c].second);
      }
    }
  }

  template <class Pass>
  void sum_pixels(const Pass& shared_pass, Range rows, DoubleSumPair* totals) const {
    const Pass pass = shared_pass;
    const Index vectors = ceil_div(layout_.width, kLanes);
    const Scratch<SumPair> scratch(vectors);
    const Scratch<double> double_sums(2 * vectors * kLanes);
    SumPair* const sums = scratch.data();
    std::fill_n(double_sums.data(), 2 * vectors * kLanes, 0.0);
    for (Index row = rows.begin; row < rows.end; row += Layout::kTermsPerFlush) {
      std::fill_n(sums, vectors, SumPair{});
      const Range block{row, std::min(row + Layout::kTermsPerFlush, rows.end)};
      for_each_row_vector(block, [&](std::size_t column, Coefficients k, Index offset,
                                     int count) FASTCNN_INLINE_LAMBDA {
        sums[column / kLanes] = sums[column / kLanes] + pass(k, offset, count).mask_lanes(count);
      });
      flush(reinterpret_cast<const float*>(sums), double_sums.data(), 2 * vectors * kLanes);
    }
    add_columns(double_sums.data(), totals);
  }

  static void flush(const float* __restrict sums, double* __restrict double_sums, Index size) {
    for (Index i = 0; i < size; ++i) double_sums[i] += sums[i];
  }

  // `double_sums` has the element order of an array of SumPair.
  __attribute__((noinline)) void add_columns(const double* double_sums,
                                             DoubleSumPair* totals) const {
    const std::size_t width = layout_.width, count = layout_.channels;
    for (std::size_t column = 0, c = 0; column < width; ++column, c = c + 1 < count ? c + 1 : 0) {
      const double* lane = double_sums + column / kLanes * 2 * kLanes + column % kLanes;
      totals[c].first += lane[0];
      totals[c].second += lane[kLanes];
    }
  }

  const Layout& layout_;
  ParallelContext context_;
};

// Calls `body(ChannelIterator)` for blocks that cover all channels. If the layout allows it, each
// block runs on one thread and is small enough to stay in its cache for a second pass.
template <class Body>
void for_each_channel_block(const Layout& layout, bool two_passes, ParallelContext context,
                            const Body& body) {
  const Scratch<float> memory(CoefficientTable::kArrayCount * layout.get_table_stride());
  const CoefficientTable table{memory.data(), layout.get_table_stride()};
  context = context.limit_by_work(layout.size * (two_passes ? 2 : 1));
  const auto is_balanced = [&](Index count) {
    return context.get_balanced_split_count(count) == 1;
  };
  const bool by_channels = (is_balanced(layout.channels) || layout.channels > layout.rows) &&
                           (two_passes || !is_balanced(layout.rows));
  if (!layout.is_nchw || !by_channels) {
    return body(ChannelIterator(layout, {0, layout.channels}, table, context));
  }
  // Group small planes, so that reads are contiguous for 1 to 4 KiB and a block's setup cost is
  // amortized.
  constexpr Index kCachedFloats = 1 << 15;
  const Index run =
      std::clamp<Index>(kCachedFloats * layout.pixels / layout.get_channel_size(), 256, 1024);
  const Index min_channels =
      std::max(ceil_div(run, layout.pixels), kCachedFloats / 2 / layout.get_channel_size());
  const Index step = two_passes ? min_channels : layout.channels;
  context.parallel_for(layout.channels, [&](Range partition) {
    for (Index c = partition.begin; c < partition.end; c += step) {
      body(ChannelIterator(layout, {c, std::min(c + step, partition.end)}, table,
                           ParallelContext(1)));
    }
  });
}

// As `for_each_channel_block`, for a batch whose images each have `layout` and coefficients of
// their own. Calls `body(image, ChannelIterator)`, and keeps each `group_size` channels in one
// block.
template <class Body>
void for_each_image_block(const Layout& layout, Index batch_size, Index group_size,
                          ParallelContext context, const Body& body) {
  constexpr Index kBlockFloats = 1 << 13;
  const Index unit_channels = layout.is_nchw ? group_size : layout.channels;
  const Index image_units = layout.channels / unit_channels, unit_count = batch_size * image_units;
  const auto run_units = [&](Range units, Index step,
                             ParallelContext block_context) __attribute__((noinline)) {
    const Scratch<float> memory(CoefficientTable::kArrayCount * layout.get_table_stride());
    const CoefficientTable table{memory.data(), layout.get_table_stride()};
    for (Index unit = units.begin, count; unit < units.end; unit += count) {
      const Index first = unit % image_units;
      count = std::min({step, image_units - first, units.end - unit});
      const Range channels{first * unit_channels, (first + count) * unit_channels};
      body(unit / image_units, ChannelIterator(layout, channels, table, block_context));
    }
  };
  // Threads take whole units, unless sharing each image keeps clearly more of them busy.
  context = context.limit_by_work(batch_size * layout.size);
  const ParallelContext image_context =
      context.limit_by_work(layout.size).limit_workers(layout.rows);
  const Index rounds = ceil_div(unit_count, context.worker_count());
  if (4 * unit_count < 3 * rounds * image_context.worker_count()) {
    return run_units({0, unit_count}, image_units, image_context);
  }
  const Index step = ceil_div(kBlockFloats, unit_channels * layout.pixels);
  context.parallel_for(unit_count,
                       [&](Range units) { run_units(units, step, ParallelContext(1)); });
}

}  // namespace fastcnn::FASTCNN_ISA::norm

// Partitions a depthwise convolution into bands of rows, and distributes them among threads.
#pragma once

#include <vector>

#include "conv/conv_shape.h"
#include "conv/deferred_norm.h"
#include "conv/depthwise/groups.h"
#include "conv/depthwise/row_cache.h"
#include "conv/depthwise/row_microkernels.h"

namespace fastcnn::FASTCNN_ISA::depthwise {

inline std::unique_ptr<Microkernels> make_microkernels(const Axis& rows, const Axis& columns,
                                                       Index channels) {
  if (RowMicrokernels::is_supported(rows, columns))
    return std::make_unique<RowMicrokernels>(columns);
  std::unique_ptr<Microkernels> microkernels;
  unroll<6>([&](auto variant) {
    constexpr int kSize = 3 + variant / 2 * 2, kStride = 1 + variant % 2;
    const auto matches = [](const Axis& axis) {
      return axis.kernel == kSize && axis.stride == kStride && axis.dilation == 1;
    };
    if (matches(rows) && matches(columns)) {
      microkernels =
          std::make_unique<SlidingWindowMicrokernels<kSize, kStride>>(rows, columns, channels);
    }
  });
  return microkernels ? std::move(microkernels)
                      : std::make_unique<GenericMicrokernels>(rows, columns);
}

// Row ranges of the input, the unpooled output and the output. An image's bands partition each.
struct Band {
  Range input, conv_output, output;
};

class DepthwisePlan : public Plan {
 protected:
  // `in_place` is true if the pass needs no transposed copy of grad_output or the output.
  DepthwisePlan(const ConvShape& shape, bool in_place, std::optional<Activation> input_activation)
      : shape_(shape),
        input_activation_(input_activation),
        rows_(make_axis(shape, &Pair::h)),
        columns_(make_axis(shape, &Pair::w)),
        input_{shape.in_channels, shape.input_size, shape.input_channels_last},
        output_{shape.in_channels, shape.output_size, shape.output_channels_last},
        weights_(shape.in_channels, get_group_width(), shape.kernel_size.area(),
                 shape.weight_channels_last),
        microkernels_(make_microkernels(rows_, columns_, shape.in_channels)),
        in_place_(in_place && input_.supports_in_place()) {
    partition_bands();
  }

  Index get_vector_count() const { return input_.get_vector_count(); }
  Index get_group_width() const { return shape_.in_channels / shape_.groups; }

  // `member` selects the tensor, and `get_rows(band)` returns the rows that a band accesses.
  template <class GetRows>
  BandExtent get_band_extent(Range Band::* member, const GetRows& get_rows) const {
    BandExtent extent{(bands_[0].*member).size(), 0};
    for (const Band& band : bands_)
      extent.max_rows = std::max(extent.max_rows, get_rows(band).size());
    return extent;
  }
  BandExtent get_band_extent(Range Band::* member) const {
    return get_band_extent(member, [member](const Band& band) { return band.*member; });
  }

  GroupMicrokernels make_group_microkernels(Index pixels) const {
    return {*microkernels_, columns_, get_group_width(), shape_.kernel_size.area(), pixels};
  }

  ParallelContext limit_context(ParallelContext context) const {
    const Index pixels =
        shape_.input_size.area() + rows_.output * columns_.output * shape_.get_filter_size() / 8;
    return context.limit_by_work(shape_.batch_size * shape_.in_channels * pixels)
        .limit_workers(shape_.batch_size * std::ssize(bands_) * get_full_vector_count());
  }

  // An item is one band of a chunk of the channels. This returns the number of chunks.
  Index count_chunks(const ParallelContext& context) const {
    constexpr Index kItemsPerWorker = 8;  // Enough to balance the load.
    const Index min_chunks = ceil_div((context.worker_count() - 1) * kItemsPerWorker + 1,
                                      shape_.batch_size * std::ssize(bands_));
    return in_place_ ? std::min(min_chunks, get_full_vector_count()) : get_full_vector_count();
  }

  Index count_items(const ParallelContext& context) const {
    return shape_.batch_size * count_chunks(context) * std::ssize(bands_);
  }

  // Calls `body(slice, band)` for `items`, in memory order: channels are the inner loop for
  // in-place access, and bands otherwise.
  template <class Body>
  void for_each_band(const ParallelContext& context, Range items, const Body& body) const {
    const Index bands = std::ssize(bands_), full_vectors = get_full_vector_count();
    const Index chunks = count_chunks(context);
    for (Index item = items.begin; item < items.end; ++item) {
      const Index image = item / (chunks * bands), rest = item % (chunks * bands);
      const Index chunk = in_place_ ? rest % chunks : rest / bands;
      const Band& band = bands_[in_place_ ? rest / chunks : rest % bands];
      // A shifted last vector must run on the same worker as the vector that it overlaps.
      const Index end =
          chunk + 1 == chunks ? get_vector_count() : full_vectors * (chunk + 1) / chunks;
      for (Index vector = full_vectors * chunk / chunks; vector < end; ++vector) {
        body(Slice{image, vector}, band);
      }
    }
  }

  RowCache make_row_cache(bool is_used, BandExtent extent, Index width) const {
    // `max_rows` is 0 if every window lies in the padding, but each band still reads the cache.
    const Index max_rows = is_used ? std::max<Index>(extent.max_rows, 1) : 0;
    return {max_rows, width, bands_.size() == 1 ? 1 : get_vector_count()};
  }

  // Returns `rows` of the input. If that is deferred, they are computed in `cache`.
  View read_input(const LayoutAdapter<float>& x, const DeferredInput& deferred, Slice slice,
                  Range rows, RowCache& cache) const {
    const View source = x.read(slice, rows);
    if (!deferred) return source;
    return cache.read(source, slice, rows, [&](Pixels<const float> z, Pair size, Pixels<float> to) {
      deferred.apply(z, size, input_.get_channels(slice.vector), to);
    });
  }

  ConvShape shape_;
  std::optional<Activation> input_activation_;  // If the input is deferred.
  Axis rows_, columns_;
  TensorLayout input_, output_;
  GroupWeights weights_;

 private:
  // L2 must hold the current and the prefetched band of each tensor.
  static constexpr Index kBandsInL2 = 10;
  static constexpr Index kMinBandPixels = 32;  // Amortizes a microkernel's call.

  static Axis make_axis(const ConvShape& shape, Index Pair::* along) {
    Axis axis{.input = shape.input_size.*along,
              .output = 0,
              .kernel = shape.kernel_size.*along,
              .stride = shape.stride.*along,
              .padding = shape.padding.*along,
              .dilation = shape.dilation.*along};
    axis.output =
        (axis.input + axis.padding - 1 - axis.get_input_index(0, axis.kernel - 1)) / axis.stride +
        1;
    return axis;
  }

  Index get_full_vector_count() const { return std::max<Index>(shape_.in_channels / kLanes, 1); }

  void partition_bands() {
    const Index pool = shape_.get_pool_size(), height = shape_.output_size.h;
    const Index pixel_bytes = sizeof(float) * (in_place_ ? shape_.in_channels : kLanes);
    const Index row_bytes = pool * rows_.stride * shape_.input_size.w * pixel_bytes;
    const Index min_rows = ceil_div(kMinBandPixels, pool * columns_.output);
    const Index count =
        ceil_div(height, std::max(get_l2_bytes() / kBandsInL2 / row_bytes, min_rows));
    const Index step = ceil_div(height, count);
    for (Index first = 0; first < height; first += step) {
      const Range output{first, std::min(first + step, height)};
      // The last band includes the rows that pooling or the stride drops.
      const bool last = output.end == height;
      const Range conv_output{first * pool, last ? rows_.output : output.end * pool};
      const Range input{conv_output.begin * rows_.stride,
                        last ? rows_.input : conv_output.end * rows_.stride};
      bands_.push_back({Axis::clamp_range(input, rows_.input), conv_output, output});
    }
  }

  std::unique_ptr<Microkernels> microkernels_;
  bool in_place_;
  std::vector<Band> bands_;
};

}  // namespace fastcnn::FASTCNN_ISA::depthwise

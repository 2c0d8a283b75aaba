// Iteration over a layer norm's tensors, one cache-sized tile of pixels at a time.
//
// A tile is a matrix with contiguous rows: a row is a pixel in channels-last, and a channel in
// NCHW. A *pass* is a function of (PixelTerms, ChannelTerms, offset, count), called for each
// vector.
#pragma once

#include "norm/iterator.h"

namespace fastcnn::FASTCNN_ISA::norm {

struct PixelTerms {
  Vec mean, invstd;
  Vec grad_mean,
      grad_slope;  // The gradient through the statistics is grad_mean + x_hat * grad_slope.

  FASTCNN_INLINE Vec standardize(Vec x) const { return (x - mean) * invstd; }
};

struct ChannelTerms {
  Vec weight, bias;
};

// What a pass adds to the sums of its pixels and of its channels.
struct TileSums {
  SumPair pixel, channel;
};

// One worker's terms and sums for the pixels of the current tile.
struct PixelArrays {
  static constexpr Index kCapacity = 256;

  alignas(64) float mean[kCapacity], invstd[kCapacity], grad_mean[kCapacity], grad_slope[kCapacity];
  alignas(64) float first_sum[kCapacity], second_sum[kCapacity];
};

// One worker's terms and sums for the channels, each padded to whole vectors.
class ChannelArrays {
 public:
  // `weight` and `bias` may be null.
  ChannelArrays(Index count, const float* weight, const float* bias)
      : stride_(round_up(count, 16) + 16), memory_(4 * stride_) {
    std::fill_n(memory_.data(), 4 * stride_, 0.0f);
    weight ? std::copy_n(weight, count, this->weight()) : std::fill_n(this->weight(), count, 1.0f);
    if (bias) std::copy_n(bias, count, this->bias());
  }

  float* weight() const { return memory_.data(); }
  float* bias() const { return memory_.data() + stride_; }
  float* first_sum() const { return memory_.data() + 2 * stride_; }
  float* second_sum() const { return memory_.data() + 3 * stride_; }

 private:
  Index stride_;
  Scratch<float> memory_;
};

template <bool kChannelsLast>
struct PixelTile {
  Range pixels;  // Counted over the whole batch.
  Index offset, row_count, column_count, row_stride;
  PixelArrays& pixel_arrays;
  const ChannelArrays& channel_arrays;

  // Calls `body(offset, size)` for each contiguous run of the tile's elements.
  template <class Body>
  void for_each_run(const Body& body) const {
    if (kChannelsLast) return body(offset, row_count * column_count);
    for (Index row = 0; row < row_count; ++row) body(offset + row * row_stride, column_count);
  }

  template <class Pass>
  void map(const Pass& pass) const {
    iterate<false, false>([pass](auto... arguments) FASTCNN_INLINE_LAMBDA {
      pass(arguments...);
      return TileSums{};
    });
  }

  // Sets the pixels' sums and, with kSumsChannels, adds to the channels' sums.
  template <bool kSumsChannels, class Pass>
  void sum(const Pass& pass) const {
    std::fill_n(pixel_arrays.first_sum, round_up(pixels.size(), kLanes), 0.0f);
    std::fill_n(pixel_arrays.second_sum, round_up(pixels.size(), kLanes), 0.0f);
    iterate<true, kSumsChannels>(pass);
  }

 private:
  // It copies its state to locals, because any store could alias a reference.
  template <bool kSumsPixels, bool kSumsChannels, class Pass>
  void iterate(const Pass& shared_pass) const {
    constexpr bool kSumsRows = kChannelsLast ? kSumsPixels : kSumsChannels;
    constexpr bool kSumsColumns = kChannelsLast ? kSumsChannels : kSumsPixels;
    const Pass pass = shared_pass;
    const PixelTile tile = *this;
    PixelArrays& arrays = pixel_arrays;
    const float *weight = channel_arrays.weight(), *bias = channel_arrays.bias();
    const std::array<float*, 2> pixel_sums{arrays.first_sum, arrays.second_sum};
    const std::array<float*, 2> channel_sums{channel_arrays.first_sum(),
                                             channel_arrays.second_sum()};
    const auto row_sums = kChannelsLast ? pixel_sums : channel_sums;
    const auto column_sums = kChannelsLast ? channel_sums : pixel_sums;
    const auto read = [](const float* from, bool is_row)
                          FASTCNN_INLINE_LAMBDA { return is_row ? splat(*from) : load(from); };
    const auto read_pixel = [&](Index i) FASTCNN_INLINE_LAMBDA {
      return PixelTerms{
          read(arrays.mean + i, kChannelsLast), read(arrays.invstd + i, kChannelsLast),
          read(arrays.grad_mean + i, kChannelsLast), read(arrays.grad_slope + i, kChannelsLast)};
    };
    const auto read_channel = [&](Index i) FASTCNN_INLINE_LAMBDA {
      return ChannelTerms{read(weight + i, !kChannelsLast), read(bias + i, !kChannelsLast)};
    };

    for (Index row = 0; row < tile.row_count; ++row) {
      const PixelTerms row_pixel = kChannelsLast ? read_pixel(row) : PixelTerms{};
      const ChannelTerms row_channel = kChannelsLast ? ChannelTerms{} : read_channel(row);
      const Index start = tile.offset + row * tile.row_stride;
      SumPair row_sum;
      for_each_vector(tile.column_count, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        const TileSums terms = kChannelsLast ? pass(row_pixel, read_channel(i), start + i, count)
                                             : pass(read_pixel(i), row_channel, start + i, count);
        row_sum = row_sum + (kChannelsLast ? terms.pixel : terms.channel).mask_lanes(count);
        if constexpr (kSumsColumns) {
          const SumPair column = kChannelsLast ? terms.channel : terms.pixel;
          store(column_sums[0] + i, load(column_sums[0] + i) + column.first);
          store(column_sums[1] + i, load(column_sums[1] + i) + column.second);
        }
      });
      if constexpr (kSumsRows) {
        row_sums[0][row] += reduce_sum(row_sum.first);
        row_sums[1][row] += reduce_sum(row_sum.second);
      }
    }
  }
};

// Divides a batch's pixels into tiles.
struct PixelTiling {
  Index channels, image_pixels, pixel_count;
  bool channels_last;

  explicit PixelTiling(const Options& options)
      : channels(options.integer("channels")),
        image_pixels(options.pair("input_size").area()),
        pixel_count(options.integer("batch_size") * image_pixels),
        channels_last(image_pixels == 1 || (channels > 1 && options.flag("channels_last"))) {}

  // Calls `body(PixelTile)` for tiles that cover `pixels`.
  template <class Body>
  void for_each_tile(Range pixels, const ChannelArrays& channel_arrays, const Body& body) const {
    // In channels-last a tile stays in L1. In NCHW, its rows must be long enough to prefetch.
    constexpr Index kL1Floats = 1 << 11, kL2Floats = 1 << 15, kCapacity = PixelArrays::kCapacity;
    const Index step = channels_last
                           ? std::clamp<Index>(kL1Floats / channels, 4, 64)
                           : std::clamp<Index>(round_up(kL2Floats / channels, 16), 64, kCapacity);
    PixelArrays arrays{};
    for (Index begin = pixels.begin, size; begin < pixels.end; begin += size) {
      size = std::min(step, pixels.end - begin);
      if (channels_last) {
        body(PixelTile<true>{{begin, begin + size},
                             begin * channels,
                             size,
                             channels,
                             channels,
                             arrays,
                             channel_arrays});
        continue;
      }
      const Index pixel = begin % image_pixels;
      size = std::min(size, image_pixels - pixel);
      body(PixelTile<false>{{begin, begin + size},
                            (begin - pixel) * channels + pixel,
                            channels,
                            size,
                            image_pixels,
                            arrays,
                            channel_arrays});
    }
  }
};

}  // namespace fastcnn::FASTCNN_ISA::norm

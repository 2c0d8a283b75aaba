// Image regions, and transposes between NCHW and channels-last.
#pragma once

#include <optional>

#include "conv/conv_shape.h"
#include "conv/pixels.h"
#include "gemm/driver.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

struct Region {
  Index image;
  Range rows, columns;

  Pair size() const { return {rows.size(), columns.size()}; }
  bool empty() const { return rows.size() <= 0 || columns.size() <= 0; }
  bool contains(Index row, Index column) const {
    return rows.begin <= row && row < rows.end && columns.begin <= column && column < columns.end;
  }
  Region clip_to(Pair to) const {
    const auto clip = [](Range range, Index size) {
      return Range{std::clamp<Index>(range.begin, 0, size), std::clamp<Index>(range.end, 0, size)};
    };
    return {image, clip(rows, to.h), clip(columns, to.w)};
  }
};

// The shape and memory format of a batch of images.
struct TensorLayout {
  Pair size;
  Index channels;
  bool channels_last;

  static TensorLayout for_input(const ConvShape& shape) {
    return {shape.input_size, shape.in_channels,
            shape.input_channels_last || shape.in_channels == 1};
  }
  static TensorLayout for_output(const ConvShape& shape) {
    return {shape.output_size, shape.out_channels, shape.output_channels_last};
  }

  // Requires `channels_last`.
  template <class T>
  Pixels<T> get_pixels(T* data, const Region& region, Index channel) const {
    const Pixels<T> all{data + channel, size.w * channels, channels};
    return all.from(region.image * size.h + region.rows.begin, region.columns.begin);
  }

  // `rows` are numbered across the batch. `subset` selects channels.
  MemoryRegion get_row_region(const float* data, Range rows, std::optional<Range> subset) const {
    if (!data) return {};
    const Range channel_range = subset.value_or(Range{0, channels});
    const Index row_size = size.w * channels, image_size = size.h * row_size;
    const Index channel_count = channel_range.size();
    if (channels_last) {
      const float* const first = data + rows.begin * row_size + channel_range.begin;
      if (channel_count == channels) return {first, rows.size() * row_size};
      return {first, channel_count, rows.size() * size.w, channels};
    }
    data += channel_range.begin * size.area();
    if (channel_count * size.area() <= get_l2_floats() / 4) {
      const Index first = ceil_div(rows.begin, size.h),
                  image_count = ceil_div(rows.end, size.h) - first;
      if (channel_count == channels) return {data + first * image_size, image_count * image_size};
      return {data + first * image_size, channel_count * size.area(), image_count, image_size};
    }
    const Index top = rows.begin % size.h, count = std::min(rows.size(), size.h - top);
    return {data + rows.begin / size.h * image_size + top * size.w, count * size.w, channel_count,
            size.area()};
  }
};

using Byte = std::uint8_t;

// Mask bytes are widened to int32 and bit-cast to float.
FASTCNN_INLINE Vec load_lanes(const float* from, int count) { return load(from, count); }
FASTCNN_INLINE Vec load_lanes(const Byte* from, int count) { return (Vec)load_bytes(from, count); }
FASTCNN_INLINE void store_lanes(float* to, Vec v, int count) { store(to, v, count); }
FASTCNN_INLINE void store_lanes(Byte* to, Vec v, int count) { store_bytes(to, (IntVec)v, count); }

// Up to kLanes channels by kLanes pixels that are contiguous in an NCHW tensor.
struct TransposeBlock {
  Index offset;          // In the NCHW tensor.
  Index pixels[kLanes];  // Offsets in the channels-last copy.
  int channels, count, store_count;
};

template <class T, class Body>
FASTCNN_INLINE void for_each_transpose_block(const TensorLayout& layout, const Region& region,
                                             Range channels, Pixels<T> copy, const Body& body) {
  const Pair size = region.size();
  const Index run = size.w == layout.size.w ? size.area() : size.w;
  for (Index channel = 0; channel < channels.size(); channel += kLanes) {
    const Index plane = region.image * layout.channels + channels.begin + channel;
    TransposeBlock block;
    block.channels = std::min<Index>(kLanes, channels.size() - channel);
    block.store_count = std::min<Index>(kLanes, copy.pixel_stride - channel);
    Index row = 0, column = 0;
    for (Index done = 0; done < size.area(); done += block.count) {
      block.count = std::min<Index>(kLanes, run - (run == size.w ? column : done));
      block.offset = (plane * layout.size.h + region.rows.begin + row) * layout.size.w +
                     region.columns.begin + column;
      for (int i = 0; i < block.count; ++i) {
        block.pixels[i] = row * copy.row_stride + column * copy.pixel_stride + channel;
        if (++column == size.w) column = 0, ++row;
      }
      body(block);
    }
  }
}

// `load_elements(offset, count)` returns a vector of an NCHW tensor's elements.
template <class T, class Load>
void read_nchw(const Load& load_elements, const TensorLayout& layout, const Region& region,
               Range channels, Pixels<T> to) {
  const Index plane = layout.size.area();
  for_each_transpose_block(
      layout, region, channels, to, [&](const TransposeBlock& block) FASTCNN_INLINE_LAMBDA {
        Vec vectors[kLanes];
        FASTCNN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          vectors[i] =
              i < block.channels ? load_elements(block.offset + i * plane, block.count) : Vec{};
        }
        transpose(vectors);
        FASTCNN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < block.count)
            store_lanes(to.data + block.pixels[i], vectors[i], block.store_count);
        }
      });
}

template <class T>
void copy_from_nchw(const T* data, const TensorLayout& layout, const Region& region, Range channels,
                    Pixels<T> to) {
  const auto load_elements = [data](Index offset, int count)
                                 FASTCNN_INLINE_LAMBDA { return load_lanes(data + offset, count); };
  read_nchw(load_elements, layout, region, channels, to);
}

template <class T>
void copy_to_nchw(Pixels<const std::type_identity_t<T>> from, const TensorLayout& layout,
                  const Region& region, Range channels, T* data) {
  const Index plane = layout.size.area();
  for_each_transpose_block(
      layout, region, channels, from, [&](const TransposeBlock& block) FASTCNN_INLINE_LAMBDA {
        Vec vectors[kLanes];
        FASTCNN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          vectors[i] =
              i < block.count ? load_lanes(from.data + block.pixels[i], block.channels) : Vec{};
        }
        transpose(vectors);
        FASTCNN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < block.channels)
            store_lanes(data + block.offset + i * plane, vectors[i], block.count);
        }
      });
}

template <class T>
Pixels<T> make_dense_view(T* data, const Region& region, Range channels) {
  const Index step = round_up(channels.size(), kLanes);
  return {data, region.columns.size() * step, step};
}

// A channels-last view of a region: the tensor itself, or a copy. It is null for a null tensor.
template <class T>
class NhwcView {
  using Value = std::remove_const_t<T>;

 public:
  NhwcView(T* data, const TensorLayout& layout, const Region& region, Range channels)
      : data_(data), layout_(layout), region_(region), channels_(channels) {
    if (!data) return;
    if (layout.channels_last) {
      pixels = layout.get_pixels(data, region, channels.begin);
      return;
    }
    copy_.emplace(region.size().area() * round_up(channels.size(), kLanes));
    const Pixels<Value> copy = make_dense_view(copy_->data(), region, channels);
    if constexpr (std::is_const_v<T>) copy_from_nchw(data, layout, region, channels, copy);
    pixels = {copy.data, copy.row_stride, copy.pixel_stride};
  }

  void commit() const {
    if (copy_) copy_to_nchw(pixels, layout_, region_, channels_, data_);
  }

  Pixels<T> pixels{};

 private:
  T* data_;
  TensorLayout layout_;
  Region region_;
  Range channels_;
  std::optional<Scratch<Value>> copy_;
};

}  // namespace fastcnn::FASTCNN_ISA::nhwc

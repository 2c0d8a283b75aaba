// Presents any tensor to the depthwise microkernels with one channel per SIMD lane: in place if it
// is channels-last, and otherwise as a transposed copy of a few rows.
#pragma once

#include "conv/pixels.h"
#include "gemm/register_tile.h"

namespace fastcnn::FASTCNN_ISA::depthwise {

// Rows of an image, with one channel vector per pixel.
struct View {
  float* data;  // Points at `first_row`.
  Index first_row, row_stride, pixel_stride;
  const float* prefetch_address;
  Index row_mask = -1;  // With any other value, the rows form a ring buffer: see RowCache.

  // Dense rows of vectors in scratch memory.
  static View make_packed(float* data, Index first_row, Index width) {
    return {data, first_row, width * kLanes, kLanes, data};
  }

  float* row(Index y) const { return data + ((y - first_row) & row_mask) * row_stride; }
  float* at(Index y, Index x) const { return row(y) + x * pixel_stride; }
  Pixels<float> get_pixels(Index y) const { return {row(y), row_stride, pixel_stride}; }

  // A packed view for a transformed copy of this one's rows. It prefetches what this one would.
  View make_copy(float* scratch, Index first_row, Index width) const {
    View copy = make_packed(scratch, first_row, width);
    copy.prefetch_address = prefetch_address;
    return copy;
  }

  // Hardware prefetchers handle the microkernels' strided accesses poorly. So the microkernel calls
  // on one band jointly prefetch the next band, in address order.
  template <int kVectors = 1>
  FASTCNN_INLINE void prefetch() {
    constexpr int kCacheLineFloats = 16;
    FASTCNN_UNROLL
    for (int i = 0; i < kVectors * kLanes; i += kCacheLineFloats)
      prefetch_to_l2(prefetch_address + i);
    prefetch_address += kVectors * kLanes;
  }
};

// One channel vector of one image.
struct Slice {
  Index image, vector;
  bool operator==(const Slice&) const = default;
};

struct TensorLayout {
  Index channels;
  Pair size;
  bool channels_last;

  Index get_vector_count() const { return ceil_div(channels, kLanes); }
  int get_lane_count() const { return static_cast<int>(std::min<Index>(channels, kLanes)); }

  // The last vector is shifted back so that it is full. It recomputes some channels identically.
  Index get_first_channel(Index vector) const {
    return std::min(vector * kLanes, channels - get_lane_count());
  }

  Range get_channels(Index vector) const {
    return {get_first_channel(vector), get_first_channel(vector) + get_lane_count()};
  }

  Vec load_channels(const float* values, Index vector) const {
    return load(values + get_first_channel(vector), get_lane_count());
  }

  bool supports_in_place() const { return channels_last && channels >= kLanes; }

  Index offset(Slice slice, Index row) const {
    const Index start = slice.image * channels * size.area(), pixel = row * size.w;
    const Index channel = get_first_channel(slice.vector);
    return start + (channels_last ? pixel * channels + channel : channel * size.area() + pixel);
  }
};

// Mask bytes are widened to int32 and bit-cast to float.
FASTCNN_INLINE Vec load_lanes(const float* from, int count) { return load(from, count); }
FASTCNN_INLINE Vec load_lanes(const std::uint8_t* from, int count) {
  return (Vec)load_bytes(from, count);
}
FASTCNN_INLINE void store_lanes(float* to, Vec v, int count) { store(to, v, count); }
FASTCNN_INLINE void store_lanes(std::uint8_t* to, Vec v, int count) {
  store_bytes(to, (IntVec)v, count);
}

// Packs `rows` as one vector per pixel. It may write up to kLanes - 1 extra vectors.
template <class T>
void gather(const T* tensor, const TensorLayout& layout, Slice slice, Range rows, float* packed) {
  const T* from = tensor + layout.offset(slice, rows.begin);
  const Index pixels = rows.size() * layout.size.w, plane = layout.size.area();
  const int lanes = layout.get_lane_count();
  if (layout.channels_last) {
    for (Index i = 0; i < pixels; ++i) {
      store(packed + i * kLanes, load_lanes(from + i * layout.channels, lanes));
    }
    return;
  }
  for_each_vector(pixels, [&](Index first, int count) FASTCNN_INLINE_LAMBDA {
    Vec block[kLanes];
    const T* source = from + first;
    FASTCNN_UNROLL
    for (int c = 0; c < kLanes; ++c, source += plane) {
      block[c] = c < lanes ? load_lanes(source, count) : Vec{};
    }
    transpose(block);
    FASTCNN_UNROLL
    for (int i = 0; i < kLanes; ++i) store(packed + (first + i) * kLanes, block[i]);
  });
}

// The inverse of `gather`. It may read up to kLanes - 1 extra vectors.
template <class T>
void scatter(T* tensor, const TensorLayout& layout, Slice slice, Range rows, const float* packed) {
  T* to = tensor + layout.offset(slice, rows.begin);
  const Index pixels = rows.size() * layout.size.w, plane = layout.size.area();
  const int lanes = layout.get_lane_count();
  if (layout.channels_last) {
    for (Index i = 0; i < pixels; ++i) {
      store_lanes(to + i * layout.channels, load(packed + i * kLanes), lanes);
    }
    return;
  }
  for_each_vector(pixels, [&](Index first, int count) FASTCNN_INLINE_LAMBDA {
    Vec block[kLanes];
    FASTCNN_UNROLL
    for (int i = 0; i < kLanes; ++i) block[i] = load(packed + (first + i) * kLanes);
    transpose(block);
    T* target = to + first;
    FASTCNN_UNROLL
    for (int c = 0; c < kLanes; ++c, target += plane) {
      if (c < lanes) store_lanes(target, block[c], count);
    }
  });
}

// The buffer size in floats that `gather` and `scatter` need for `pixels` pixels.
constexpr Index get_packed_size(Index pixels) { return round_up(pixels, kLanes) * kLanes; }

// The row offset between consecutive bands, and the maximum number of rows that a band accesses.
struct BandExtent {
  Index rows, max_rows;
};

// Per-thread access to one tensor, which may be null.
template <class T>
class LayoutAdapter {
 public:
  LayoutAdapter(T* tensor, const TensorLayout& layout, BandExtent extent)
      : tensor_(tensor),
        layout_(layout),
        band_floats_(extent.rows * layout.size.w * kLanes),
        staged_(!std::is_same_v<T, float> || !layout.supports_in_place()),
        packed_(tensor && staged_ ? get_packed_size(extent.max_rows * layout.size.w) : 0) {}

  explicit operator bool() const { return tensor_ != nullptr; }

  // Returns the view in which to write `rows`. Call `commit` afterwards.
  View get_destination(Slice slice, Range rows) const {
    if constexpr (std::is_same_v<T, float>) {
      if (!staged_) {
        const float* next = tensor_ + layout_.offset({slice.image, 0}, rows.end);
        return {tensor_ + layout_.offset(slice, 0), 0, layout_.size.w * layout_.channels,
                layout_.channels, next + slice.vector * band_floats_};
      }
    }
    return View::make_packed(packed_.data(), rows.begin, layout_.size.w);
  }

  void commit(Slice slice, Range rows) const {
    if (staged_) scatter(tensor_, layout_, slice, rows, packed_.data());
  }

  View read(Slice slice, Range rows) const {
    if (staged_) gather(tensor_, layout_, slice, rows, packed_.data());
    return get_destination(slice, rows);
  }

 private:
  T* tensor_;
  TensorLayout layout_;
  Index band_floats_;
  bool staged_;
  Scratch<float> packed_;
};

}  // namespace fastcnn::FASTCNN_ISA::depthwise

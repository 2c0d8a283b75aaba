// One axis of a pool, as the list of source positions that each destination position reads.
//
// In the forward pass, these are a window's positions inside the image. In the backward pass, they
// are the windows that contain a pixel, so each gradient is gathered and written exactly once.
#pragma once

#include <span>
#include <vector>

#include "pool/pool.h"

namespace fastcnn::FASTCNN_ISA::pooling {

struct Tap {
  Index offset;  // Relative to the position's origin.
  int index;     // This axis's term of the argmax index.
  float weight;  // Backward only: this axis's factor of 1 / divisor.
};

struct Position {
  Index origin;
  std::span<const Tap> taps;
  float divisor;  // Forward only: this axis's factor of the divisor.
};

// The taps are periodic in the interior, so only the borders and one period are stored.
class Axis {
 public:
  Axis(const Shape& shape, Index Pair::* axis) {
    const Windows windows(shape, axis);
    size_ = shape.backward ? windows.input_size : windows.count;
    source_size_ = shape.backward ? windows.count : windows.input_size;
    period_ = shape.backward ? windows.stride : 1;
    advance_ = shape.backward ? 1 : windows.stride;
    overlap_ = ceil_div(windows.get_span(), windows.stride);

    const Range interior =
        shape.backward ? windows.get_interior_pixels() : windows.get_interior_windows();
    const Index begin = std::clamp<Index>(interior.begin, 0, size_);
    const Index periods = (std::clamp(interior.end, begin, size_) - begin) / period_;
    interior_ = {begin, begin + periods * period_};
    omitted_ = std::max<Index>(periods - 1, 0) * period_;
    for (Index i = 0; i < size_ - omitted_; ++i) {
      const Index position = i < begin + period_ ? i : i + omitted_;
      shape.backward ? add_pixel(windows, position) : add_window(windows, position);
    }
  }

  Index size() const { return size_; }
  Index source_size() const { return source_size_; }

  // Within `interior`, adding `period` to a position adds `advance` to the origin of its taps.
  Range interior() const { return interior_; }
  Index period() const { return period_; }
  Index advance() const { return advance_; }

  FASTCNN_INLINE Position operator[](Index position) const {
    Index periods = 0;
    if (position >= interior_.end) {
      position -= omitted_;
    } else if (const Index distance = position - interior_.begin; distance > 0) {
      periods = period_ <= 2 ? distance >> (period_ - 1) : distance / period_;
      position -= periods * period_;
    }
    const Entry& entry = entries_[position];
    const std::span<const Tap> taps(taps_.data() + entry.taps.begin, entry.taps.size());
    return {entry.origin + periods * advance_, taps, entry.divisor};
  }

  // The smallest source range that contains all taps of `positions`.
  Range get_source_range(Range positions) const {
    Range bounds{source_size_, 0};
    for (Index i = positions.begin; i < positions.end; ++i) {
      const Position position = (*this)[i];
      for (const Tap& tap : position.taps) {
        bounds.begin = std::min(bounds.begin, position.origin + tap.offset);
        bounds.end = std::max(bounds.end, position.origin + tap.offset + 1);
      }
    }
    return bounds.size() > 0 ? bounds : Range{0, 0};
  }

  // The number of positions, in whole periods, that span about `pixels` input pixels. It is large
  // enough that at most half of their source range overlaps that of adjacent positions.
  Index count_positions_spanning(Index pixels) const {
    return std::max(pixels / (period_ * advance_), overlap_) * period_;
  }

 private:
  struct Windows {
    Windows(const Shape& shape, Index Pair::* axis)
        : input_size(shape.input_size.*axis),
          count(shape.output.*axis),
          kernel(shape.kernel.*axis),
          stride(shape.stride.*axis),
          padding(shape.padding.*axis),
          dilation(shape.dilation.*axis),
          index_stride(axis == &Pair::h ? shape.kernel.w : 1),
          fixed_divisor(shape.divisor && axis == &Pair::w ? 1 : shape.divisor),
          counted_padding(shape.count_include_pad ? padding : 0) {}

    Index get_span() const { return dilation * (kernel - 1) + 1; }
    Index get_start(Index window) const { return window * stride - padding; }

    float divisor(Index window) const {
      if (fixed_divisor) return static_cast<float>(fixed_divisor);
      return static_cast<float>(std::min(get_start(window) + kernel, input_size + counted_padding) -
                                std::max(get_start(window), -counted_padding));
    }

    // The windows that do not overlap the padding.
    Range get_interior_windows() const {
      const Index slack = input_size + padding - get_span();
      return {ceil_div(padding, stride), slack < 0 ? 0 : slack / stride + 1};
    }

    // The pixels that only interior windows contain.
    Range get_interior_pixels() const {
      const Range interior = get_interior_windows();
      return {get_start(interior.begin - 1) + get_span(), get_start(interior.end)};
    }

    Index input_size, count, kernel, stride, padding, dilation;
    Index index_stride, fixed_divisor, counted_padding;
  };

  struct Entry {
    Index origin;
    Range taps;
    float divisor;
  };

  void add_window(const Windows& windows, Index window) {
    const Index first = std::ssize(taps_), start = windows.get_start(window);
    for (Index k = 0; k < windows.kernel; ++k) {
      const Index offset = k * windows.dilation;
      if (start + offset < 0 || start + offset >= windows.input_size) continue;
      taps_.push_back({offset, static_cast<int>(k * windows.index_stride), 1});
    }
    entries_.push_back({start, {first, std::ssize(taps_)}, windows.divisor(window)});
  }

  void add_pixel(const Windows& windows, Index pixel) {
    const Index first = std::ssize(taps_), padded = pixel + windows.padding;
    const Index first_window =
        ceil_div(std::max<Index>(padded - windows.get_span() + 1, 0), windows.stride);
    const Index last_window = std::min(padded / windows.stride, windows.count - 1);
    for (Index window = first_window; window <= last_window; ++window) {
      const Index distance = pixel - windows.get_start(window);
      if (distance % windows.dilation) continue;
      const int index = static_cast<int>(distance / windows.dilation * windows.index_stride);
      taps_.push_back({window - first_window, index, 1 / windows.divisor(window)});
    }
    entries_.push_back({first_window, {first, std::ssize(taps_)}, 1});
  }

  Index size_, source_size_, period_, advance_;
  Index overlap_;  // The maximum number of windows per pixel.
  Range interior_;
  Index omitted_;  // The number of interior positions without an entry.
  std::vector<Entry> entries_;
  std::vector<Tap> taps_;
};

}  // namespace fastcnn::FASTCNN_ISA::pooling

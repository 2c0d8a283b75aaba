// Strided views of channels-last pixels.
#pragma once

#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA {

// `data` points at the first pixel and channel of a region.
template <class T>
struct Pixels {
  T* data;
  Index row_stride, pixel_stride;

  T* at(Index row, Index column) const { return data + row * row_stride + column * pixel_stride; }
  Pixels from(Index row, Index column) const { return {at(row, column), row_stride, pixel_stride}; }
  Pixels from_channel(Index channel) const { return {data + channel, row_stride, pixel_stride}; }
  operator Pixels<const T>() const { return {data, row_stride, pixel_stride}; }
};

// Splits a region into rectangles of at most `max_pixels`, and calls `body(origin, size)`.
template <class Body>
FASTCNN_INLINE void for_each_pixel_chunk(Pair size, Index max_pixels, const Body& body) {
  const Index max_rows =
      size.area() <= max_pixels ? size.h : std::max<Index>(max_pixels / size.w, 1);
  for (Index row = 0; row < size.h; row += max_rows) {
    for (Index column = 0; column < size.w; column += max_pixels) {
      body(Pair{row, column},
           Pair{std::min(max_rows, size.h - row), std::min(max_pixels, size.w - column)});
    }
  }
}

}  // namespace fastcnn::FASTCNN_ISA

// Copies a float16 or bfloat16 input tile and its halo to shared memory, in vectors of 8 channels.
#pragma once

#include "conv/input_tile.cuh"
#include "gemm/half_mma.cuh"

namespace fastcnn {

// The layout is [image][row][column % period][column / period][vector]. One `ldmatrix` reads pixels
// that are `period` columns apart, which this makes neighbours. Offsets count vectors.
struct HalfTile {
  int rows, columns;
  Divisor vectors;  // Per pixel. Channels past the tensor's last are zero.
  Divisor period;
  int pixel_pitch, phase_pitch, row_pitch;
  int size;
  Box elements;  // Of the source: pixels, or after a pool 2x2 windows.
  Divisor element_count;
  bool is_async;  // Vectors are aligned and need no mask, so they can bypass the registers.

  __host__ __device__ int get_item_count() const { return elements.count * vectors.value; }
  __device__ __forceinline__ int get_offset(int image, int row, int column) const {
    const auto [index, phase] = period.divmod(column);
    return (image * rows + row) * row_pitch + phase * phase_pitch + index * pixel_pitch;
  }
};

inline bool can_copy_async(const SourceTensor& source) {
  return source.epilogue == Epilogue::none && source.strides.channel == 1 &&
         source.channels % kHalfWidth == 0 && is_aligned(source.values);
}

// Calls `visit(coordinates, vector)` for this thread's items. Lanes follow the source's layout.
template <typename Visit>
__device__ __forceinline__ void for_each_item(const HalfTile& tile, bool is_channels_last,
                                              Visit&& visit) {
#pragma unroll 1
  for (int item = threadIdx.x; item < tile.get_item_count(); item += blockDim.x) {
    const auto [outer, inner] = (is_channels_last ? tile.vectors : tile.element_count).divmod(item);
    visit(tile.elements.get_coordinates(is_channels_last ? outer : inner),
          is_channels_last ? inner : outer);
  }
}

__device__ __forceinline__ bool is_inside(const SourceTensor& source, int n, unsigned y,
                                          unsigned x) {
  return n < source.images && y < static_cast<unsigned>(source.height) &&
         x < static_cast<unsigned>(source.width);
}

template <MaskKind kMaskKind, typename T>
__device__ __forceinline__ void copy_through_registers(const SourceTensor& source,
                                                       const HalfTile& tile,
                                                       Tiling::Coordinates origin,
                                                       int first_channel, HalfVector<T>* shared) {
  using Element = MaskedVector<T, kMaskKind, kHalfWidth>;
  constexpr int kSpan = Element::kSpan;
  for_each_item(tile, source.strides.channel == 1, [&](Tiling::Coordinates position, int vector) {
    const int n = origin.image + position.image, c = first_channel + vector * kHalfWidth;
    const int y = (origin.row >> kSpan / 2) + position.row,
              x = (origin.column >> kSpan / 2) + position.column;
    const int count = is_inside(source, n, y, x) ? source.channels - c : 0;
    const auto load_channels = [&](const auto* tensor, const Strides& strides) {
      return load_any_layout<kHalfWidth>(strides.get_address(tensor, n, c, y, x), strides.channel,
                                         count);
    };
    Element element;
    element.values = load_channels(static_cast<const T*>(source.values), source.strides);
    if constexpr (kMaskKind != MaskKind::none) {
      element.activation_masks =
          load_channels(static_cast<const typename Element::MaskElement*>(source.activation_mask),
                        source.mask_strides);
    }
#pragma unroll 1
    for (int pixel = 0; pixel < kSpan * kSpan; ++pixel) {
      const unsigned row = y * kSpan + pixel / 2 - origin.row,
                     column = x * kSpan + pixel % 2 - origin.column;
      if (kSpan > 1 && (row >= tile.rows || column >= tile.columns)) continue;
      HalfVector<T> values = element.values;
      if constexpr (kMaskKind != MaskKind::none) {
#pragma unroll
        for (int i = 0; i < kHalfWidth; ++i) {
          const bool is_active = element.get_active_bits(source.epilogue, i) >> pixel & 1;
          values[i] = from_float<T>(is_active ? element.get_value(source.epilogue, i) : 0.f);
        }
      }
      store_as_words(shared[tile.get_offset(position.image, row, column) + vector].values, values);
    }
  });
}

// The tile is readable after wait_for_shared_copies(). Unless kIsMasked, `source` has no epilogue.
template <bool kIsMasked, typename T>
__device__ __forceinline__ void stage_half_tile(const SourceTensor& source, const HalfTile& tile,
                                                Tiling::Coordinates origin, int first_channel,
                                                HalfVector<T>* shared) {
  if (tile.is_async) {
    for_each_item(tile, true, [&](Tiling::Coordinates position, int vector) {
      const int n = origin.image + position.image, c = first_channel + vector * kHalfWidth;
      const int y = origin.row + position.row, x = origin.column + position.column;
      copy_vector_async(
          shared + tile.get_offset(position.image, position.row, position.column) + vector,
          source.strides.get_address(static_cast<const T*>(source.values), n, c, y, x),
          is_inside(source, n, y, x) && c < source.channels);
    });
  } else if constexpr (kIsMasked) {
    dispatch_mask_kind(source.epilogue, [&](auto kind) {
      copy_through_registers<decltype(kind)::value>(source, tile, origin, first_channel, shared);
    });
  } else {
    copy_through_registers<MaskKind::none>(source, tile, origin, first_channel, shared);
  }
}

}  // namespace fastcnn

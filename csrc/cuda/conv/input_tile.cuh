// Copies an input tile and its halo to shared memory, as [image][row][column][channel].
#pragma once

#include "conv/epilogue.cuh"

namespace fastcnn {

// The extents of one tile of the output, and the number of tiles.
struct Tiling {
  int images, rows, columns;
  Divisor tiles_per_column, tiles_per_row;  // Of one image.
  int count;

  struct Coordinates {
    int image, row, column;
  };
  __device__ __forceinline__ Coordinates get_origin(int tile) const {
    const auto [rest, column] = tiles_per_row.divmod(tile);
    const auto [image, row] = tiles_per_column.divmod(rest);
    return {image * images, row * rows, column * columns};
  }
};

// Maps a linear index to coordinates in a box of (image, row, column).
struct Box {
  Box() = default;
  Box(int images, int rows, int columns)
      : rows(rows), columns(columns), count(images * rows * columns) {}

  __device__ __forceinline__ Tiling::Coordinates get_coordinates(int index) const {
    const auto [rest, column] = columns.divmod(index);
    const auto [image, row] = rows.divmod(rest);
    return {image, row, column};
  }

  Divisor rows, columns;
  int count;
};

// A thread copies a vertical segment of elements, which amortizes its index arithmetic.
__host__ __device__ constexpr int get_segment_length(bool pooled, bool vectorized) {
  return (pooled ? 4 : 8) / (vectorized ? 2 : 1);
}

// How an input tile divides into segments. Consecutive lanes take a few consecutive channels, then
// consecutive columns, which coalesces the loads and avoids bank conflicts in the stores.
struct ColumnSegments {
  Divisor inner_channels;  // In accesses.
  Box box;                 // Its rows count segments.
  Divisor box_count;
  int count;
};

// After a pool, the tile holds whole 2x2 windows, so it may start one pixel before its origin.
struct InputTile {
  int images, rows, columns;
  int channels;
  int pitch;                   // Floats from one pixel to the next.
  bool vectorized;             // Four channels per access.
  ColumnSegments segments[2];  // Without and with `vectorized`.

  __host__ __device__ int get_float_count() const {
    return round_up(images * rows * columns * pitch, 4);
  }
  __device__ __forceinline__ int get_offset(int image, int row, int column) const {
    return ((image * rows + row) * columns + column) * pitch;
  }
};

inline bool has_contiguous_channels(const SourceTensor& source) {
  const bool is_mask_contiguous =
      source.epilogue == Epilogue::none || source.mask_strides.channel == 1;
  return source.channels % 4 == 0 && source.strides.channel == 1 && is_mask_contiguous;
}

inline void bind_addresses(SourceTensor& source, InputTile& input_tile, const void* values,
                           const void* activation_mask) {
  source.values = values;
  source.activation_mask = activation_mask;
  input_tile.vectorized =
      has_contiguous_channels(source) && is_aligned(values) && is_aligned(activation_mask);
}

// The tile's pitch is a multiple of kAlign floats.
template <typename Math, MaskKind kMaskKind, int kWidth, int kAlign>
__device__ __forceinline__ void copy_segments(const SourceTensor& source,
                                              const InputTile& input_tile,
                                              Tiling::Coordinates tile_origin, int first_channel,
                                              float* shared) {
  using T = typename Math::Element;
  using Element = MaskedVector<T, kMaskKind, kWidth>;
  constexpr int kSpan = Element::kSpan, kLength = get_segment_length(kSpan > 1, kWidth > 1);
  constexpr int kStoreWidth = kAlign < kWidth ? kAlign : kWidth;
  const ColumnSegments& segments = input_tile.segments[kWidth > 1];
  const int row_pitch = input_tile.columns * input_tile.pitch;

#pragma unroll 1
  for (int item = threadIdx.x; item < segments.count; item += blockDim.x) {
    const auto [rest, inner] = segments.inner_channels.divmod(item);
    const auto [outer, index] =
        kWidth > 1 ? Divisor::Result{0, rest} : segments.box_count.divmod(rest);
    const int channel = (outer * segments.inner_channels.value + inner) * kWidth;
    if (channel >= input_tile.channels) continue;
    const Tiling::Coordinates coordinates = segments.box.get_coordinates(index);
    const int top = coordinates.row * kLength, rows = input_tile.rows / kSpan - top;

    const int n = tile_origin.image + coordinates.image, c = first_channel + channel;
    const int y = (tile_origin.row >> kSpan / 2) + top,
              x = (tile_origin.column >> kSpan / 2) + coordinates.column;
    const bool exists =
        n < source.images && c < source.channels && static_cast<unsigned>(x) < source.width;
    const unsigned bottom = exists ? max(0, min(source.height, y + rows)) : 0;
    const T* values = source.strides.get_address(static_cast<const T*>(source.values), n, c, y, x);
    const auto* activation_masks =
        static_cast<const typename Element::MaskElement*>(source.activation_mask);
    if constexpr (kMaskKind != MaskKind::none)
      activation_masks = source.mask_strides.get_address(activation_masks, n, c, y, x);

    Element elements[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const bool inside = static_cast<unsigned>(y + i) < bottom;
      elements[i].values = load_strided<kWidth, true>(values, 1, inside);
      values += source.strides.row;
      if constexpr (kMaskKind != MaskKind::none) {
        elements[i].activation_masks = load_strided<kWidth, true>(activation_masks, 1, inside);
        activation_masks += source.mask_strides.row;
      }
    }

    float* const first =
        shared + input_tile.get_offset(coordinates.image, top * kSpan, coordinates.column * kSpan) +
        channel;
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
#pragma unroll
      for (int first_lane = 0; first_lane < kWidth; first_lane += kStoreWidth) {
#pragma unroll
        for (int pixel = 0; pixel < kSpan * kSpan; ++pixel) {
          AlignedVector<float, kStoreWidth> operands;
#pragma unroll
          for (int j = 0; j < kStoreWidth; ++j) {
            const float value =
                Math::to_operand(elements[i].get_value(source.epilogue, first_lane + j));
            operands[j] = elements[i].get_active_bits(source.epilogue, first_lane + j) >> pixel & 1
                              ? value
                              : 0.f;
          }
          float* const destination = first + (i * kSpan + pixel / 2) * row_pitch +
                                     pixel % 2 * input_tile.pitch + first_lane;
          if (i < rows) store(destination, operands);
        }
      }
    }
  }
}

// Block-wide copy to `shared` of the source's pixels from `tile_origin` on. Pixels outside the
// source are zero. A gradient is masked and unpooled during the copy.
template <typename Math, MaskKind kMaskKind, int kAlign>
__device__ __forceinline__ void stage_tile(const SourceTensor& source, const InputTile& input_tile,
                                           Tiling::Coordinates tile_origin, int first_channel,
                                           float* shared) {
  dispatch_bool(input_tile.vectorized, [&](auto vectorized) {
    copy_segments<Math, kMaskKind, vectorized ? 4 : 1, kAlign>(source, input_tile, tile_origin,
                                                               first_channel, shared);
  });
}

template <typename Math, int kAlign>
__device__ __forceinline__ void stage_masked_tile(const SourceTensor& source,
                                                  const InputTile& input_tile,
                                                  Tiling::Coordinates tile_origin,
                                                  int first_channel, float* shared) {
  dispatch_mask_kind(source.epilogue, [&](auto mask_kind) {
    stage_tile<Math, decltype(mask_kind)::value, kAlign>(source, input_tile, tile_origin,
                                                         first_channel, shared);
  });
}

}  // namespace fastcnn

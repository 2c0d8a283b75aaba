// Pools whose square window is a compile-time constant. A thread computes a row tile: a few
// vertically adjacent windows, so that many loads are in flight and overlaps are read once.
#pragma once

#include <algorithm>

#include "pool/reducers.cuh"

namespace fastcnn::pool {

template <int kernel, int stride>
struct Window {
  static constexpr int kSize = kernel, kStride = stride;
  static constexpr int kOverlap = ceil_div(kernel, stride);  // Windows per pixel, per axis.
};

// Calls `body` with the shape's Window, and returns false if it has none.
template <typename Body>
bool dispatch_window(const PoolShape& shape, Body&& body) {
  const auto matches = [&](auto window) {
    for (const PoolAxis& axis : {shape.rows, shape.columns}) {
      if (axis.kernel_size != window.kSize || axis.stride != window.kStride) return false;
      if (axis.dilation != 1 || axis.padding > 1) return false;
    }
    body(window);
    return true;
  };
  return matches(Window<2, 2>{}) || matches(Window<3, 2>{}) || matches(Window<3, 1>{});
}

// A row tile's coordinates. `column` counts windows in a forward pass, and cells in a backward one.
struct TileIndex {
  int image, row_tile, column, channel;
};

// The rows of a tensor that row tile t accesses: `span` of them, from `first + t * step`.
struct RowRange {
  int first, step, span;
  int rows, columns, row_elements;  // Of one image.
};

// One row of an image, addressed relative to the pixel in `column`.
template <typename E>
struct Row {
  E* pixel;
  int column, columns, channels;
  bool exists;
};

// A thread's coordinates in a tensor: a row and a column, which may lie in the padding.
struct Cursor {
  __device__ __forceinline__ Cursor(const RowRange& range, int origin, int channels,
                                    const TileIndex& index, int column)
      : range(range),
        channels(channels),
        top(make_opaque(range.first + index.row_tile * range.step)),
        column(make_opaque(column)) {
    offset = make_opaque((index.image * range.rows + top) * range.row_elements + column * channels +
                         index.channel - origin);
  }

  template <typename E>
  __device__ __forceinline__ Row<E> get_row(E* data, int row_offset) const {
    return {data + (offset + row_offset * range.row_elements), column, range.columns, channels,
            static_cast<unsigned>(top + row_offset) < range.rows};
  }

  const RowRange& range;
  int channels, top, column, offset;
};

// A thread's V lanes are consecutive channels of one pixel.
template <int V>
struct ChannelLanes {
  static constexpr int kChannels = V, kColumns = 1;
  static constexpr int kKnownPadding = 0;

  // Reads kCount consecutive pixels, starting at row.column + kFirst.
  template <int kFirst, int kStep, typename E, int kCount>
  static __device__ __forceinline__ void read(Row<const E> row, E padding,
                                              AlignedVector<E, V> (&taps)[kCount]) {
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
      const bool inside =
          row.exists && static_cast<unsigned>(row.column + kFirst + t) < row.columns;
      taps[t] = load_if<V>(inside, row.pixel + (kFirst + t) * row.channels, padding);
    }
  }

  template <typename E, int kCount>
  static __device__ __forceinline__ void write(Row<E> row,
                                               const AlignedVector<E, V> (&pixels)[kCount]) {
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
      if (row.exists && static_cast<unsigned>(row.column + t) < row.columns) {
        store_as_words(row.pixel + t * row.channels, pixels[t]);
      }
    }
  }
};

// A thread's V lanes are consecutive windows of a one-channel image with rows of whole vectors.
template <int V, int kPadding>
struct ColumnLanes {
  static constexpr int kChannels = 1, kColumns = V;
  static constexpr int kKnownPadding = kPadding;

  // Lane i of tap t is at column offset kFirst + t + i * kStep. This loads one vector, and one
  // pixel on either side.
  template <int kFirst, int kStep, typename E, int kCount>
  static __device__ __forceinline__ void read(Row<const E> row, E padding,
                                              AlignedVector<E, V> (&taps)[kCount]) {
    constexpr int kLength = V * kStep;
    const E* start = row.pixel;
    const auto vector = load_if<kLength>(row.exists, start, padding);
    const E before = load_if<1>(kFirst < 0 && row.exists && row.column > 0, start - 1, padding)[0];
    const bool needs_after = kFirst + kCount > kStep && row.column + kLength < row.columns;
    const E after = load_if<1>(needs_after && row.exists, start + kLength, padding)[0];
#pragma unroll
    for (int t = 0; t < kCount; ++t) {
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const int index = kFirst + t + i * kStep;
        taps[t][i] = index < 0 ? before : index < kLength ? vector[index] : after;
      }
    }
  }

  template <typename E, int kCount>
  static __device__ __forceinline__ void write(Row<E> row,
                                               const AlignedVector<E, V> (&pixels)[kCount]) {
    AlignedVector<E, V * kCount> vector;
#pragma unroll
    for (int i = 0; i < V * kCount; ++i) vector[i] = pixels[i % kCount][i / kCount];
    if (row.exists) store_as_words(row.pixel, vector);
  }
};

// One axis's factor of an average's scale. Only the first and the last window can be clipped.
struct EdgeFactors {
  EdgeFactors(const PoolShape& shape, float (*factor)(const PoolShape&, int), int windows)
      : first(factor(shape, 0)),
        inner(factor(shape, std::min(1, windows - 1))),
        last(factor(shape, windows - 1)),
        last_window(windows - 1) {}

  template <int N>
  __device__ __forceinline__ void fill(float (&factors)[N], int window) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      factors[i] = window + i == 0 ? first : window + i == last_window ? last : inner;
    }
  }

  float first, inner, last;
  int last_window;
};

// The division of a pass into row tiles.
struct Tiling {
  Divisor row_tiles, columns, channels;  // Threads along each.
  RowRange source, result;
  EdgeFactors row_edges, column_edges;

  __host__ __device__ int get_threads_per_row_tile() const {
    return columns.value * channels.value;
  }

  template <typename Lanes>
  __device__ __forceinline__ TileIndex get_tile_index(int thread) const {
    const auto pixel = Lanes::kColumns > 1 ? Divisor::Result{thread, 0} : channels.divmod(thread);
    const auto row = columns.divmod(pixel.quotient);
    const auto image = row_tiles.divmod(row.quotient);
    return {image.quotient, image.remainder, row.remainder * Lanes::kColumns,
            pixel.remainder * Lanes::kChannels};
  }
};

// A row tile is kRows windows. Each row of pixels is reduced once, then the rows of each window.
template <typename Pool, typename Window, typename LaneOrder, int kRows>
struct ForwardPass {
  using T = typename Pool::Element;
  using Lanes = LaneOrder;
  static constexpr int V = Pool::kLanes, K = Window::kSize, S = Window::kStride;
  static constexpr int kSpan = (kRows - 1) * S + K;
  static constexpr bool kReadsMask = false, kWritesMask = Pool::kIsMax;

  static Tiling make_tiling(const PoolShape& shape) {
    const PoolAxis &rows = shape.rows, &columns = shape.columns;
    return {Divisor(ceil_div(rows.output_size, kRows)),
            Divisor(columns.output_size / Lanes::kColumns),
            Divisor(shape.channels / Lanes::kChannels),
            {-rows.padding, kRows * S, kSpan, rows.input_size, columns.input_size,
             columns.input_size * shape.channels},
            {0, kRows, kRows, rows.output_size, columns.output_size,
             columns.output_size * shape.channels},
            {shape, get_row_factor, rows.output_size},
            {shape, get_column_factor, columns.output_size}};
  }

  static __device__ __forceinline__ void run(const PoolShape& shape, const Tiling& tiling,
                                             const Tensors<T>& tensors, const TileIndex& index) {
    const int left = index.column * S - shape.columns.padding;
    const Cursor source(tiling.source, tensors.source_origin, shape.channels, index,
                        left + Lanes::kKnownPadding);
    AlignedVector<T, V> taps[kSpan][K];
#pragma unroll
    for (int r = 0; r < kSpan; ++r) {
      Lanes::template read<-Lanes::kKnownPadding, S>(source.get_row(tensors.source, r),
                                                     Pool::get_padding_value(), taps[r]);
    }

    Pool row_results[kSpan];
#pragma unroll
    for (int r = 0; r < kSpan; ++r) {
      row_results[r] = Pool::from_tap(taps[r][0], 0);
#pragma unroll
      for (int t = 1; t < K; ++t) row_results[r].merge(Pool::from_tap(taps[r][t], t));
    }

    const Cursor result(tiling.result, tensors.result_origin, shape.channels, index, index.column);
    float row_factors[kRows], column_factors[Lanes::kColumns];
    tiling.row_edges.fill(row_factors, index.row_tile * kRows);
    tiling.column_edges.fill(column_factors, index.column);
#pragma unroll
    for (int w = 0; w < kRows; ++w) {
      AlignedVector<uint8_t, V> first;  // Padding is at most one pixel wide.
      AlignedVector<float, V> factors;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        first[i] = (w == 0 && source.top < 0) * K + (i % Lanes::kColumns == 0 && left < 0);
        factors[i] = row_factors[w] * column_factors[i % Lanes::kColumns];
      }
      Pool pool = Pool::make_initial(shape, first);
#pragma unroll
      for (int r = 0; r < K; ++r) pool.merge(row_results[w * S + r], r * K);

      const AlignedVector<T, V> values[] = {pool.get_values(factors)};
      Lanes::write(result.get_row(tensors.result, w), values);
      if constexpr (kWritesMask) {
        const AlignedVector<uint8_t, V> argmaxes[] = {pool.get_mask()};
        if (tensors.mask) Lanes::write(result.get_row(tensors.mask, w), argmaxes);
      }
    }
  }
};

// A cell is the S x S pixels between consecutive window origins, and a row tile is kRows cells.
// Each pixel gathers from the windows that contain it, so no atomics are needed.
template <typename Pool, typename Window, typename LaneOrder, int kRows>
struct BackwardPass {
  using T = typename Pool::Element;
  using Lanes = LaneOrder;
  static constexpr int V = Pool::kLanes, K = Window::kSize, S = Window::kStride;
  static constexpr int kOverlap = Window::kOverlap, kSpan = kRows + kOverlap - 1;
  static constexpr bool kReadsMask = Pool::kIsMax, kWritesMask = false;

  // A compile-time padding shifts the cells, so that they start at aligned columns.
  static constexpr int kShift = Lanes::kKnownPadding;
  static constexpr int kFirstWindow = -((K - 1 - kShift) / S);

  static Tiling make_tiling(const PoolShape& shape) {
    const PoolAxis &rows = shape.rows, &columns = shape.columns;
    const int cell_rows = ceil_div(rows.input_size + rows.padding % S, S);
    const int cell_columns = ceil_div(columns.input_size + (columns.padding - kShift) % S, S);
    const int first_window = rows.padding / S - (kOverlap - 1);
    return {Divisor(ceil_div(cell_rows, kRows)),
            Divisor(cell_columns / Lanes::kColumns),
            Divisor(shape.channels / Lanes::kChannels),
            {first_window, kRows, kSpan, rows.output_size, columns.output_size,
             columns.output_size * shape.channels},
            {-(rows.padding % S), kRows * S, kRows * S, rows.input_size, columns.input_size,
             columns.input_size * shape.channels},
            {shape, get_row_factor, rows.output_size},
            {shape, get_column_factor, columns.output_size}};
  }

  static __device__ __forceinline__ void run(const PoolShape& shape, const Tiling& tiling,
                                             const Tensors<T>& tensors, const TileIndex& index) {
    // Cells that hold only padding are skipped.
    const unsigned padding = shape.columns.padding - kShift;
    const int cell = index.column + padding / S;
    const Cursor source(tiling.source, tensors.source_origin, shape.channels, index, cell);
    AlignedVector<T, V> grads[kSpan][kOverlap];
    AlignedVector<uint8_t, V> argmaxes[kSpan][kOverlap] = {};
#pragma unroll
    for (int w = 0; w < kSpan; ++w) {
      Lanes::template read<kFirstWindow, 1>(source.get_row(tensors.source, w), from_float<T>(0),
                                            grads[w]);
      if constexpr (kReadsMask) {
        Lanes::template read<kFirstWindow, 1>(source.get_row<const uint8_t>(tensors.mask, w),
                                              uint8_t{0}, argmaxes[w]);
      }
    }

    const Cursor result(tiling.result, tensors.result_origin, shape.channels, index,
                        cell * S - padding);
    float row_factors[kSpan], column_factors[Lanes::kColumns + kOverlap - 1];
    tiling.row_edges.fill(row_factors, tiling.source.first + index.row_tile * kRows);
    tiling.column_edges.fill(column_factors, cell + kFirstWindow);
#pragma unroll
    for (int r = 0; r < kRows * S; ++r) {
      AlignedVector<T, V> pixels[S];
#pragma unroll
      for (int c = 0; c < S; ++c) {
        auto accumulators = broadcast<V>(0.f);
#pragma unroll
        for (int n = 0; n < kOverlap * kOverlap; ++n) {
          const int w = r / S + n / kOverlap, u = n % kOverlap;
          const int tap_row = r - (w - (kOverlap - 1)) * S;
          const int tap_column = c + kShift - (u + kFirstWindow) * S;
          if (tap_row >= K || tap_column < 0 || tap_column >= K) continue;
#pragma unroll
          for (int i = 0; i < V; ++i) {
            const float factor = row_factors[w] * column_factors[u + i % Lanes::kColumns];
            Pool::accumulate_gradient(accumulators[i], grads[w][u][i], factor, argmaxes[w][u][i],
                                      tap_row * K + tap_column);
          }
        }
        pixels[c] = convert<T>(accumulators);
      }
      Lanes::write(result.get_row(tensors.result, r), pixels);
    }
  }
};

}  // namespace fastcnn::pool

// Pools of any window, stride and dilation. A thread computes one vector of result channels.
#include "common/launch.cuh"
#include "pool/reducers.cuh"

namespace fastcnn::pool {
namespace {

constexpr int kThreads = 256;

struct Range {
  int first, end;
};

struct Axis : PoolAxis {
  explicit Axis(const PoolAxis& axis)
      : PoolAxis(axis), stride_divisor(axis.stride), dilation_divisor(axis.dilation) {}

  __device__ __forceinline__ int get_window_start(int window) const {
    return window * stride - padding;
  }

  // A window's taps that lie in the image.
  __device__ __forceinline__ Range get_tap_range(int window) const {
    const int start = get_window_start(window);
    return {dilation_divisor.divide(max(-start, 0) + dilation - 1),
            min(dilation_divisor.divide(input_size - start + dilation - 1), kernel_size)};
  }

  // The windows whose first and last taps enclose a pixel.
  __device__ __forceinline__ Range get_window_range(int pixel) const {
    const int padded = pixel + padding;
    return {stride_divisor.divide(max(padded - (kernel_size - 1) * dilation, 0) + stride - 1),
            min(stride_divisor.divide(padded) + 1, output_size)};
  }

  Divisor stride_divisor, dilation_divisor;
};

struct Geometry {
  Axis rows, columns;
  Divisor result_rows, result_columns, vectors_per_pixel;
  int threads;
};

struct Pixel {
  int thread, image, row, column, vector_index;
};

template <typename Pool>
__device__ __forceinline__ void pool_forward_pixel(const PoolShape& shape, const Geometry& geometry,
                                                   const Tensors<typename Pool::Element>& tensors,
                                                   const Pixel& coordinates) {
  constexpr int V = Pool::kLanes;
  const Axis &rows = geometry.rows, &columns = geometry.columns;
  const Range row_range = rows.get_tap_range(coordinates.row),
              column_range = columns.get_tap_range(coordinates.column);

  const bool is_empty = row_range.first >= row_range.end || column_range.first >= column_range.end;
  const uint8_t first =
      is_empty ? kBlocked : row_range.first * columns.kernel_size + column_range.first;
  Pool pool = Pool::make_initial(shape, broadcast<V>(first));
  for (int r = row_range.first; r < row_range.end; ++r) {
    const int row = coordinates.image * rows.input_size + rows.get_window_start(coordinates.row) +
                    r * rows.dilation;
    const int first_pixel = row * columns.input_size + columns.get_window_start(coordinates.column);
#pragma unroll 4
    for (int t = column_range.first; t < column_range.end; ++t) {
      const int offset =
          (first_pixel + t * columns.dilation) * shape.channels + coordinates.vector_index * V;
      pool.merge(
          Pool::from_tap(load_if<V>(true, tensors.source + offset), r * columns.kernel_size + t));
    }
  }
  const float factor =
      get_row_factor(shape, coordinates.row) * get_column_factor(shape, coordinates.column);
  store_as_words(tensors.result + coordinates.thread * V, pool.get_values(broadcast<V>(factor)));
  if constexpr (Pool::kIsMax) {
    if (tensors.mask) store_as_words(tensors.mask + coordinates.thread * V, pool.get_mask());
  }
}

template <typename Pool>
__device__ __forceinline__ void pool_backward_pixel(const PoolShape& shape,
                                                    const Geometry& geometry,
                                                    const Tensors<typename Pool::Element>& tensors,
                                                    const Pixel& coordinates) {
  constexpr int V = Pool::kLanes;
  const Axis &rows = geometry.rows, &columns = geometry.columns;
  const Range row_range = rows.get_window_range(coordinates.row),
              column_range = columns.get_window_range(coordinates.column);

  auto accumulators = broadcast<V>(0.f);
#pragma unroll 1
  for (int w = row_range.first; w < row_range.end; ++w) {
    const auto tap_row = rows.dilation_divisor.divmod(coordinates.row - rows.get_window_start(w));
    if (Pool::kIsMax && tap_row.remainder != 0) continue;
#pragma unroll 1
    for (int u = column_range.first; u < column_range.end; ++u) {
      const auto tap_column =
          columns.dilation_divisor.divmod(coordinates.column - columns.get_window_start(u));
      if (Pool::kIsMax && tap_column.remainder != 0) continue;
      const int window = (coordinates.image * rows.output_size + w) * columns.output_size + u;
      const int offset = window * shape.channels + coordinates.vector_index * V;
      const auto grads = load_if<V>(true, tensors.source + offset);
      const auto argmaxes = load_if<V>(Pool::kIsMax, tensors.mask + (Pool::kIsMax ? offset : 0));
      const float factor = get_row_factor(shape, w) * get_column_factor(shape, u);
      const int position = tap_row.quotient * columns.kernel_size + tap_column.quotient;
#pragma unroll
      for (int i = 0; i < V; ++i)
        Pool::accumulate_gradient(accumulators[i], grads[i], factor, argmaxes[i], position);
    }
  }
  store_as_words(tensors.result + coordinates.thread * V,
                 convert<typename Pool::Element>(accumulators));
}

template <typename Pool, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    pool_generic(PoolShape shape, Geometry geometry, Tensors<typename Pool::Element> tensors) {
  sync_grid_dependency();
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= geometry.threads) return;
  const auto pixel = geometry.vectors_per_pixel.divmod(thread);
  const auto row = geometry.result_columns.divmod(pixel.quotient);
  const auto image = geometry.result_rows.divmod(row.quotient);
  const Pixel coordinates{thread, image.quotient, image.remainder, row.remainder, pixel.remainder};
  kBackward ? pool_backward_pixel<Pool>(shape, geometry, tensors, coordinates)
            : pool_forward_pixel<Pool>(shape, geometry, tensors, coordinates);
}

template <typename T, int V>
void launch_generic_kernel(const PoolCall& call) {
  const PoolShape& shape = call.shape;
  const int rows = call.is_backward ? shape.rows.input_size : shape.rows.output_size;
  const int columns = call.is_backward ? shape.columns.input_size : shape.columns.output_size;
  const int vectors_per_pixel = shape.channels / V,
            threads = shape.images * rows * columns * vectors_per_pixel;
  const Geometry geometry{Axis(shape.rows), Axis(shape.columns),        Divisor(rows),
                          Divisor(columns), Divisor(vectors_per_pixel), threads};
  dispatch_pool<T, V>(shape, [&](auto kind) {
    using Pool = typename decltype(kind)::type;
    launch(call.is_backward ? pool_generic<Pool, true> : pool_generic<Pool, false>,
           ceil_div(threads, kThreads), kThreads, 0, call.target, shape, geometry,
           call.get_tensors<T>());
  });
}

}  // namespace

void launch_generic(const PoolCall& call) {
  dispatch_dtype(call.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool is_vectorizable = call.shape.channels % kVectorWidth<T> == 0 && call.is_aligned();
    is_vectorizable ? launch_generic_kernel<T, kVectorWidth<T>>(call)
                    : launch_generic_kernel<T, 1>(call);
  });
}

}  // namespace fastcnn::pool

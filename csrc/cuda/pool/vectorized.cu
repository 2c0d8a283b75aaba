// Row tiles that load from global memory directly into registers, 16 bytes at a time.
#include "common/launch.cuh"
#include "pool/row_tiles.cuh"

namespace fastcnn::pool {
namespace {

constexpr int kThreads = 128;

template <typename Pass>
__global__ void __launch_bounds__(kThreads)
    pool_vectorized(PoolShape shape, Tiling tiling, Tensors<typename Pass::T> tensors,
                    int threads) {
  sync_grid_dependency();
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= threads) return;
  if constexpr (Pass::Lanes::kColumns > 1) shape.channels = 1;
  Pass::run(shape, tiling, {tensors.source, tensors.result, tensors.mask},
            tiling.get_tile_index<typename Pass::Lanes>(thread));
}

template <typename Pass>
void launch_pass(const PoolCall& call) {
  const Tiling tiling = Pass::make_tiling(call.shape);
  const int threads =
      call.shape.images * tiling.row_tiles.value * tiling.get_threads_per_row_tile();
  launch(pool_vectorized<Pass>, ceil_div(threads, kThreads), kThreads, 0, call.target, call.shape,
         tiling, call.get_tensors<typename Pass::T>(), threads);
}

template <typename T, typename Window, typename Lanes, int kRows>
void launch_lanes(const PoolCall& call) {
  dispatch_pool<T, Lanes::kChannels * Lanes::kColumns>(call.shape, [&](auto kind) {
    using Pool = typename decltype(kind)::type;
    call.is_backward ? launch_pass<BackwardPass<Pool, Window, Lanes, kRows>>(call)
                     : launch_pass<ForwardPass<Pool, Window, Lanes, kRows>>(call);
  });
}

template <typename T, typename Window>
void launch_window(const PoolCall& call) {
  if (call.shape.channels > 1) {
    launch_lanes<T, Window, ChannelLanes<kVectorWidth<T>>, 2>(call);
  } else {
    using Lanes = ColumnLanes<kVectorWidth<T> / Window::kStride, (Window::kSize - 1) / 2>;
    launch_lanes<T, Window, Lanes, 4>(call);
  }
}

}  // namespace

bool supports_vectorized(const PoolShape& shape) {
  if (!dispatch_window(shape, [](auto) {})) return false;
  if (shape.channels > 1) return shape.channels % get_vector_width(shape) == 0;
  const PoolAxis& columns = shape.columns;
  return columns.input_size % get_vector_width(shape) == 0 &&
         columns.padding == (columns.kernel_size - 1) / 2 &&
         columns.output_size * columns.stride == columns.input_size;
}

void launch_vectorized(const PoolCall& call) {
  dispatch_dtype(call.shape.dtype, [&](auto zero) {
    dispatch_window(call.shape,
                    [&](auto window) { launch_window<decltype(zero), decltype(window)>(call); });
  });
}

}  // namespace fastcnn::pool

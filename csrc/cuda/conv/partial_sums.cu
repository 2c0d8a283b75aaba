#include "common/launch.cuh"
#include "conv/partial_sums.cuh"

namespace fastcnn {
namespace {

constexpr int kThreads = 512;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    reduce_partials_kernel(const __grid_constant__ PartialSums params) {
  __shared__ float scratch[kThreads];
  sync_grid_dependency();
  reduce_partials<T>(params, blockIdx.x, gridDim.x, scratch);
}

}  // namespace

void launch_reduce_partials(LaunchTarget target, Dtype dtype, const PartialSums& params) {
  dispatch_dtype(dtype, [&](auto zero) {
    launch(reduce_partials_kernel<decltype(zero)>, ceil_div(params.get_sum_count(), kWarpSize),
           kThreads, 0, target, params);
  });
}

}  // namespace fastcnn

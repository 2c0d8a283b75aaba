// Splits a pool into launches, and selects the method that their addresses allow.
#include <algorithm>

#include "pool/reducers.cuh"

namespace fastcnn {
namespace pool {
namespace {

bool is_single_window(const PoolAxis& axis) {
  return axis.kernel_size == axis.input_size && axis.padding == 0 && axis.output_size == 1;
}

void launch_method(const PoolCall& call) {
  switch (call.shape.method) {
    case PoolMethod::global:
      return launch_global(call);
    case PoolMethod::vectors:
      if (call.is_aligned()) return launch_vectorized(call);
      [[fallthrough]];
    case PoolMethod::staged:
      if (supports_shared_memory(call.shape)) return launch_shared_memory(call);
      [[fallthrough]];
    case PoolMethod::any_size:
      return launch_generic(call);
  }
}

void launch_in_chunks(const PoolCall& call) {
  const PoolShape& shape = call.shape;
  const int64_t input_elements =
      int64_t{shape.rows.input_size} * shape.columns.input_size * shape.channels;
  const int64_t output_elements =
      int64_t{shape.rows.output_size} * shape.columns.output_size * shape.channels;
  const int64_t source_bytes =
      (call.is_backward ? output_elements : input_elements) * get_element_bytes(shape);
  const int64_t result_bytes =
      (call.is_backward ? input_elements : output_elements) * get_element_bytes(shape);
  for (int64_t image = 0; image < shape.images; image += shape.images_per_launch) {
    PoolCall chunk = call;
    chunk.shape.images = std::min<int64_t>(shape.images_per_launch, shape.images - image);
    chunk.source = static_cast<const char*>(call.source) + image * source_bytes;
    chunk.result = static_cast<char*>(call.result) + image * result_bytes;
    if (call.mask) chunk.mask += image * output_elements;
    launch_method(chunk);
  }
}

}  // namespace
}  // namespace pool

bool is_pool_method_supported(const PoolShape& shape) {
  switch (shape.method) {
    case PoolMethod::global:
      return !shape.is_max && pool::is_single_window(shape.rows) &&
             pool::is_single_window(shape.columns);
    case PoolMethod::vectors:
      return pool::supports_vectorized(shape);
    case PoolMethod::staged:
      return pool::supports_shared_memory(shape);
    default:
      return true;
  }
}

void pool_forward(LaunchTarget target, const PoolShape& shape, const void* x, void* y,
                  uint8_t* mask) {
  pool::launch_in_chunks({target, shape, false, x, y, mask});
}

void pool_backward(LaunchTarget target, const PoolShape& shape, const void* grad, void* dx,
                   uint8_t* mask) {
  pool::launch_in_chunks({target, shape, true, grad, dx, mask});
}

}  // namespace fastcnn

// The runtime calls that fastcnn makes, for one device with two multiprocessors and Hopper's
// limits.
#include <cuda_runtime.h>

#include <map>

namespace {

constexpr int kMultiprocessors = 2;
constexpr size_t kDefaultSharedBytes = 48 * 1024, kMaxSharedBytes = 227 * 1024;

std::map<const void*, size_t> shared_limits;
const char* last_error;

cudaError_t set_error(const char* error) {
  last_error = error;
  return error ? cudaErrorLaunchFailure : cudaSuccess;
}

bool is_within_limit(dim3 size, dim3 limit) {
  return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;
}

}  // namespace

cudaError_t emulator::launch(const cudaLaunchConfig_t& config, const void* kernel,
                             void (*thread)(const void*), const void* closure) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (!is_within_limit(grid, {0x7fffffff, 65535, 65535})) return set_error("invalid grid size");
  if (!is_within_limit(block, {1024, 1024, 64}) || block.x * block.y * block.z > 1024) {
    return set_error("invalid block size");
  }
  const size_t limit = shared_limits.try_emplace(kernel, kDefaultSharedBytes).first->second;
  if (config.dynamicSmemBytes > limit) return set_error("too much shared memory");
  return set_error(run_grid({grid, block, config.dynamicSmemBytes, thread, closure}));
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  if (static_cast<size_t>(bytes) > kMaxSharedBytes) return set_error("too much shared memory");
  shared_limits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) {
    *value = kMaxSharedBytes;
    return cudaSuccess;
  }
  *value = kMultiprocessors;
  return set_error(attribute == cudaDevAttrMultiProcessorCount ? nullptr
                                                               : "attribute not emulated");
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return set_error(device ? "invalid device" : nullptr); }

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t) { return last_error; }

// Device properties, each queried once. The GIL guards the caches: the executor holds it during
// a GPU launch.
#include <map>
#include <stdexcept>
#include <utility>

#include "common/launch.cuh"

namespace fastcnn {
namespace {

// Compiled for the same architectures as all other kernels, so its attributes apply to them too.
__global__ void probe_kernel() {}

struct DeviceProperties {
  int multiprocessor_count, max_shared_bytes;
  int ptx_version;  // 80 if a newer device runs sm_80's PTX.
};

const DeviceProperties& get_properties(int device) {
  static std::map<int, DeviceProperties> cache;
  if (const auto entry = cache.find(device); entry != cache.end()) return entry->second;

  const DeviceGuard guard(device);
  cudaFuncAttributes attributes;
  check_status(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(probe_kernel)));
  int count, shared_bytes;
  check_status(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  check_status(
      cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return cache[device] = {count, shared_bytes, attributes.ptxVersion};
}

}  // namespace

void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

int get_current_device() {
  int device;
  check_status(cudaGetDevice(&device));
  return device;
}

std::string probe_device() {
  try {
    get_properties(get_current_device());
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

int get_multiprocessor_count(int device) { return get_properties(device).multiprocessor_count; }

int get_max_shared_bytes(int device) { return get_properties(device).max_shared_bytes; }

bool supports_half_tiles(int device) { return get_properties(device).ptx_version >= 80; }

bool supports_pdl(int device) { return get_properties(device).ptx_version >= 90; }

void allow_shared_memory(const void* kernel, int device, size_t bytes) {
  // Static arrays count towards the default limit of 48 KB as well.
  if (bytes <= 16 * 1024) return;
  // Never lowered: a captured graph may hold a launch that needs more.
  static std::map<std::pair<const void*, int>, size_t> limits;
  size_t& limit = limits[{kernel, device}];
  if (bytes <= limit) return;
  check_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(bytes)));
  limit = bytes;
}

}  // namespace fastcnn

// Kernel launch, with programmatic dependent launch (PDL) where the device supports it.
//
// Define kernels in an unnamed namespace: AddressSanitizer checks only those kernels' shared
// arrays.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "common/runtime.h"

namespace fastcnn {

// Throws std::runtime_error unless `status` is success.
void check_status(cudaError_t status);

// Makes `device` current until destruction.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device), previous_(get_current_device()) {
    if (device_ != previous_) check_status(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (device_ != previous_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_, previous_;
};

// Whether the code loaded for `device` was compiled with sync_grid_dependency() enabled.
bool supports_pdl(int device);

// Raises `kernel`'s dynamic shared memory limit to `bytes`. `device` must be current.
void allow_shared_memory(const void* kernel, int device, size_t bytes);

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
            LaunchTarget target, const Arguments&... arguments) {
  const DeviceGuard guard(target.device);
  if (shared_bytes > 0) {
    allow_shared_memory(reinterpret_cast<const void*>(kernel), target.device, shared_bytes);
  }
  cudaLaunchAttribute pdl_attribute{};
  pdl_attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl_attribute.val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(target.stream);
  config.attrs = &pdl_attribute;
  config.numAttrs = supports_pdl(target.device) ? 1 : 0;
  check_status(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Every thread calls this before it touches global memory. From sm_90 on, a kernel starts while
// its predecessor in the stream still runs, which hides the launch's latency, and waits here.
// Use neither __restrict__ nor __ldg: the compiler may move such loads above the wait.
__device__ __forceinline__ void sync_grid_dependency() {
#if __CUDA_ARCH__ >= 900 || defined(FASTCNN_HOST_EMULATION)
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// The launch's `shared_bytes`, aligned to 16.
template <typename T>
__device__ __forceinline__ T* get_dynamic_shared() {
#ifdef FASTCNN_HOST_EMULATION
  return static_cast<T*>(emulator::get_dynamic_shared());
#else
  extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
#endif
}

}  // namespace fastcnn

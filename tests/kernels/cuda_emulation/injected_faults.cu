// Kernels with one injected fault each, which the emulator must detect, and a correct kernel.
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/launch.cuh"
#include "common/reductions.cuh"
#include "common/shared_copy.cuh"

namespace fastcnn {
namespace {

constexpr int kThreads = 64;

__global__ void correct(float* data) {
  sync_grid_dependency();
  float* staged = get_dynamic_shared<float>();
  staged[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = block_reduce(staged[kThreads - 1 - threadIdx.x]);
}

__global__ void global_overrun(float* data) {
  sync_grid_dependency();
  data[threadIdx.x + 1] = 0;
}

__global__ void static_shared_overrun(float* data) {
  sync_grid_dependency();
  __shared__ float staged[kThreads];
  float* cursor = staged;
  cursor[threadIdx.x + 1] = data[threadIdx.x];
}

__global__ void dynamic_shared_overrun(float* data) {
  sync_grid_dependency();
  get_dynamic_shared<float>()[threadIdx.x + 1] = data[threadIdx.x];
}

__global__ void misaligned_vector(float* data) {
  sync_grid_dependency();
  if (threadIdx.x == 0) store(data, load<4>(data + 1));
}

__global__ void misaligned_predicated_load(float* data) {
  sync_grid_dependency();
  data[threadIdx.x] = load_if<4>(threadIdx.x == 0, data + 1)[0];
}

__global__ void missing_barrier(float* data) {
  sync_grid_dependency();
  __shared__ float staged[kThreads];
  staged[threadIdx.x] = data[threadIdx.x];
  __syncwarp();
  data[threadIdx.x] = staged[kThreads - 1 - threadIdx.x];
}

__global__ void non_atomic_add(float* data) {
  sync_grid_dependency();
  data[0] += 1;
}

__global__ void early_return(float*) {
  sync_grid_dependency();
  if (threadIdx.x == 3) return;
  __syncthreads();
}

__global__ void missing_dependency_sync(float*) {}

const std::map<std::string, void (*)(float*)> kKernels = {
    {"correct", correct},
    {"global_overrun", global_overrun},
    {"static_shared_overrun", static_shared_overrun},
    {"dynamic_shared_overrun", dynamic_shared_overrun},
    {"misaligned_vector", misaligned_vector},
    {"misaligned_predicated_load", misaligned_predicated_load},
    {"missing_barrier", missing_barrier},
    {"non_atomic_add", non_atomic_add},
    {"early_return", early_return},
    {"missing_dependency_sync", missing_dependency_sync},
};

}  // namespace

// Runs kernel `name` on kThreads ones, and prints the first result or the launch's error.
extern "C" [[gnu::visibility("default")]] void run_kernel(const char* name) {
  std::vector<float> data(kThreads, 1);
  try {
    launch(kKernels.at(name), 1, kThreads, kThreads * sizeof(float), {}, data.data());
    std::fprintf(stderr, "result %g\n", data[0]);
  } catch (const std::runtime_error& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
}

}  // namespace fastcnn

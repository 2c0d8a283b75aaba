// Declarations shared by the kernels' headers and the Python bindings, with no CUDA types.
#pragma once

#include <cstdint>
#include <string>

namespace fastcnn {

enum class Dtype { float32, float16, bfloat16 };

// The mask byte of a max-pool window that passes no gradient.
constexpr uint8_t kBlocked = 255;

// The device index and the cudaStream_t of a launch.
struct LaunchTarget {
  int device;
  void* stream;
};

int get_current_device();

// Returns the error that prevents this build from running on the current device, or "".
std::string probe_device();

// Whether the code loaded for `device` was compiled with the float16 and bfloat16 tiles.
bool supports_half_tiles(int device);

int get_multiprocessor_count(int device);

// The maximum opt-in shared memory per block, including static arrays.
int get_max_shared_bytes(int device);

}  // namespace fastcnn

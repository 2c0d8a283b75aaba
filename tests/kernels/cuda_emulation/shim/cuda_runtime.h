// Replaces the toolkit's header: CUDA's keywords, intrinsics and kernel launch, for g++. Types and
// the half-precision headers come from the toolkit.
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>
#include <vector_functions.h>

#include <cassert>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>

#include "scheduler.h"
#include "warp_instructions.h"

#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#undef __shared__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

namespace emulator {
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   void (*thread)(const void*), const void* closure);
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const auto call = [&] { kernel(arguments...); };
  const auto thread = [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); };
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel), thread, &call);
}

inline void cudaGridDependencySynchronize() { emulator::record_dependency_sync(); }
inline void cudaTriggerProgrammaticLaunchCompletion() {}

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(unsigned mask = 0xffffffffu) { emulator::sync_warp(mask); }
inline void __threadfence() {}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  emulator::shuffle(mask, &value, sizeof value, source & 31);
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, emulator::get_lane() ^ lane_mask);
}

template <typename T>
T atomicAdd(T* address, std::common_type_t<T> amount) {
  T previous, sum;
  __atomic_load(address, &previous, __ATOMIC_RELAXED);
  sum = previous + amount;  // No other fiber runs in between.
  __atomic_store(address, &sum, __ATOMIC_RELAXED);
  return previous;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline float __fdividef(float a, float b) { return a / b; }

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

template <typename A, typename B>
std::common_type_t<A, B> min(A a, B b) {
  return b < a ? b : a;
}

template <typename A, typename B>
std::common_type_t<A, B> max(A a, B b) {
  return a < b ? b : a;
}

// As on a GPU, a failed assertion ends the launch and leaves the process alive.
#define __assert_fail(text, file, line, function) \
  emulator::abort_launch("device-side assert: " text)

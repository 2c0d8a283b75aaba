// One warp's GEMM on shared memory, with M = 32 and N = 8, 16 or 32.
//
// A is gathered: element (row, k) is a_rows[row][get_k_offset(k)]. So the same code serves fprop,
// wgrad and linear layers. Tiles hold floats. float16 and bfloat16 are exact in TF32, so they can
// use it too where the tiles of half_mma.cuh do not apply.
#pragma once

#include <type_traits>

#include "common/aligned_vector.cuh"
#include "common/indexing.cuh"
#include "common/launch.cuh"

namespace fastcnn {

constexpr int kMmaK = 8;  // The K of one tensor-core instruction.

// Turing has neither the TF32 instruction nor m16n8k16. There, every dtype takes float32
// multiply-adds.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasTf32 = false;
#else
constexpr bool kHasTf32 = true;
#endif

// How operands of type T are multiplied.
template <typename T, bool kOnTensorCores>
struct Arithmetic {
  using Element = T;
  static constexpr bool kTensorCores = kOnTensorCores && kHasTf32;
  static constexpr bool kHasHalfTiles = kTensorCores && sizeof(T) == 2;

  // Returns the value to store in a tile. Tensor cores truncate to TF32, so adding half an ulp
  // makes them round.
  static __device__ __forceinline__ float to_operand(float value) {
    if constexpr (kTensorCores && std::is_same_v<T, float>) {
      if (fabsf(value) < INFINITY) return __uint_as_float(__float_as_uint(value) + 0x1000u);
    }
    return value;
  }

  // Returns an operand as the MMA reads it.
  static __device__ __forceinline__ float truncate_operand(float operand) {
    return kTensorCores ? __uint_as_float(__float_as_uint(operand) & ~0x1fffu) : operand;
  }
};

template <typename Body>
void dispatch_arithmetic(Dtype dtype, bool tf32, Body&& body) {
  if (dtype == Dtype::float32 && !tf32) return body(Arithmetic<float, false>{});
  dispatch_dtype(dtype, [&](auto zero) { body(Arithmetic<decltype(zero), true>{}); });
}

// Returns the row pitch of B, in floats, that avoids bank conflicts.
__host__ __device__ constexpr int get_b_pitch(int columns) {
  return columns == 8 ? 8 : columns == 16 ? 24 : columns + 4;
}

#ifndef FASTCNN_HOST_EMULATION
__device__ __forceinline__ void mma_tf32(float (&fragment)[4], const float (&a)[4],
                                         const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(fragment[0]), "+f"(fragment[1]), "+f"(fragment[2]), "+f"(fragment[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}
#endif

// The 32 lanes form 8 thread groups of 4. A thread group owns four rows, and each of its lanes a
// quarter of the columns, in vectors that one instruction can store.
template <int kColumns, int kWidthN>
struct WarpAccumulator {
  static constexpr int kColumnsPerLane = kColumns / 4;
  static constexpr int kVectorWidthN = kWidthN;

  float accumulator[4][kColumnsPerLane] = {};

  static __device__ __forceinline__ int get_thread_group() { return threadIdx.x % kWarpSize / 4; }
  static __device__ __forceinline__ int get_lane_in_group() { return threadIdx.x % 4; }
  static __device__ __forceinline__ int get_column(int lane_column,
                                                   int group_lane = get_lane_in_group()) {
    return lane_column / kVectorWidthN * 4 * kVectorWidthN + group_lane * kVectorWidthN +
           lane_column % kVectorWidthN;
  }

  // Adds `values`, which has one per column, to each row.
  __device__ __forceinline__ void add_to_rows(const float* values) {
#pragma unroll
    for (int j = 0; j < kColumnsPerLane; ++j) {
#pragma unroll
      for (int row = 0; row < 4; ++row) accumulator[row][j] += values[get_column(j)];
    }
  }

  // Stores the accumulator to `tile`, with a thread group's rows 8 apart.
  __device__ __forceinline__ void store_to_shared(float* tile, int pitch) const {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
#pragma unroll
      for (int first = 0; first < kColumnsPerLane; first += kVectorWidthN) {
        AlignedVector<float, kVectorWidthN> vector;
#pragma unroll
        for (int j = 0; j < kVectorWidthN; ++j) vector[j] = accumulator[row][first + j];
        store(tile + (get_thread_group() + 8 * row) * pitch + get_column(first), vector);
      }
    }
  }
};

template <bool kTensorCores, int kColumns>
struct WarpMma : WarpAccumulator<kColumns, kColumns == 8 ? 2 : 4> {
  using Base = WarpAccumulator<kColumns, kColumns == 8 ? 2 : 4>;
  using Base::accumulator;
  using Base::get_column;
  using Base::get_lane_in_group;
  using Base::get_thread_group;
  using Base::kColumnsPerLane;
  using Base::kVectorWidthN;
  static constexpr int kTiles = kColumns / 8;

  // Accumulates [k, k + 8). `a_rows` are this thread group's rows, and `b_tile` starts at k = 0.
  // With kIsPartial, A is zeroed from `k_size` on, because a zero in B would not cancel an
  // infinity.
  template <bool kIsPartial = false, typename Offsets>
  __device__ __forceinline__ void accumulate(const float* const (&a_rows)[4], Offsets get_k_offset,
                                             const float* b_tile, int pitch, int k,
                                             int k_size = 0) {
    const auto load_a = [&](int row, int k_index, int offset) {
      return kIsPartial && k_index >= k_size ? 0.f : a_rows[row][offset];
    };
    if constexpr (kTensorCores) {
      const int low = k + get_lane_in_group(), high = low + 4;
      const int low_offset = get_k_offset(low), high_offset = get_k_offset(high);
      const float* b_lane =
          b_tile + get_column(get_thread_group() % 2 * kTiles, get_thread_group() / 2);
      const auto b_low = load<kTiles>(b_lane + low * pitch);
      const auto b_high = load<kTiles>(b_lane + high * pitch);
#pragma unroll
      for (int row = 0; row < 4; row += 2) {
        const float a[4] = {load_a(row, low, low_offset), load_a(row + 1, low, low_offset),
                            load_a(row, high, high_offset), load_a(row + 1, high, high_offset)};
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          float* const registers[4] = {&accumulator[row][tile], &accumulator[row][kTiles + tile],
                                       &accumulator[row + 1][tile],
                                       &accumulator[row + 1][kTiles + tile]};
          float fragment[4] = {*registers[0], *registers[1], *registers[2], *registers[3]};
          const float b[2] = {b_low[tile], b_high[tile]};
          mma_tf32(fragment, a, b);
#pragma unroll
          for (int i = 0; i < 4; ++i) *registers[i] = fragment[i];
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kMmaK; ++i) {
        const int k_index = k + i;
        if (kIsPartial && k_index >= k_size) break;
        const int offset = get_k_offset(k_index);
        const float a[4] = {a_rows[0][offset], a_rows[1][offset], a_rows[2][offset],
                            a_rows[3][offset]};
#pragma unroll
        for (int first = 0; first < kColumnsPerLane; first += kVectorWidthN) {
          const auto b = load<kVectorWidthN>(b_tile + k_index * pitch + get_column(first));
#pragma unroll
          for (int row = 0; row < 4; ++row) {
#pragma unroll
            for (int j = 0; j < kVectorWidthN; ++j) {
              accumulator[row][first + j] = fmaf(a[row], b[j], accumulator[row][first + j]);
            }
          }
        }
      }
    }
  }
};

}  // namespace fastcnn

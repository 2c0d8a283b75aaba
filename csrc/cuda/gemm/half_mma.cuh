// One warp's GEMM on float16 or bfloat16 tiles in shared memory, with M = 32 and N = 16 or 32.
//
// `ldmatrix` reads four 8x8 matrices. Lane 8 * i + r supplies the address of row r of matrix i, so
// rows can be gathered. It has no bank conflicts if those are an odd number of vectors apart.
#pragma once

#include <cuda_pipeline.h>

#include "gemm/warp_mma.cuh"

namespace fastcnn {

constexpr int kHalfMmaK = 16;
constexpr int kHalfWidth = 8;  // The elements in a vector.

template <typename T>
using HalfVector = AlignedVector<T, kHalfWidth>;

// The vectors from one row of a tile to the next, for a row of `vector_count`.
__host__ __device__ constexpr int get_half_pitch(int vector_count) { return vector_count | 1; }

#ifndef FASTCNN_HOST_EMULATION
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const void* row) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
#define FASTCNN_LDMATRIX(modifier)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];"  \
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3]) \
               : "r"(address)                                                               \
               : "memory")
  if constexpr (kTransposed) {
    FASTCNN_LDMATRIX(".trans");
  } else {
    FASTCNN_LDMATRIX("");
  }
#undef FASTCNN_LDMATRIX
}

template <typename T>
__device__ __forceinline__ void mma_half(float (&fragment)[4], const uint32_t (&a)[4],
                                         const uint32_t (&b)[2]) {
#define FASTCNN_MMA(type)                                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                       \
               ".f32 "                                                                      \
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                      \
               : "+f"(fragment[0]), "+f"(fragment[1]), "+f"(fragment[2]), "+f"(fragment[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, __half>) {
    FASTCNN_MMA("f16");
  } else {
    FASTCNN_MMA("bf16");
  }
#undef FASTCNN_MMA
}
#endif

// Starts an asynchronous copy of `global`, or stores zeros if it does not exist.
template <typename T>
__device__ __forceinline__ void copy_vector_async(HalfVector<T>* shared, const T* global,
                                                  bool exists) {
  if (exists) {
    __pipeline_memcpy_async(shared, global, sizeof *shared);
  } else {
    *reinterpret_cast<uint4*>(shared) = {};
  }
}

// The part of a 16x16 operand whose address this lane supplies. A tile's vectors lie along K, or
// along M or N if it is transposed. Either way, a matrix is `row` 0 to 7 of the other axis.
struct MatrixLane {
  int row, k_half, outer_half;  // `outer_half` is along M or N.

  static __device__ __forceinline__ MatrixLane get_for_a() {
    const int lane = threadIdx.x % kWarpSize;
    return {lane % 8, lane / 16, lane / 8 % 2};
  }
  static __device__ __forceinline__ MatrixLane get_for_b() {
    const int lane = threadIdx.x % kWarpSize;
    return {lane % 8, lane / 8 % 2, lane / 16};
  }

  // In vectors, for the operand that starts at (outer, k) in a tile with rows `pitch` apart.
  template <bool kTransposed>
  __device__ __forceinline__ int get_offset(int outer, int k, int pitch) const {
    return kTransposed ? (k + 8 * k_half + row) * pitch + outer / kHalfWidth + outer_half
                       : (outer + 8 * outer_half + row) * pitch + k / kHalfWidth + k_half;
  }
};

// With kWidthN = 2, B's columns are in their natural order. A larger one gives each lane that many
// consecutive columns of the result, and requires B to be stored as get_b_column() says.
template <int kColumns, int kWidthN = 2>
struct HalfWarpMma : WarpAccumulator<kColumns, kWidthN> {
  static __device__ __forceinline__ int get_b_column(int index) {
    return HalfWarpMma::get_column(index / 8 * 2 + index % 2, index % 8 / 2);
  }

  // Accumulates 16 values of k. The addresses are this lane's:
  // for rows 0 and 16 of A, and for column 0 of B. Column 16 of B is `b_stride` vectors further.
  template <bool kTransposeA, bool kTransposeB, typename T>
  __device__ __forceinline__ void accumulate(const HalfVector<T>* a_low,
                                             const HalfVector<T>* a_high, const HalfVector<T>* b,
                                             int b_stride) {
    uint32_t a_fragments[2][4], b_fragments[kColumns / 16][4];
    load_matrices<kTransposeA>(a_fragments[0], a_low);
    load_matrices<kTransposeA>(a_fragments[1], a_high);
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i)
      load_matrices<kTransposeB>(b_fragments[i], b + i * b_stride);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int tile = 0; tile < kColumns / 8; ++tile) {
        float* const top = &this->accumulator[2 * half][2 * tile];
        float* const bottom = &this->accumulator[2 * half + 1][2 * tile];
        const uint32_t* const words = &b_fragments[tile / 2][tile % 2 * 2];
        const uint32_t b_fragment[2] = {words[0], words[1]};
        float fragment[4] = {top[0], top[1], bottom[0], bottom[1]};
        mma_half<T>(fragment, a_fragments[half], b_fragment);
        top[0] = fragment[0], top[1] = fragment[1];
        bottom[0] = fragment[2], bottom[1] = fragment[3];
      }
    }
  }
};

}  // namespace fastcnn

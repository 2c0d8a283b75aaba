// Copies the chunks of a GEMM's operands to shared memory.
#pragma once

#include "common/activation.cuh"
#include "common/strided.cuh"
#include "gemm/half_mma.cuh"

namespace fastcnn {

constexpr int kGemmThreads = 256;
constexpr int kChunkElements = 4096;  // Of each operand, in shared memory at a time.

// A row-major matrix. If `relu_output` is not null, elements where it is <= 0 read as zero.
struct Matrix {
  const void* values;
  const void* relu_output;
  int rows, columns;
  bool vectorized;  // Every vector of four elements is aligned.

  static Matrix make(const void* values, const void* relu_output, int rows, int columns) {
    return {values, relu_output, rows, columns,
            columns % 4 == 0 && is_aligned(values) && is_aligned(relu_output)};
  }
};

// A thread's part of a kRows x kColumns chunk, prefetched while the previous chunk is multiplied.
// With kTransposed, the chunk's rows are the matrix's columns.
template <typename Math, int kRows, int kColumns, bool kTransposed, bool kIsMasked>
struct Chunk {
  using T = typename Math::Element;
  static constexpr int kVectorCount = kChunkElements / 4 / kGemmThreads;

  AlignedVector<T, 4> values[kVectorCount] = {}, relu_outputs[kVectorCount] = {};

  // Consecutive lanes read consecutive addresses, and a thread's vectors have a constant stride.
  static constexpr int kRowStep = kTransposed ? 0 : 4 * kGemmThreads / kColumns;
  static constexpr int kColumnStep = kTransposed ? 4 * kGemmThreads / kRows : 0;
  static __device__ __forceinline__ int get_row() {
    return kTransposed ? threadIdx.x % kRows : threadIdx.x / (kColumns / 4);
  }
  static __device__ __forceinline__ int get_column() {
    return 4 * (kTransposed ? threadIdx.x / kRows : threadIdx.x % (kColumns / 4));
  }

  __device__ __forceinline__ void read(const Matrix& matrix, int first_row, int first_column) {
    first_row += get_row();
    first_column += get_column();
    const int rows = (kTransposed ? matrix.columns : matrix.rows) - first_row;
    const int columns = (kTransposed ? matrix.rows : matrix.columns) - first_column;
    const int64_t offset = int64_t{kTransposed ? first_column : first_row} * matrix.columns +
                           (kTransposed ? first_row : first_column);
    dispatch_bool(!kTransposed && matrix.vectorized, [&](auto vectorized) {
      const auto load_vectors = [&](const void* tensor,
                                    AlignedVector<T, 4>(&vectors)[kVectorCount]) {
        const T* first = static_cast<const T*>(tensor) + offset;
#pragma unroll
        for (int index = 0; index < kVectorCount;
             ++index, first += (kRowStep + kColumnStep) * matrix.columns) {
          const int count = index * kRowStep < rows ? columns - index * kColumnStep : 0;
          vectors[index] =
              load_strided<4, vectorized>(first, kTransposed ? matrix.columns : 1, count);
        }
      };
      load_vectors(matrix.values, values);
      if (kIsMasked && matrix.relu_output) load_vectors(matrix.relu_output, relu_outputs);
    });
  }

  __device__ __forceinline__ void write(const Matrix& matrix, float* tile, int pitch) const {
#pragma unroll
    for (int index = 0; index < kVectorCount; ++index) {
      AlignedVector<float, 4> vector;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool is_active =
            !(kIsMasked && matrix.relu_output) || is_relu_active(to_float(relu_outputs[index][i]));
        vector[i] = is_active ? Math::to_operand(to_float(values[index][i])) : 0.f;
      }
      store(tile + (get_row() + index * kRowStep) * pitch + get_column() + index * kColumnStep,
            vector);
    }
  }
};

// A thread's part of a kRows x kColumns chunk that keeps its 16-bit type and the matrix's
// orientation. Aligned vectors with no mask bypass the registers.
template <typename T, int kRows, int kColumns, bool kIsMasked>
struct HalfChunk {
  static constexpr int kRowVectors = kColumns / kHalfWidth, kPitch = get_half_pitch(kRowVectors);
  static constexpr int kRowStep = kGemmThreads / kRowVectors, kVectorCount = kRows / kRowStep;
  static constexpr int kSize = kRows * kPitch;  // In vectors.

  HalfVector<T> values[kVectorCount] = {}, relu_outputs[kVectorCount] = {};

  static __device__ __forceinline__ bool has_mask(const Matrix& matrix) {
    return kIsMasked && matrix.relu_output;
  }
  static __device__ __forceinline__ bool is_vectorized(const Matrix& matrix) {
    return matrix.vectorized && matrix.columns % kHalfWidth == 0;
  }
  static __device__ __forceinline__ HalfVector<T>* get_target(HalfVector<T>* tile, int index) {
    return tile + (threadIdx.x / kRowVectors + index * kRowStep) * kPitch +
           threadIdx.x % kRowVectors;
  }

  __device__ __forceinline__ void start_copy(const Matrix& matrix, int first_row, int first_column,
                                             HalfVector<T>* tile) {
    const int row = first_row + threadIdx.x / kRowVectors,
              column = first_column + threadIdx.x % kRowVectors * kHalfWidth;
    dispatch_bool(is_vectorized(matrix), [&](auto vectorized) {
#pragma unroll
      for (int index = 0; index < kVectorCount; ++index) {
        const int64_t offset = int64_t{row + index * kRowStep} * matrix.columns + column;
        const int count = row + index * kRowStep < matrix.rows ? matrix.columns - column : 0;
        const T* const source = static_cast<const T*>(matrix.values) + offset;
        if (vectorized && !has_mask(matrix)) {
          copy_vector_async(get_target(tile, index), source, count > 0);
          continue;
        }
        values[index] = load_strided<kHalfWidth, vectorized>(source, 1, count);
        if (has_mask(matrix)) {
          relu_outputs[index] = load_strided<kHalfWidth, vectorized>(
              static_cast<const T*>(matrix.relu_output) + offset, 1, count);
        }
      }
    });
  }

  // The tile is readable after this and wait_for_shared_copies().
  __device__ __forceinline__ void finish_copy(const Matrix& matrix, HalfVector<T>* tile) {
    if (is_vectorized(matrix) && !has_mask(matrix)) return;
#pragma unroll
    for (int index = 0; index < kVectorCount; ++index) {
#pragma unroll
      for (int i = 0; i < kHalfWidth; ++i) {
        if (has_mask(matrix) && !is_relu_active(to_float(relu_outputs[index][i])))
          values[index][i] = from_float<T>(0);
      }
      store_as_words(get_target(tile, index)->values, values[index]);
    }
  }
};

}  // namespace fastcnn

// One block's tile of C = A * B. Its eight warps divide the tile, and then K.
#pragma once

#include "common/shared_copy.cuh"
#include "gemm/chunks.cuh"

namespace fastcnn {

// Two buffers of two 16-bit chunks, in their tallest shape. Float chunks take less.
constexpr int kGemmSharedBytes = 2 * 2 * 128 * get_half_pitch(32 / kHalfWidth) * 16;

struct GemmParams {
  Matrix a, b;
  const void* bias;
  bool relu;
  void* c;
  float* partials;  // [split][m][n], written instead of `c` if splits > 1.
  int m, n, k;
  int tile, splits, k_per_split;
  Divisor tiles_m, tiles_n;

  __host__ __device__ int get_block_count() const {
    return c ? tiles_m.value * tiles_n.value * splits : 0;
  }
};

template <typename T>
__device__ __forceinline__ void write_result(const GemmParams& params, int row, int column,
                                             AlignedVector<float, 4> accumulator) {
  const int count = params.n - column;
  AlignedVector<T, 4> bias{};
  if (params.bias)
    bias = load_strided<4, false>(static_cast<const T*>(params.bias) + column, 1, count);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    accumulator[i] += to_float(bias[i]);
    if (params.relu) accumulator[i] = relu(accumulator[i]);
  }
  store_any_layout(static_cast<T*>(params.c) + int64_t{row} * params.n + column, 1, count,
                   convert<T>(accumulator));
}

enum class Pass { forward, input_gradient, weight_gradient };

// The part of the GEMM that a warp computes: 32 x 32 elements of a tile, over one slice of K.
template <int kTile>
struct WarpTile {
  static constexpr int kChunkK = kChunkElements / kTile, kWarpsPerSide = kTile / kWarpSize;
  static constexpr int kSlices = kGemmThreads / kWarpSize / (kWarpsPerSide * kWarpsPerSide);

  __device__ __forceinline__ WarpTile(const GemmParams& params, int block) {
    const auto [rest, tile_row] = params.tiles_m.divmod(block);
    const auto [split_index, tile_column] = params.tiles_n.divmod(rest);
    const int warp = threadIdx.x / kWarpSize;
    split = split_index, first_row = tile_row * kTile, first_column = tile_column * kTile;
    begin = split * params.k_per_split, end = min(params.k, begin + params.k_per_split);
    slice = warp / (kWarpsPerSide * kWarpsPerSide);
    row = warp % kWarpsPerSide * kWarpSize;
    column = warp / kWarpsPerSide % kWarpsPerSide * kWarpSize;
    is_idle = first_row + row >= params.m || first_column + column >= params.n;
  }

  int split, first_row, first_column, begin, end;  // The block's. [begin, end) is its range of K.
  int slice, row, column;                          // The warp's, within the block.
  bool is_idle;
};

template <typename Math, Pass kPass, int kTile>
__device__ __forceinline__ auto multiply_float_chunks(const GemmParams& params,
                                                      const WarpTile<kTile>& tile) {
  using Mma = WarpMma<Math::kTensorCores, kWarpSize>;
  constexpr int kChunkK = WarpTile<kTile>::kChunkK, kSlices = WarpTile<kTile>::kSlices;
  constexpr bool kTransposeA = kPass == Pass::weight_gradient;
  constexpr int kAPitch = kTransposeA ? kTile + 8 : kChunkK + 4, kBPitch = get_b_pitch(kTile);

  float* const shared_b = get_dynamic_shared<float>();
  float* const shared_a = shared_b + kChunkK * kBPitch;
  const float* a_rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    a_rows[i] =
        shared_a + (tile.row + Mma::get_thread_group() + 8 * i) * (kTransposeA ? 1 : kAPitch);
  }
  const auto get_k_offset = [](int k) { return kTransposeA ? k * kAPitch : k; };

  Chunk<Math, kTransposeA ? kChunkK : kTile, kTransposeA ? kTile : kChunkK, false,
        kPass != Pass::forward>
      a_chunk;
  Chunk<Math, kChunkK, kTile, kPass == Pass::forward, false> b_chunk;
  Mma mma;
  // The first iteration only prefetches.
#pragma unroll 1
  for (int first = tile.begin - kChunkK; first < tile.end; first += kChunkK) {
    if (first >= tile.begin) {
      a_chunk.write(params.a, shared_a, kAPitch);
      b_chunk.write(params.b, shared_b, kBPitch);
      __syncthreads();
    }
    if (const int next = first + kChunkK; next < tile.end) {
      a_chunk.read(params.a, kTransposeA ? next : tile.first_row,
                   kTransposeA ? tile.first_row : next);
      b_chunk.read(params.b, next, tile.first_column);
    }
    if (first < tile.begin) continue;
    const int k_size = tile.is_idle ? 0 : min(kChunkK, tile.end - first);
#pragma unroll 1
    for (int k = tile.slice * kMmaK; k < k_size; k += kSlices * kMmaK) {
      mma.accumulate(a_rows, get_k_offset, shared_b + tile.column, kBPitch, k);
    }
    __syncthreads();
  }
  return mma;
}

// A chunk is copied into one of two buffers while the chunk in the other is multiplied.
template <typename T, Pass kPass, int kTile>
__device__ __forceinline__ auto multiply_half_chunks(const GemmParams& params,
                                                     const WarpTile<kTile>& tile) {
  constexpr int kChunkK = WarpTile<kTile>::kChunkK, kSlices = WarpTile<kTile>::kSlices;
  constexpr bool kTransposeA = kPass == Pass::weight_gradient, kTransposeB = kPass != Pass::forward;
  using AChunk = HalfChunk<T, kTransposeA ? kChunkK : kTile, kTransposeA ? kTile : kChunkK,
                           kPass != Pass::forward>;
  using BChunk = HalfChunk<T, kTransposeB ? kChunkK : kTile, kTransposeB ? kTile : kChunkK, false>;
  constexpr int kBufferSize = AChunk::kSize + BChunk::kSize;
  static_assert(2 * kBufferSize * sizeof(HalfVector<T>) <= kGemmSharedBytes);

  auto* const shared = get_dynamic_shared<HalfVector<T>>();
  const auto get_a = [&](int row, int k) {
    return MatrixLane::get_for_a().get_offset<kTransposeA>(tile.row + row, k, AChunk::kPitch);
  };
  const auto get_b = [&](int k) {
    return AChunk::kSize +
           MatrixLane::get_for_b().get_offset<kTransposeB>(tile.column, k, BChunk::kPitch);
  };
  AChunk a_chunk;
  BChunk b_chunk;
  HalfWarpMma<kWarpSize> mma;
  // The first iteration only copies.
#pragma unroll 1
  for (int first = tile.begin - kChunkK, buffer = 0; first < tile.end;
       first += kChunkK, buffer ^= 1) {
    const HalfVector<T>* const current = shared + buffer * kBufferSize;
    HalfVector<T>* const next_a = shared + (buffer ^ 1) * kBufferSize;
    HalfVector<T>* const next_b = next_a + AChunk::kSize;
    const int next = first + kChunkK;
    if (next < tile.end) {
      a_chunk.start_copy(params.a, kTransposeA ? next : tile.first_row,
                         kTransposeA ? tile.first_row : next, next_a);
      b_chunk.start_copy(params.b, kTransposeB ? next : tile.first_column,
                         kTransposeB ? tile.first_column : next, next_b);
    }
    const int k_size = tile.is_idle || first < tile.begin ? 0 : min(kChunkK, tile.end - first);
#pragma unroll 1
    for (int k = tile.slice * kHalfMmaK; k < k_size; k += kSlices * kHalfMmaK) {
      mma.accumulate<kTransposeA, kTransposeB>(current + get_a(0, k), current + get_a(16, k),
                                               current + get_b(k),
                                               kTransposeB ? 16 / kHalfWidth : 16 * BChunk::kPitch);
    }
    if (next < tile.end) {
      a_chunk.finish_copy(params.a, next_a);
      b_chunk.finish_copy(params.b, next_b);
    }
    wait_for_shared_copies();
  }
  return mma;
}

// Forward is x * weight', the input gradient grad * weight, and the weight gradient grad' * x.
template <typename Math, Pass kPass, int kTile>
__device__ __forceinline__ void run_gemm_tile(const GemmParams& params, int block) {
  constexpr int kSlices = WarpTile<kTile>::kSlices, kBPitch = get_b_pitch(kTile);
  const WarpTile<kTile> tile(params, block);
  const int first_row = tile.first_row, first_column = tile.first_column;
  const auto mma = [&] {
    if constexpr (Math::kHasHalfTiles) {
      return multiply_half_chunks<typename Math::Element, kPass>(params, tile);
    } else {
      return multiply_float_chunks<Math, kPass>(params, tile);
    }
  }();

  float* const shared_floats = get_dynamic_shared<float>();
  mma.store_to_shared(shared_floats + (tile.slice * kTile + tile.row) * kBPitch + tile.column,
                      kBPitch);
  __syncthreads();
#pragma unroll
  for (int item = threadIdx.x; item < kTile * kTile / 4; item += kGemmThreads) {
    const int row = item / (kTile / 4), column = item % (kTile / 4) * 4;
    if (first_row + row >= params.m) break;
    AlignedVector<float, 4> accumulator{};
#pragma unroll
    for (int other_slice = 0; other_slice < kSlices; ++other_slice) {
      const auto vector = load<4>(shared_floats + (other_slice * kTile + row) * kBPitch + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) accumulator[i] += vector[i];
    }
    if (params.splits == 1) {
      write_result<typename Math::Element>(params, first_row + row, first_column + column,
                                           accumulator);
    } else {
      const int offset =
          (tile.split * params.m + first_row + row) * params.n + first_column + column;
      store_any_layout(params.partials + offset, 1, params.n - first_column - column, accumulator);
    }
  }
}

template <typename Math, Pass kPass>
__device__ __forceinline__ void run_gemm(const GemmParams& params, int block) {
  if (params.tile == 32) return run_gemm_tile<Math, kPass, 32>(params, block);
  run_gemm_tile<Math, kPass, 64>(params, block);
}

}  // namespace fastcnn

// Row tiles for rows that are not whole vectors. A band of rows, or a few whole images, is
// contiguous, so a block copies it with 16-byte accesses and makes narrow ones in shared memory.
#include <algorithm>

#include "common/launch.cuh"
#include "pool/row_tiles.cuh"

namespace fastcnn::pool {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;
constexpr int kTileBytes = 20 * 1024;  // Ten blocks per multiprocessor hide memory latency.
constexpr int kMaxTileBytes = 96 * 1024;
constexpr int kAlignmentBytes = 128;         // Bounds the padding that get_staging_bytes() adds.
constexpr int kBlocksPerMultiprocessor = 4;  // Small problems use smaller tiles to reach this.

// A block takes `images` whole images, or `row_tiles` row tiles of one image.
struct BlockTiling {
  int images, row_tiles;
  Divisor bands;                   // Of an image.
  int result_offset, mask_offset;  // Offsets in shared memory.
};

struct ElementRange {
  int start, count;
};

__device__ __forceinline__ ElementRange get_element_range(const RowRange& range, int image,
                                                          int images, int row_tile, int row_tiles) {
  const int top = range.first + row_tile * range.step;
  const int bottom = min(top + (row_tiles - 1) * range.step + range.span, range.rows);
  const int first = min(max(top, 0), range.rows);
  return {(image * range.rows + first) * range.row_elements,
          ((images - 1) * range.rows + bottom - first) * range.row_elements};
}

template <typename Pass, bool kOneChannel>
__global__ void __launch_bounds__(kThreads)
    pool_shared_memory(PoolShape shape, Tiling tiling, BlockTiling block_tiling,
                       Tensors<typename Pass::T> global) {
  sync_grid_dependency();
  if constexpr (kOneChannel) shape.channels = 1;  // Taps are then at constant offsets.
  const auto tile = block_tiling.bands.divmod(blockIdx.x);
  const int image = tile.quotient * block_tiling.images,
            row_tile = tile.remainder * block_tiling.row_tiles;
  const int images = min(block_tiling.images, static_cast<int>(shape.images) - image);
  const int row_tiles = min(block_tiling.row_tiles, tiling.row_tiles.value - row_tile);
  const ElementRange source = get_element_range(tiling.source, image, images, row_tile, row_tiles);
  const ElementRange result = get_element_range(tiling.result, image, images, row_tile, row_tiles);

  unsigned char* buffer = get_dynamic_shared<unsigned char>();
  Tensors<typename Pass::T> shared{
      copy_to_shared_async(buffer, global.source + source.start, source.count),
      match_alignment(buffer + block_tiling.result_offset, global.result + result.start), nullptr,
      source.start, result.start};
  if constexpr (Pass::kReadsMask) {
    shared.mask = copy_to_shared_async(buffer + block_tiling.mask_offset,
                                       global.mask + source.start, source.count);
  } else if constexpr (Pass::kWritesMask) {
    shared.mask = match_alignment(buffer + block_tiling.mask_offset,
                                  global.mask + (global.mask ? result.start : 0));
  }
  wait_for_shared_copies();

  const int first = (image * tiling.row_tiles.value + row_tile) * tiling.get_threads_per_row_tile();
  const int end = first + images * row_tiles * tiling.get_threads_per_row_tile();
#pragma unroll 1
  for (int thread = first + threadIdx.x; thread < end; thread += kThreads) {
    Pass::run(shape, tiling, shared, tiling.get_tile_index<typename Pass::Lanes>(thread));
  }
  __syncthreads();

  copy_to_global(global.result + result.start, shared.result, result.count);
  if (Pass::kWritesMask && global.mask) {
    copy_to_global(global.mask + result.start, shared.mask, result.count);
  }
}

// Returns the maximum number of elements in a block's tile.
int64_t count_max_elements(const RowRange& range, int images, int row_tiles) {
  const int rows = std::min((row_tiles - 1) * range.step + range.span, range.rows);
  return (int64_t{images - 1} * range.rows + rows) * range.row_elements;
}

template <typename Pass>
int64_t get_tile_bytes(const Tiling& tiling, int images, int row_tiles) {
  constexpr int kElementBytes = sizeof(typename Pass::T);
  return count_max_elements(tiling.source, images, row_tiles) * (kElementBytes + Pass::kReadsMask) +
         count_max_elements(tiling.result, images, row_tiles) * (kElementBytes + Pass::kWritesMask);
}

template <typename Pass>
void launch_pass(const PoolCall& call) {
  using T = typename Pass::T;
  const Tiling tiling = Pass::make_tiling(call.shape);
  const int64_t images = call.shape.images, row_tiles = tiling.row_tiles.value;

  const int64_t target_blocks =
      kBlocksPerMultiprocessor * get_multiprocessor_count(call.target.device);
  const int64_t max_row_tiles = std::max<int64_t>(images * row_tiles / target_blocks,
                                                  kThreads / tiling.get_threads_per_row_tile());
  const int64_t image_bytes = get_tile_bytes<Pass>(tiling, 1, row_tiles);
  const int64_t row_tiles_per_block =
      std::max<int64_t>(std::min(max_row_tiles, kTileBytes * row_tiles / image_bytes), 1);

  BlockTiling block_tiling;
  block_tiling.images = std::max<int64_t>(row_tiles_per_block / row_tiles, 1);
  block_tiling.row_tiles = ceil_div(row_tiles, ceil_div(row_tiles, row_tiles_per_block));
  block_tiling.bands = Divisor(ceil_div(row_tiles, block_tiling.row_tiles));
  const int source_count =
      count_max_elements(tiling.source, block_tiling.images, block_tiling.row_tiles);
  const int result_count =
      count_max_elements(tiling.result, block_tiling.images, block_tiling.row_tiles);
  block_tiling.result_offset = get_staging_bytes<T>(source_count);
  block_tiling.mask_offset = block_tiling.result_offset + get_staging_bytes<T>(result_count);
  const int mask_count = Pass::kReadsMask * source_count + Pass::kWritesMask * result_count;

  launch(
      call.shape.channels == 1 ? pool_shared_memory<Pass, true> : pool_shared_memory<Pass, false>,
      ceil_div(images, block_tiling.images) * block_tiling.bands.value, kThreads,
      block_tiling.mask_offset + get_staging_bytes<uint8_t>(mask_count), call.target, call.shape,
      tiling, block_tiling, call.get_tensors<T>());
}

// Calls `body` with the shape's forward and backward passes.
template <typename Body>
void dispatch_passes(const PoolShape& shape, Body&& body) {
  dispatch_dtype(shape.dtype, [&](auto zero) {
    dispatch_pool<decltype(zero), 1>(shape, [&](auto kind) {
      dispatch_window(shape, [&](auto window) {
        using Pool = typename decltype(kind)::type;
        body(ForwardPass<Pool, decltype(window), ChannelLanes<1>, kRows>{},
             BackwardPass<Pool, decltype(window), ChannelLanes<1>, kRows>{});
      });
    });
  });
}

template <typename Pass>
bool fits_one_row_tile(Pass, const PoolShape& shape) {
  return get_tile_bytes<Pass>(Pass::make_tiling(shape), 1, 1) <=
         std::min(kMaxTileBytes, shape.max_shared_bytes - kAlignmentBytes);
}

}  // namespace

bool supports_shared_memory(const PoolShape& shape) {
  bool fits = false;
  dispatch_passes(shape, [&](auto forward, auto backward) {
    fits = fits_one_row_tile(forward, shape) && fits_one_row_tile(backward, shape);
  });
  return fits;
}

void launch_shared_memory(const PoolCall& call) {
  dispatch_passes(call.shape, [&](auto forward, auto backward) {
    call.is_backward ? launch_pass<decltype(backward)>(call) : launch_pass<decltype(forward)>(call);
  });
}

}  // namespace fastcnn::pool

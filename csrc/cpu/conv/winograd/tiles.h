// Applies the Winograd transforms to the tiles of a batch of images.
#pragma once

#include "conv/winograd/guard.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

// Each pass has two schedules. If the transformed weights are small, they are shared, and each
// worker runs all stages on blocks of tiles in its own L2. Large weights would stream from memory
// for each block, so then the transformed tiles are shared and the weights are partitioned.
constexpr Index kMinBlockTiles = 4 * kTileRows, kMaxBlockTiles = 16 * kTileRows;
constexpr Index kMaxSharedTiles = 192;  // The block size if tiles are shared.
constexpr Index kMaxWeightsPerL2 = 3;   // Shared weights' maximum size, in L2 capacities.

constexpr Index kChunkChannels = 64;  // The number of channels transformed together.

// One matrix per Winograd position, with at most kChunkChannels columns.
struct Matrices {
  float* data;
  Index position_stride, row_stride;

  // An odd number of cache lines avoids cache set conflicts between positions.
  static Index get_padded_stride(Index rows, Index width) {
    return (ceil_div(rows * width, kCacheLineFloats) | 1) * kCacheLineFloats;
  }

  float* at(Index position, Index row = 0) const {
    return data + position * position_stride + row * row_stride;
  }
  Matrices from(Index row) const { return {at(0, row), position_stride, row_stride}; }
  std::span<const float> rows(Index position, Index count) const {
    return {at(position), std::size_t(count * row_stride)};
  }
};

// Several Matrices of one shape, in `memory` or else in scratch memory.
class MatrixSets {
 public:
  MatrixSets(Index sets, Index positions, Index rows, Index width, float* memory = nullptr)
      : width_(width),
        position_stride_(Matrices::get_padded_stride(rows, width)),
        set_stride_(positions * position_stride_),
        data_(memory ? memory : scratch_.emplace(sets * set_stride_).data()) {}

  Matrices operator[](Index set) const {
    return {data_ + set * set_stride_, position_stride_, width_};
  }
  Index set_stride() const { return set_stride_; }

 private:
  Index width_, position_stride_, set_stride_;
  std::optional<Scratch<float>> scratch_;
  float* data_;
};

template <class Algorithm>
class TileTransformer {
  static constexpr int kTile = Algorithm::kTile, kInputSize = Algorithm::kInputSize;
  template <int kWidth>
  static constexpr Pair kShape = Algorithm::template kShape<kWidth>;

 public:
  static constexpr Pair kSize = kShape<kTile>;

  explicit TileTransformer(const Grid& grid)
      : grid_(grid), scratch_(kStagedTiles * Algorithm::kPositions * kChunkChannels) {}

  // The footprint of the input tiles. The first tile starts at `origin`.
  static Footprint get_input_tile_footprint(Pair origin) {
    return {kSize, origin, kShape<kInputSize>};
  }

  // Calls `body(transformer, chunk, tiles, worker)` in parallel for all channel chunks of `block`.
  template <class Body>
  static void parallel_for_chunks(const Grid& grid, Range block, Index chunks,
                                  ParallelContext context, const Body& body) {
    const Index size = block.size();
    context.run([&](int worker) {
      const TileTransformer tiles(grid);
      const Range partition = context.get_partition(chunks * size, worker);
      for (Index item = partition.begin; item < partition.end;) {
        const Index first = item % size, count = std::min(size - first, partition.end - item);
        body(tiles, item / size, shift_range({first, first + count}, block.begin), worker);
        item += count;
      }
    });
  }

  // Where an input transform stores each tile's peaks, if Algorithm::kMixesWindows.
  struct PeakOutput {
    TilePeaks* peaks;
    const float* channel_scales = nullptr;  // From the first channel of the range, or null.
  };

  // In each transform, a tile corresponds to one row of the matrices.

  void transform_input(const ImageReader& source, Pair origin, Range tiles, Range channels,
                       Matrices to, PeakOutput peaks) const {
    transform_tiles<kInputSize, typename Algorithm::InputTransform>(
        source, get_input_tile_footprint(origin), tiles, channels, to, peaks,
        [](Pixels<const float>, Pair) {});
  }

  // Also calls `observe(pixels, size)` for each rectangle of the gradient.
  template <class Observe>
  void transform_gradient(const ImageReader& gradient, Range tiles, Range channels, Matrices to,
                          PeakOutput peaks, const Observe& observe) const {
    transform_tiles<kTile, typename Algorithm::FilterTransform>(
        gradient, Footprint::make_tiling(kSize), tiles, channels, to, peaks, observe);
  }

  // `first_row` is the row of the first tile in the PeakTable of `recomputer`.
  void transform_output(Matrices from, Range tiles, Range channels, const ImageWriter& writer,
                        WindowRecomputer& recomputer, Index first_row) const {
    const Footprint footprint = Footprint::make_tiling(kSize);
    alignas(64) float discarded[kChunkChannels];
    grid_.for_each_rectangle(tiles, kStagedTiles, [&](const Region& cells, Index first) {
      const Region region = footprint.get_region(cells).clip_to(writer.size());
      const Pixels<float> sums = writer.get_destination(region, channels, scratch_.data());
      const float* row = from.at(0, first - tiles.begin);
      FiniteCheck check;
      for_each_tile<kTile>(cells, footprint, region, sums, discarded, [&](float* const* pixels) {
        check.add(transform_output_tile(row, from.position_stride, channels.size(), pixels));
        row += from.row_stride;
      });
      const bool all_finite = check.all_finite();
      if (Algorithm::kMixesWindows || !all_finite) {
        recomputer.correct_outputs(
            {cells, first_row + first - tiles.begin, region, channels, sums, all_finite});
      }
      writer.write(region, channels, sums);
    });
  }

 private:
  // Calls `body(addresses)` for each tile. Pixels outside `region` have the address `outside`.
  template <int kExtent, class T, class Body>
  static FASTCNN_INLINE void for_each_tile(const Region& cells, const Footprint& footprint,
                                           const Region& region, Pixels<T> pixels, T* outside,
                                           const Body& body) {
    const Pair size = region.size();
    for (Index row = cells.rows.begin; row < cells.rows.end; ++row) {
      const Index top = row * kSize.h + footprint.origin.h - region.rows.begin;
      for (Index column = cells.columns.begin; column < cells.columns.end; ++column) {
        const Index left = column * kTile + footprint.origin.w - region.columns.begin;
        T* addresses[kShape<kExtent>.area()];
        for (int y = 0; y < kShape<kExtent>.h; ++y) {
          // Unsigned, so that one comparison checks both bounds.
          const std::size_t width = std::size_t(top + y) < std::size_t(size.h) ? size.w : 0;
          T* const start = pixels.at(top + y, left);
          FASTCNN_UNROLL
          for (int x = 0; x < kExtent; ++x) {
            const bool inside = std::size_t(left + x) < width;
            addresses[y * kExtent + x] = inside ? start + x * pixels.pixel_stride : outside;
          }
        }
        body(addresses);
      }
    }
  }

  template <int kExtent, class Transform, class Observe>
  void transform_tiles(const ImageReader& source, const Footprint& footprint, Range tiles,
                       Range channels, Matrices to, PeakOutput peaks,
                       const Observe& observe) const {
    alignas(64) static constexpr float kZeros[kChunkChannels] = {};
    grid_.for_each_rectangle(tiles, kStagedTiles, [&](const Region& cells, Index first) {
      const Region region = footprint.get_region(cells).clip_to(source.size());
      const Pixels<const float> pixels = source.get_view(region, channels, scratch_.data());
      float* row = to.at(0, first - tiles.begin);
      for_each_tile<kExtent>(cells, footprint, region, pixels, kZeros, [&](const float* const* at) {
        transform_tile<kExtent, Transform>(at, channels.size(), row, to.position_stride, peaks);
        ++peaks.peaks;
        row += to.row_stride;
      });
      observe(pixels, region.size());
    });
  }

  // The index in TilePeaks::blocks for a pixel of a tile, or kBlocks for an input tile's border.
  template <int kExtent>
  static constexpr int get_block_index(int pixel) {
    constexpr int kBorder = kExtent == kInputSize ? 1 : 0;
    constexpr int kInterior = kExtent - 2 * kBorder, kBlockSize = kInterior / (kTile / 2);
    const int y = kSize.h == 1 ? 0 : pixel / kExtent - kBorder, x = pixel % kExtent - kBorder;
    if (y < 0 || y >= kInterior || x < 0 || x >= kInterior) return TilePeaks::kBlocks;
    return y / kBlockSize * (kTile / 2) + x / kBlockSize;
  }

  template <int kExtent, class Transform>
  static __attribute__((noinline)) void transform_tile(const float* const* pixels, Index channels,
                                                       float* row, Index position_stride,
                                                       PeakOutput output) {
    constexpr int kBlocks = TilePeaks::kBlocks;
    Vec peaks[kBlocks + 1] = {};
    for_each_vector(channels, [&](Index channel, int count) FASTCNN_INLINE_LAMBDA {
      const float* const* const from = make_opaque(pixels);
      float* const to = make_opaque(row + channel);
      Vec unscaled[kBlocks + 1] = {};
      const auto load_pixel = [&](int i) FASTCNN_INLINE_LAMBDA {
        const Vec v = load(from[i] + channel, count);
        if constexpr (Algorithm::kMixesWindows) {
          Vec& peak = unscaled[get_block_index<kExtent>(i)];
          peak = max(abs(v), peak);
        }
        return v;
      };
      transform<Algorithm, kExtent, kInputSize>(
          Transform{}, load_pixel,
          [&](int i, Vec v) FASTCNN_INLINE_LAMBDA { store(to + i * position_stride, v); });
      if constexpr (Algorithm::kMixesWindows) {
        const Vec scale = output.channel_scales ? load(output.channel_scales + channel) : splat(1);
        FASTCNN_UNROLL
        for (int i = 0; i <= kBlocks; ++i) peaks[i] = max(unscaled[i] * scale, peaks[i]);
      }
    });
    if constexpr (Algorithm::kMixesWindows) {
      FASTCNN_UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        output.peaks->blocks[i] = reduce_max(peaks[i]);
        peaks[kBlocks] = max(peaks[i], peaks[kBlocks]);
      }
      output.peaks->tile = reduce_max(peaks[kBlocks]);
    }
  }

  // Returns the sum of the outputs, which is not finite if one of them is not.
  static __attribute__((noinline)) Vec transform_output_tile(const float* row,
                                                             Index position_stride, Index channels,
                                                             float* const* pixels) {
    Vec total{};
    for_each_vector(channels, [&](Index channel, int count) FASTCNN_INLINE_LAMBDA {
      float* const* const to = make_opaque(pixels);
      const float* const from = make_opaque(row + channel);
      Vec row_totals[kSize.h] = {};
      transform<Algorithm, kInputSize, kTile>(
          typename Algorithm::OutputTransform{},
          [&](int i) FASTCNN_INLINE_LAMBDA { return load(from + i * position_stride); },
          [&](int i, Vec v) FASTCNN_INLINE_LAMBDA {
            store(to[i] + channel, v, count);
            row_totals[i / kTile] = i % kTile ? row_totals[i / kTile] + v : v;
          });
      FASTCNN_UNROLL
      for (const Vec& row_total : row_totals) total += row_total;
    });
    return total;
  }

  Grid grid_;
  Scratch<float> scratch_;
};

}  // namespace fastcnn::FASTCNN_ISA::nhwc

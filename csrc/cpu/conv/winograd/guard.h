// Checks that make each Winograd result depend only on its own window, as in a direct convolution.
//
// The large tiles combine all pixels of an input tile, and the pixels outside a window
// cancel only up to rounding. So each output has an error proportional to the tile's *peak*, its
// largest magnitude. That is acceptable only if the window's own peak is comparable.
// F(2x2, 3x3) and F(2, 3) read only each output's window, but like the others can overflow or turn
// an infinity into NaN.
#pragma once

#include <map>

#include "conv/nhwc/image_io.h"
#include "conv/nhwc/weights.h"
#include "conv/winograd/groups.h"
#include "conv/winograd/transforms.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

constexpr Index kStagedTiles = 16;  // The maximum number of tiles that are copied at once.

// The largest accepted ratio of a tile's peak to a window's peak.
constexpr float kMaxPeakRatio = 16;

// The peaks of one tile, over a range of channels. They ignore NaN.
struct TilePeaks {
  static constexpr int kBlocks = 4;

  float tile;
  // For each 2x2 or 1x2 block of outputs, in row-major order. In an input tile, this is the peak of
  // pixels that all its windows contain, which is a lower bound of each window's peak.
  float blocks[kBlocks];
};

// The peaks of consecutive tiles, stored per channel chunk so that threads can fill it in parallel.
class PeakTable {
 public:
  PeakTable(Index chunk_count, Index tile_count)
      : chunk_count_(chunk_count),
        tile_count_(tile_count),
        peaks_(new TilePeaks[chunk_count * tile_count]) {}

  TilePeaks* at(Index chunk, Index row) const { return &peaks_[chunk * tile_count_ + row]; }

  TilePeaks merge_chunks(Index row) const {
    TilePeaks merged = *at(0, row);
    for (Index chunk = 1; chunk < chunk_count_; ++chunk) {
      const TilePeaks& peaks = *at(chunk, row);
      merged.tile = std::max(merged.tile, peaks.tile);
      for (int i = 0; i < TilePeaks::kBlocks; ++i) {
        merged.blocks[i] = std::max(merged.blocks[i], peaks.blocks[i]);
      }
    }
    return merged;
  }

 private:
  Index chunk_count_, tile_count_;
  std::unique_ptr<TilePeaks[]> peaks_;
};

// The geometry of a forward pass or, if `transposed`, of an input gradient.
struct TileGeometry {
  Pair tile_size, kernel_size;
  Index k_size, n_size;  // See Weights.
  Pair origin;           // Of the first input tile; negative in the padding.
  bool transposed;

  Pair input_size() const {
    return {tile_size.h + kernel_size.h - 1, tile_size.w + kernel_size.w - 1};
  }
  Index tap_count() const { return kernel_size.area(); }
  bool mixes_windows() const { return is_large_tile(input_size().w); }
};

// Properties of the weights that restrict the algorithm, estimated from the first kLanes columns
// and from the first channels of every column.
class WeightProfile {
 public:
  WeightProfile(const Weights& weights, const TileGeometry& geometry);

  // As part of prepared weights, a profile takes this many floats: a multiple of a cache line.
  static Index get_serialized_size(const TileGeometry& geometry) {
    return kCacheLineFloats + round_up(geometry.k_size, kCacheLineFloats);
  }
  void serialize(float* to) const;
  static WeightProfile deserialize(const float* from, const TileGeometry& geometry);

  // A tap is always zero, as in a causal convolution, so the window is smaller than the kernel.
  bool has_masked_tap() const { return has_masked_tap_; }

  // The remaining properties are computed only if `geometry.mixes_windows()`.

  // The weights are small multiples of one value, as in a box filter. Direct sums can be exact.
  bool is_quantized() const { return is_quantized_; }

  // An output may skip the element that is its window's peak, so peaks do not bound its error.
  bool is_sparse() const { return is_sparse_; }

  // The relative weight magnitude of each input channel, which multiplies the channel's peaks.
  // Otherwise a channel with large values and small weights would hide outliers in the others.
  const float* get_channel_scales() const { return channel_scales_.data(); }

 private:
  WeightProfile() = default;

  // Finds single filters with these properties among at most kLanes `columns`.
  void inspect_filters(const Weights& weights, const TileGeometry& geometry, Range columns);

  bool has_masked_tap_ = false, is_quantized_ = false, is_sparse_ = false;
  std::vector<float> channel_scales_;  // Padded with zeros to whole vectors.
};

// What one group of a forward pass or an input gradient reads.
struct GroupOperands {
  Index index;
  const ImageReader& source;  // All groups' channels.
  const Weights& weights;
  const WeightProfile& profile;
};

// Recomputes the outputs that fail the checks by direct convolution. Each thread needs its own.
class WindowRecomputer {
 public:
  // The sums of a rectangle of tiles, before the epilogue.
  struct Outputs {
    Region tiles;
    Index first_row;  // In the PeakTable.
    Region region;    // The tiles' pixels that lie inside the output.
    Range channels;   // Of the tensor.
    Pixels<float> sums;
    bool all_finite;
  };

  WindowRecomputer(const TileGeometry& geometry, const GroupOperands& group, const PeakTable& peaks)
      : geometry_(geometry), group_(group), peaks_(peaks) {}

  void correct_outputs(const Outputs& outputs);

 private:
  void check_windows(const Outputs& outputs, const Region& tile, float tile_peak);
  void recompute_pending(Range columns);
  const float* get_packed_weights(Range columns);

  const TileGeometry& geometry_;
  const GroupOperands& group_;
  const PeakTable& peaks_;

  std::map<Index, Scratch<float>> packed_weights_;  // By first column. Packed on first use.
  std::optional<Scratch<float>> input_tiles_;       // Copies of the tiles with pending outputs.
  Index input_tiles_size_ = 0;
  std::vector<Index> tap_offsets_;      // Of each element of a window, from its first pixel.
  std::vector<Index> pending_windows_;  // Offsets in `input_tiles_`.
  std::vector<float*> pending_outputs_;
};

// Compares the rounding error of a weight gradient with the products that it really sums. The two
// differ if large inputs, such as no-data values, meet only zero gradients.
class WeightGradientCheck {
 public:
  void add_tile(const TilePeaks& input, const TilePeaks& gradient) {
    double product = 0;
    for (int i = 0; i < TilePeaks::kBlocks; ++i) {
      product = std::max(product, double{input.blocks[i]} * gradient.blocks[i]);
    }
    const double mixed_product = double{input.tile} * gradient.tile;
    squared_products_ += product * product;
    squared_mixed_products_ += mixed_product * mixed_product;
  }

  void merge(const WeightGradientCheck& other) {
    squared_products_ += other.squared_products_;
    squared_mixed_products_ += other.squared_mixed_products_;
  }

  bool is_accurate() const {
    return squared_mixed_products_ <= kMaxPeakRatio * kMaxPeakRatio * squared_products_;
  }

 private:
  double squared_products_ = 0, squared_mixed_products_ = 0;
};

// Whether all values have at most 16 significant bits, as integers up to 65535 do. It returns at
// the first longer value in either array, which is almost immediately for real-valued data.
bool have_short_significands(std::span<const float> a, std::span<const float> b);

// Detects NaN and infinity in a sequence of vectors.
class FiniteCheck {
 public:
  FASTCNN_INLINE void add(Vec v) { zeros_ += v * 0.0f; }
  FASTCNN_INLINE bool all_finite() const { return reduce_sum(zeros_) == 0; }

 private:
  Vec zeros_{};
};

}  // namespace fastcnn::FASTCNN_ISA::nhwc

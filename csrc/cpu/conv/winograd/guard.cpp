#include "conv/winograd/guard.h"

#include <bit>
#include <cmath>

namespace fastcnn::FASTCNN_ISA::nhwc {
namespace {

constexpr Index kMaxTaps = 25, kMaxInputWidth = 8, kMaxPositions = 36;
constexpr Index kSampleK = 16;
constexpr int kQuantizedBits = 12;  // Few enough to exclude weights rounded to bfloat16.
// The same for a single filter, of which fewer weights are sampled.
constexpr Index kFilterSampleK = 4;
constexpr int kFilterQuantizedBits = 7;

// Whether each weight is an integer, a small multiple of one power of two, or equal to +-`peak`.
bool are_quantized(std::span<const Vec> weights, Range lanes, float peak, int bit_count) {
  if (!(peak > 0 && std::isfinite(peak))) return false;
  const double inverse_unit = std::ldexp(1.0, std::max(bit_count - 1 - std::ilogb(peak), 0));
  for (const Vec& vector : weights) {
    for (Index lane = lanes.begin; lane < lanes.end; ++lane) {
      const double multiple = vector[lane] * inverse_unit;
      if (multiple != std::trunc(multiple) && std::abs(vector[lane]) != peak) return false;
    }
  }
  return true;
}

Vec find_peaks(const Vec* vectors, Index count, Index stride) {
  Vec peaks{};
  for (Index i = 0; i < count; ++i) peaks = max(abs(vectors[i * stride]), peaks);
  return peaks;
}

bool is_finite(const float* values, Index count) {
  FiniteCheck check;
  for_each_vector(
      count, [&](Index i, int lanes) FASTCNN_INLINE_LAMBDA { check.add(load(values + i, lanes)); });
  return check.all_finite();
}

// A sufficient condition for all windows of a tile with `size` outputs inside the image.
bool has_comparable_peaks(const TilePeaks& peaks, Pair size, Index blocks_per_row) {
  for (Index y = 0; 2 * y < size.h; ++y) {
    for (Index x = 0; 2 * x < size.w; ++x) {
      if (!(peaks.tile / kMaxPeakRatio <= peaks.blocks[y * blocks_per_row + x])) return false;
    }
  }
  return true;
}

}  // namespace

WeightProfile::WeightProfile(const Weights& weights, const TileGeometry& geometry)
    : channel_scales_(round_up(geometry.k_size, kLanes)) {
  const Index tap_count = geometry.tap_count();
  const Range columns{0, std::min<Index>(kLanes, geometry.n_size)};
  Vec sample[kSampleK * kMaxTaps];
  Index tap_offsets[kMaxTaps];
  for (Index tap = 0; tap < tap_count; ++tap) tap_offsets[tap] = tap * kLanes;
  const auto load_sample = [&](Index first) {
    const Index count = std::min(kSampleK, geometry.k_size - first);
    weights.copy(columns, {first, first + count},
                 {reinterpret_cast<float*>(sample), tap_offsets, tap_count * kLanes});
    return count;
  };

  const Index sample_k = load_sample(0);
  float sample_peak = 0;
  for (Index tap = 0; tap < tap_count; ++tap) {
    const float peak = reduce_max(find_peaks(sample + tap, sample_k, tap_count));
    has_masked_tap_ |= peak == 0;
    sample_peak = std::max(sample_peak, peak);
  }
  for_each_vector(geometry.n_size, [&](Index first, int count) {
    inspect_filters(weights, geometry, {first, first + count});
  });
  if (!geometry.mixes_windows()) return;

  const std::span<const Vec> vectors(sample, sample_k * tap_count);
  is_quantized_ |= are_quantized(vectors, columns, sample_peak, kQuantizedBits);
  Vec nonzero_counts{};
  for (const Vec& vector : vectors) nonzero_counts += select(vector != 0, splat(1), Vec{});
  is_sparse_ |= reduce_sum(nonzero_counts) < 0.75f * vectors.size() * columns.size();

  float largest_scale = 0;
  for (Index first = 0; first < geometry.k_size; first += kSampleK) {
    const Index count = first == 0 ? sample_k : load_sample(first);
    for (Index i = 0; i < count; ++i) {
      const float scale = reduce_max(find_peaks(sample + i * tap_count, tap_count, 1));
      channel_scales_[first + i] = scale;
      largest_scale = std::max(largest_scale, scale);
      is_sparse_ |= scale == 0 || std::isinf(scale);
    }
  }
  for (Index i = 0; i < geometry.k_size; ++i) channel_scales_[i] /= largest_scale;
}

void WeightProfile::serialize(float* to) const {
  to[0] = has_masked_tap_, to[1] = is_quantized_, to[2] = is_sparse_;
  std::ranges::copy(channel_scales_, to + kCacheLineFloats);
}

WeightProfile WeightProfile::deserialize(const float* from, const TileGeometry& geometry) {
  WeightProfile profile;
  profile.has_masked_tap_ = from[0], profile.is_quantized_ = from[1], profile.is_sparse_ = from[2];
  const float* const scales = from + kCacheLineFloats;
  profile.channel_scales_.assign(scales, scales + round_up(geometry.k_size, kLanes));
  return profile;
}

void WeightProfile::inspect_filters(const Weights& weights, const TileGeometry& geometry,
                                    Range columns) {
  const Index tap_count = geometry.tap_count();
  const Index sample_k = std::min(kFilterSampleK, geometry.k_size);
  Vec sample[kFilterSampleK * kMaxTaps];
  Index tap_offsets[kMaxTaps];
  for (Index tap = 0; tap < tap_count; ++tap) tap_offsets[tap] = tap * kLanes;
  weights.copy(columns, {0, sample_k},
               {reinterpret_cast<float*>(sample), tap_offsets, tap_count * kLanes});

  Vec nonzero_counts{}, used_tap_counts{};
  for (Index tap = 0; tap < tap_count; ++tap) {
    Vec counts{};
    for (Index i = 0; i < sample_k; ++i) {
      counts += select(sample[i * tap_count + tap] != 0, splat(1), Vec{});
    }
    nonzero_counts += counts;
    used_tap_counts += select(counts != 0, splat(1), Vec{});
  }
  const std::span<const Vec> vectors(sample, sample_k * tap_count);
  const Vec peaks = find_peaks(sample, vectors.size(), 1);
  for (Index lane = 0; lane < columns.size(); ++lane) {
    const float used_taps = used_tap_counts[lane], nonzeros = nonzero_counts[lane];
    // A mask zeroes the same taps in every channel, which pruning does not.
    has_masked_tap_ |= 0 < used_taps && used_taps < tap_count && nonzeros == used_taps * sample_k;
    if (!geometry.mixes_windows()) continue;
    is_sparse_ |= nonzeros < 0.5f * vectors.size();
    is_quantized_ |= are_quantized(vectors, {lane, lane + 1}, peaks[lane], kFilterQuantizedBits);
  }
}

void WindowRecomputer::correct_outputs(const Outputs& outputs) {
  const Footprint tiling = Footprint::make_tiling(geometry_.tile_size);
  const Pair limit{outputs.region.rows.end, outputs.region.columns.end};
  Index peak_row = outputs.first_row;
  for (Index y = outputs.tiles.rows.begin; y < outputs.tiles.rows.end; ++y) {
    for (Index x = outputs.tiles.columns.begin; x < outputs.tiles.columns.end; ++x, ++peak_row) {
      const Region tile =
          tiling.get_region({outputs.tiles.image, {y, y + 1}, {x, x + 1}}).clip_to(limit);
      const TilePeaks peaks =
          geometry_.mixes_windows() ? peaks_.merge_chunks(peak_row) : TilePeaks{};
      if (!outputs.all_finite ||
          !has_comparable_peaks(peaks, tile.size(), geometry_.tile_size.w / 2)) {
        check_windows(outputs, tile, peaks.tile);
      }
    }
  }
  if (!pending_outputs_.empty())
    recompute_pending(shift_range(outputs.channels, -group_.index * geometry_.n_size));
}

// Clears the outputs of all-zero windows, and queues those that must be recomputed.
void WindowRecomputer::check_windows(const Outputs& outputs, const Region& tile, float tile_peak) {
  const Pair size = geometry_.input_size(), kernel_size = geometry_.kernel_size;
  const Index pixel_stride = round_up(geometry_.k_size, kLanes);
  const Index tile_floats = size.area() * pixel_stride;
  if (!input_tiles_) input_tiles_.emplace(kStagedTiles * tile_floats);
  const Pixels<float> input{input_tiles_->data() + input_tiles_size_, size.w * pixel_stride,
                            pixel_stride};
  const Index top = tile.rows.begin + geometry_.origin.h;
  const Index left = tile.columns.begin + geometry_.origin.w;
  group_.source.gather({tile.image, {top, top + size.h}, {left, left + size.w}},
                       get_tensor_channels({0, geometry_.k_size}, group_.index, geometry_.k_size),
                       input);

  float pixel_peaks[kMaxPositions] = {};
  const float* const scales = group_.profile.get_channel_scales();
  for (Index pixel = 0; tile_peak > 0 && pixel < size.area(); ++pixel) {
    Vec peaks{};
    for (Index i = 0; i < pixel_stride; i += kLanes) {
      peaks = max(abs(load(input.data + pixel * pixel_stride + i)) * load(scales + i), peaks);
    }
    pixel_peaks[pixel] = reduce_max(peaks);
  }

  const Pixels<float> sums = outputs.sums.from(tile.rows.begin - outputs.region.rows.begin,
                                               tile.columns.begin - outputs.region.columns.begin);
  const std::size_t pending_before = pending_outputs_.size();
  for (Index y = 0; y < tile.rows.size(); ++y) {
    float column_peaks[kMaxInputWidth] = {};
    for (Index row = y; row < y + kernel_size.h; ++row) {
      for (Index x = 0; x < size.w; ++x) {
        column_peaks[x] = std::max(column_peaks[x], pixel_peaks[row * size.w + x]);
      }
    }
    for (Index x = 0; x < tile.columns.size(); ++x) {
      const float peak = *std::max_element(column_peaks + x, column_peaks + x + kernel_size.w);
      const bool finite = outputs.all_finite || is_finite(sums.at(y, x), outputs.channels.size());
      if (finite && tile_peak / kMaxPeakRatio <= peak) continue;
      if (finite && peak == 0) {
        std::fill_n(sums.at(y, x), outputs.channels.size(), 0.0f);
      } else {
        pending_windows_.push_back(input.at(y, x) - input_tiles_->data());
        pending_outputs_.push_back(sums.at(y, x));
      }
    }
  }
  if (pending_outputs_.size() > pending_before) input_tiles_size_ += tile_floats;
}

void WindowRecomputer::recompute_pending(Range columns) {
  const Index height = pending_outputs_.size(), width = round_up(columns.size(), kLanes);
  const Index gemm_k = geometry_.tap_count() * geometry_.k_size;
  if (tap_offsets_.empty()) {
    const Index kernel_width = geometry_.kernel_size.w;
    for (Index tap = 0; tap < geometry_.tap_count(); ++tap) {
      const Index pixel = tap / kernel_width * geometry_.input_size().w + tap % kernel_width;
      const Index first = pixel * round_up(geometry_.k_size, kLanes);
      for (Index i = 0; i < geometry_.k_size; ++i) tap_offsets_.push_back(first + i);
    }
  }
  const float* const packed = get_packed_weights(columns);
  const Scratch<float> sums(height * width);
  const std::vector<Index> sum_offsets = make_offsets(height, width);
  const EvenPartition chunks(gemm_k, kBlockK);
  for (Index i = 0; i < chunks.count(); ++i) {
    run_indirect_gemm({.a = input_tiles_->data(),
                       .a_row_offsets = pending_windows_.data(),
                       .a_k_offsets = tap_offsets_.data() + chunks[i].begin,
                       .m = height,
                       .k = chunks[i].size(),
                       .n = columns.size(),
                       .b = packed + chunks[i].begin * width,
                       .b_stride = width,
                       .c = sums.data(),
                       .c_row_offsets = sum_offsets.data(),
                       .accumulates = i > 0});
  }
  for (Index row = 0; row < height; ++row) {
    std::copy_n(&sums[row * width], columns.size(), pending_outputs_[row]);
  }
  pending_windows_.clear();
  pending_outputs_.clear();
  input_tiles_size_ = 0;
}

// One row per element of a window, in the order of `tap_offsets_`.
const float* WindowRecomputer::get_packed_weights(Range columns) {
  const Index tap_count = geometry_.tap_count(), width = round_up(columns.size(), kLanes);
  const Index tap_floats = geometry_.k_size * width;
  const auto [entry, is_new] = packed_weights_.try_emplace(columns.begin, tap_count * tap_floats);
  float* const packed = entry->second.data();
  if (!is_new) return packed;
  Index tap_offsets[kMaxTaps];
  for (Index tap = 0; tap < tap_count; ++tap) {
    tap_offsets[tap] = (geometry_.transposed ? tap_count - 1 - tap : tap) * tap_floats;
  }
  for_each_vector(columns.size(), [&](Index column, int count) {
    group_.weights.copy(shift_range({column, column + count}, columns.begin), {0, geometry_.k_size},
                        {packed + column, tap_offsets, width});
  });
  return packed;
}

bool have_short_significands(std::span<const float> a, std::span<const float> b) {
  constexpr std::size_t kBlockSize = 256;
  for (std::size_t first = 0; first < std::max(a.size(), b.size()); first += kBlockSize) {
    std::uint32_t bits = 0;
    for (const std::span<const float> values : {a, b}) {
      const std::size_t end = std::min(first + kBlockSize, values.size());
      for (std::size_t i = first; i < end; ++i) bits |= std::bit_cast<std::uint32_t>(values[i]);
    }
    if (bits & 0xff) return false;
  }
  return true;
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

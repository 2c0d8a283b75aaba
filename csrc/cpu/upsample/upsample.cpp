// Nearest and bilinear resizing. Each destination row is a weighted sum of source rows, which is
// then resized horizontally. The backward pass is the same kernel on transposed taps.
#include "upsample/taps.h"

namespace fastcnn::FASTCNN_ISA {
namespace resize {
namespace {

enum class Operand { kSource, kDestination };

template <int kTapCount>
FASTCNN_INLINE void sum_fixed_taps(const Tap* taps, const float* from, Index size, float* to) {
  const float* sources[kTapCount];
  Vec weights[kTapCount];
  unroll<kTapCount>([&](auto k) FASTCNN_INLINE_LAMBDA {
    sources[k] = from + taps[k].source * size, weights[k] = splat(taps[k].weight);
  });
  for_each_vector(size, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
    Vec sum = load(sources[0] + i, count) * weights[0];
    unroll<kTapCount - 1>([&](auto k) FASTCNN_INLINE_LAMBDA {
      sum += load(sources[k + 1] + i, count) * weights[k + 1];
    });
    store(to + i, sum, count);
  });
}

// Writes the weighted sum of the taps' blocks of `size` floats in `from`.
FASTCNN_INLINE void sum_taps(std::span<const Tap> taps, const float* from, Index size, float* to) {
  if (taps.size() == 1) return sum_fixed_taps<1>(taps.data(), from, size, to);
  if (taps.size() == 2) return sum_fixed_taps<2>(taps.data(), from, size, to);
  if (taps.size() == 4) return sum_fixed_taps<4>(taps.data(), from, size, to);
  for_each_vector(size, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
    Vec sum{};
    for (const Tap& tap : taps) sum += load(from + tap.source * size + i, count) * tap.weight;
    store(to + i, sum, count);
  });
}

// Lane i of the result is lane `indices[i]` modulo kLanes of `v`.
FASTCNN_INLINE Vec permute(Vec v, IntVec indices) {
#ifdef __clang__
  Vec result;
  FASTCNN_UNROLL
  for (int i = 0; i < kLanes; ++i) result[i] = v[indices[i] & (kLanes - 1)];
  return result;
#else
  return __builtin_shuffle(v, indices);
#endif
}

// Resizes a row whose pixels are narrower than a vector. Each destination vector is a sum of
// permuted source vectors, so there are no gathers.
class PermutingResizer {
 public:
  PermutingResizer() = default;

  PermutingResizer(const AxisTaps& taps, Index pixel_size) : size_(taps.size() * pixel_size) {
    for (Index start = 0; start < size_; start += kLanes) {
      for (std::size_t k = 0;; ++k) {
        std::array<Tap, kLanes> lane_taps;
        bool has_taps = false;
        for (Index lane = 0, i = start; lane < kLanes; ++lane, ++i) {
          lane_taps[lane] = {kNoSource, 0};
          if (i >= size_ || k >= taps[i / pixel_size].size()) continue;
          const Tap tap = taps[i / pixel_size][k];
          lane_taps[lane] = {tap.source * pixel_size + i % pixel_size, tap.weight};
          has_taps = true;
        }
        if (!has_taps) break;
        add_terms(lane_taps);
      }
      ends_.push_back(std::ssize(terms_));
    }
  }

  // Reads up to kLanes - 1 floats past the source row.
  FASTCNN_INLINE void run(const float* from, float* to) const {
    const Term *const first = terms_.data(), *term = first;
    const Index* ends = ends_.data();
    for_each_vector(size_, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
      Vec sum = splat(-0.0f);  // It preserves the sign of zero.
      for (const Term* const end = first + *ends++; term < end; ++term) {
        const Vec values = permute(load(from + term->offset), term->indices);
        sum = select(term->indices < 0, sum, sum + values * term->weights);
      }
      store(to + i, sum, count);
    });
  }

 private:
  static constexpr Index kNoSource = INT64_MAX;

  struct Term {
    IntVec indices;  // Negative in a lane that takes no part, since 0 * NaN would be NaN.
    Vec weights;
    Index offset;
  };

  // Adds a term for each window of kLanes source elements that the taps read.
  void add_terms(std::array<Tap, kLanes> lane_taps) {
    while (true) {
      Term term{splat_int(-1), Vec{}, kNoSource};
      for (const Tap& tap : lane_taps) term.offset = std::min(term.offset, tap.source);
      if (term.offset == kNoSource) return;
      for (int lane = 0; lane < kLanes; ++lane) {
        Tap& tap = lane_taps[lane];
        if (tap.source - term.offset >= kLanes) continue;
        term.indices[lane] = static_cast<std::int32_t>(tap.source - term.offset);
        term.weights[lane] = tap.weight;
        tap.source = kNoSource;
      }
      terms_.push_back(term);
    }
  }

  Index size_ = 0;
  std::vector<Term> terms_;
  std::vector<Index> ends_;  // Of each destination vector's terms.
};

AxisTaps make_taps(const Options& options, Index Pair::* axis, const char* scale_factor_name) {
  const Index input_size = options.pair("input_size").*axis;
  const AxisTaps taps({input_size, options.pair("output_size").*axis,
                       options.real(scale_factor_name), options.text("mode") == "bilinear",
                       options.flag("align_corners")});
  return options.flag("backward") ? taps.transpose(input_size) : taps;
}

// A plane is one channel of an image in NCHW, and a whole image in channels-last.
class Upsample final : public Plan {
 public:
  explicit Upsample(const Options& options)
      : row_taps_(make_taps(options, &Pair::h, "height_scale_factor")),
        column_taps_(make_taps(options, &Pair::w, "width_scale_factor")),
        source_size_(options.pair(options.flag("backward") ? "output_size" : "input_size")),
        pixel_size_(options.flag("channels_last") ? options.integer("channels") : 1),
        plane_count_(options.integer("batch_size") * options.integer("channels") / pixel_size_),
        source_row_size_(source_size_.w * pixel_size_),
        row_size_(column_taps_.size() * pixel_size_),
        is_permuting_(pixel_size_ < kLanes) {
    if (is_permuting_) resizer_ = PermutingResizer(column_taps_, pixel_size_);
  }

  void run(const Tensors& tensors, ParallelContext context) const override {
    const Index row_count = plane_count_ * row_taps_.size();
    const Index work = row_count * row_size_ + plane_count_ * source_size_.h * source_row_size_;
    context.limit_by_work(work).parallel_for(row_count, [&](Range rows) {
      resize_rows(rows, tensors.get<float>(Operand::kSource),
                  tensors.get<float>(Operand::kDestination));
    });
  }

 private:
  // Rows are summed vertically a block at a time. An unaligned load directly after the stores that
  // it spans would stall.
  static constexpr Index kBlockFloats = 1 << 10, kMaxBlockRows = 16;

  void resize_rows(Range rows, const float* source, float* destination) const {
    const Index stride = round_up(source_row_size_, kLanes);
    const Index block_rows = std::clamp<Index>(kBlockFloats / stride, 1, kMaxBlockRows);
    const Scratch<float> block(block_rows * stride + kLanes);
    if (is_permuting_) std::fill_n(block.data(), block_rows * stride + kLanes, 0.0f);
    const Index height = row_taps_.size(), plane_size = source_size_.h * source_row_size_;
    const float* plane = source + rows.begin / height * plane_size;
    Index y = rows.begin % height;
    for (Index first = rows.begin; first < rows.end; first += block_rows) {
      const Index count = std::min(block_rows, rows.end - first);
      const float* sums[kMaxBlockRows];  // Null for a row that equals the one before it.
      for (Index i = 0; i < count; ++i) {
        const std::span<const Tap> taps = row_taps_[y];
        if (first + i > rows.begin && row_taps_.repeats_previous(y)) {
          sums[i] = nullptr;
        } else if (!is_permuting_ && taps.size() == 1 && taps[0].weight == 1) {
          sums[i] = plane + taps[0].source * source_row_size_;
        } else {
          sum_taps(taps, plane, source_row_size_, &block[i * stride]);
          sums[i] = &block[i * stride];
        }
        if (++y == height) y = 0, plane += plane_size;
      }
      for (Index i = 0; i < count; ++i) resize_row(sums[i], destination + (first + i) * row_size_);
    }
  }

  FASTCNN_INLINE void resize_row(const float* from, float* to) const {
    if (!from) {
      std::copy_n(to - row_size_, row_size_, to);
    } else if (is_permuting_) {
      resizer_.run(from, to);
    } else {
      const Index pixel_size = pixel_size_, width = column_taps_.size();
      for (Index x = 0; x < width; ++x)
        sum_taps(column_taps_[x], from, pixel_size, to + x * pixel_size);
    }
  }

  AxisTaps row_taps_, column_taps_;
  Pair source_size_;
  Index pixel_size_, plane_count_, source_row_size_, row_size_;
  bool is_permuting_;
  PermutingResizer resizer_;
};

}  // namespace
}  // namespace resize

PlanPtr upsample(const Options& options) { return std::make_unique<resize::Upsample>(options); }

}  // namespace fastcnn::FASTCNN_ISA

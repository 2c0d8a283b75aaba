// Resizing along one axis as a sparse matrix: each destination index is a weighted sum of taps.
#pragma once

#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA::resize {

struct Tap {
  Index source;
  float weight;

  bool operator==(const Tap&) const = default;
};

// The options of UpsampleProblem for one axis.
struct AxisOptions {
  Index input_size, output_size;
  double scale_factor;  // 0 if there is none.
  bool is_bilinear, align_corners;
};

class AxisTaps {
 public:
  // Follows ATen's float32 arithmetic, which decides the pixels that are read.
  explicit AxisTaps(const AxisOptions& axis) {
    const Index last = axis.input_size - 1;
    float ratio = axis.scale_factor > 0 ? static_cast<float>(1 / axis.scale_factor)
                                        : static_cast<float>(axis.input_size) / axis.output_size;
    if (axis.align_corners) {
      ratio = axis.output_size > 1 ? static_cast<float>(last) / (axis.output_size - 1) : 0;
    }
    for (Index i = 0; i < axis.output_size; ++i) {
      const float center = axis.is_bilinear && !axis.align_corners ? 0.5f : 0;
      const float coordinate = std::max(std::fma(ratio, i + center, -center), 0.0f);
      const Index source = std::min(static_cast<Index>(coordinate), last);
      const float fraction = axis.is_bilinear && source < last ? coordinate - source : 0;
      taps_.push_back({source, 1 - fraction});
      if (fraction > 0) taps_.push_back({source + 1, fraction});
      starts_.push_back(std::ssize(taps_));
    }
  }

  Index size() const { return std::ssize(starts_) - 1; }

  std::span<const Tap> operator[](Index i) const {
    return {taps_.data() + starts_[i], taps_.data() + starts_[i + 1]};
  }

  bool repeats_previous(Index i) const {
    const Tap* taps = taps_.data();
    return i > 0 && std::equal(taps + starts_[i - 1], taps + starts_[i], taps + starts_[i],
                               taps + starts_[i + 1]);
  }

  // The taps of the backward pass, which thus gathers and adds in a fixed order.
  AxisTaps transpose(Index input_size) const {
    AxisTaps result;
    result.starts_.resize(input_size + 1);
    for (const Tap& tap : taps_) ++result.starts_[tap.source + 1];
    std::partial_sum(result.starts_.begin(), result.starts_.end(), result.starts_.begin());
    std::vector<Index> cursors = result.starts_;
    result.taps_.resize(taps_.size());
    for (Index i = 0; i < size(); ++i) {
      for (const Tap& tap : (*this)[i]) result.taps_[cursors[tap.source]++] = {i, tap.weight};
    }
    return result;
  }

 private:
  AxisTaps() = default;

  std::vector<Tap> taps_;
  std::vector<Index> starts_{0};
};

}  // namespace fastcnn::FASTCNN_ISA::resize

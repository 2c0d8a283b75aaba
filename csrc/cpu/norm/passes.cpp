#include "norm/passes.h"

#include <cmath>

namespace fastcnn::FASTCNN_ISA::norm {
namespace {

// Moves the sum over each group to the group's index.
void merge_groups(Index group_count, Index group_size, DoubleSumPair* totals) {
  for (Index group = 0; group < group_count; ++group) {
    DoubleSumPair sum{};
    for (Index c = group * group_size; c < (group + 1) * group_size; ++c) sum += totals[c];
    totals[group] = sum;
  }
}

}  // namespace

StatisticsPass::StatisticsPass(const Layout& layout, Index group_size)
    : group_size_(group_size),
      group_stride_(group_size * layout.channel_stride()),
      inverse_count_(1.0 / (group_size * layout.get_channel_size())) {
  // Golden-ratio offsets are not periodic in any image size, so they do not all fall on borders.
  const Index channel_size = layout.get_channel_size();
  for (int i = 0; i < kSamples; ++i) {
    const double fraction = std::fmod((i + 1) * 0.6180339887, 1.0);
    const auto index = static_cast<Index>(fraction * (group_size * channel_size));
    samples_[i] = layout.get_offset_in_channel(index % channel_size) +
                  index / channel_size * layout.channel_stride();
  }
}

// Estimates each mean from kSamples values. It is exact for a constant group.
void StatisticsPass::estimate_means(Range groups, const float* x, float* __restrict means) const {
  const Index stride = group_stride_;
  for (Index group = groups.begin; group < groups.end; ++group) {
    const float first = x[samples_[0] + group * stride];
    float sum = 0;
    FASTCNN_UNROLL
    for (int i = 1; i < kSamples; ++i) sum += x[samples_[i] + group * stride] - first;
    means[group] = first + sum / kSamples;
  }
}

// Sums the deviations from a pivot, and their squares. Cancellation is small if the pivot is within
// two standard deviations of the mean. Otherwise it retries with the computed mean.
void StatisticsPass::run(const ChannelIterator& iterator, const float* x, float* mean,
                         float* variance) const {
  const Range groups{iterator.channels.begin / group_size_, iterator.channels.end / group_size_};
  const double inverse_count = inverse_count_;
  const Scratch<DoubleSumPair> totals(iterator.channels.size());
  estimate_means(groups, x, mean);
  for (int attempt = 0; attempt < 2; ++attempt) {
    expand_groups(groups, group_size_, mean, iterator.table.mean);
    iterator.sum(
        [x](const Coefficients& k, Index offset, int count) FASTCNN_INLINE_LAMBDA {
          const Vec deviation = load(x + offset, count) - k.mean;
          return SumPair{deviation, deviation * deviation};
        },
        totals.data());
    if (group_size_ > 1) merge_groups(groups.size(), group_size_, totals.data());
    bool needs_retry = false;
    for (Index group = groups.begin; group < groups.end; ++group) {
      const DoubleSumPair sums = totals[group - groups.begin];
      const double mean_offset = sums.first * inverse_count;
      const double spread = sums.second * inverse_count - mean_offset * mean_offset;
      needs_retry |= mean_offset * mean_offset > 4 * spread;
      mean[group] = static_cast<float>(mean[group] + mean_offset);
      variance[group] = static_cast<float>(spread < 0 ? 0 : spread);
    }
    if (!needs_retry) break;
  }
}

void compute_invstd(Range range, const float* variance, float eps, float* invstd) {
  for (Index i = range.begin; i < range.end; ++i) invstd[i] = 1 / std::sqrt(variance[i] + eps);
}

void expand_groups(Range groups, Index group_size, const float* per_group, float* per_channel) {
  if (group_size == 1) {
    std::copy(per_group + groups.begin, per_group + groups.end, per_channel + groups.begin);
    return;
  }
  for (Index group = groups.begin; group < groups.end; ++group) {
    std::fill_n(per_channel + group * group_size, group_size, per_group[group]);
  }
}

void write_output(const ChannelIterator& iterator, Activation activation, const float* x,
                  const float* residual, float* y) {
  activation.visit([&](auto activate) {
    iterator.map([=](const Coefficients& k, Index offset, int count) FASTCNN_INLINE_LAMBDA {
      Vec z = k.normalize(load(x + offset, count));
      if (residual) z += load(residual + offset, count);
      store(y + offset, activate(z), count);
    });
  });
}

void sum_gradients(const ChannelIterator& iterator, Activation activation, GradientSource source,
                   float* dz, float* dx, DoubleSumPair* totals) {
  activation.visit([&](auto fixed) {
    const auto pass = [=](const Coefficients& k, Index offset, int count) FASTCNN_INLINE_LAMBDA {
      const Vec x = load(source.x + offset, count);
      const Vec gradient = source.compute_dz(fixed, k.normalize(x), offset, count);
      const SumPair terms{gradient, gradient * (x - k.mean)};
      if (dz) store(dz + offset, gradient, count);
      if (dx) store(dx + offset, gradient * k.scale, count);
      return terms;
    };
    iterator.sum(pass, totals);
  });
}

void reduce_to_parameter(const DoubleSumPair* totals, double DoubleSumPair::* member,
                         Index image_count, Index channel_count, ParameterStrides strides,
                         float* gradient) {
  if (!gradient) return;
  const Index size = (image_count - 1) * strides.image + (channel_count - 1) * strides.channel + 1;
  const Scratch<double> scratch(size);
  double* const sums = scratch.data();
  std::fill_n(sums, size, 0.0);
  for (Index image = 0; image < image_count; ++image, totals += channel_count) {
    for (Index c = 0; c < channel_count; ++c) {
      sums[image * strides.image + c * strides.channel] += totals[c].*member;
    }
  }
  for (Index i = 0; i < size; ++i) gradient[i] = static_cast<float>(sums[i]);
}

}  // namespace fastcnn::FASTCNN_ISA::norm

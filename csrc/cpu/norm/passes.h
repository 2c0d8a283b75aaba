// The passes that batch norm, group norm and scale share. Each is compiled once per activation.
#pragma once

#include "activation.h"
#include "norm/iterator.h"

namespace fastcnn::FASTCNN_ISA::norm {

// The forward operands of group norm, layer norm and scale. Backward, they take
// NormBackwardOperand.
enum class AffineOperand { kInput, kWeight, kBias, kResidual, kOutput, kStats };

// Preserves null.
template <class T>
T* advance_pointer(T* pointer, Index count) {
  return pointer ? pointer + count : nullptr;
}

// Computes the mean and the biased variance of each group of `group_size` consecutive channels.
class StatisticsPass {
 public:
  StatisticsPass(const Layout& layout, Index group_size);

  // `mean` and `variance` are indexed by group. It overwrites the means in the iterator's table.
  void run(const ChannelIterator& iterator, const float* x, float* mean, float* variance) const;

 private:
  static constexpr int kSamples = 8;

  void estimate_means(Range groups, const float* x, float* __restrict means) const;

  Index group_size_, group_stride_;
  double inverse_count_;
  Index samples_[kSamples];  // Offsets from a group's first value.
};

void compute_invstd(Range range, const float* variance, float eps, float* invstd);

// Gives each channel of `groups` the value of its group.
void expand_groups(Range groups, Index group_size, const float* per_group, float* per_channel);

// y = activation(normalize(x) + residual). `residual` may be null.
void write_output(const ChannelIterator& iterator, Activation activation, const float* x,
                  const float* residual, float* y);

// The tensors from which `dz`, the gradient before the activation, is computed.
struct GradientSource {
  const float* grad;
  const float* x;
  const float* output;  // If null, z is recomputed from x.

  GradientSource advance(Index count) const {
    return {grad + count, x + count, advance_pointer(output, count)};
  }

  template <class Fixed>
  FASTCNN_INLINE Vec compute_dz(Fixed activation, Vec z, Index offset, int count) const {
    const Vec dy = load(grad + offset, count);
    if (Fixed::kUsesOutput && output) {
      return activation.compute_gradient_from_output(dy, load(output + offset, count));
    }
    return activation.compute_gradient(dy, z);
  }
};

// Sums dz and dz * (x - mean) per channel. Also writes `dz`, and `dx` = dz * scale, unless null.
void sum_gradients(const ChannelIterator& iterator, Activation activation, GradientSource source,
                   float* dz, float* dx, DoubleSumPair* totals);

// A weight's or a bias's strides from image to image and from channel to channel.
struct ParameterStrides {
  Index image, channel;
};

// Sums one member of an (image, channel) matrix along the axes where `strides` are zero.
// It does nothing if `gradient` is null.
void reduce_to_parameter(const DoubleSumPair* totals, double DoubleSumPair::* member,
                         Index image_count, Index channel_count, ParameterStrides strides,
                         float* gradient);

}  // namespace fastcnn::FASTCNN_ISA::norm

// The forward pass of cross-entropy, which also computes grad_logits.
#include <atomic>
#include <stdexcept>

#include "loss/cross_entropy.h"

namespace fastcnn::FASTCNN_ISA::cross_entropy {
namespace {

// Sums `part(Range)` over the workers' partitions of [0, count), in a fixed order.
template <class Part>
double sum_partitions(ParallelContext context, Index count, const Part& part) {
  context = context.limit_workers(count);
  const Scratch<double> parts(context.worker_count());
  context.run([&](int worker) { parts[worker] = part(context.get_partition(count, worker)); });
  double sum = 0;
  for (int worker = 0; worker < context.worker_count(); ++worker) sum += parts[worker];
  return sum;
}

class CrossEntropyForward final : public Plan {
 public:
  explicit CrossEntropyForward(const Options& options)
      : batch_size_(options.integer("batch_size")),
        classes_(options.integer("classes")),
        positions_(options.integer("positions")),
        ignore_index_(options.integer("ignore_index")),
        smoothing_(options.real("smoothing")),
        target_kind_(options.flag("soft_target") ? TargetKind::kProbabilities
                     : smoothing_ > 0            ? TargetKind::kSmoothed
                                                 : TargetKind::kClassIndex),
        reduces_(options.text("reduction") != "none"),
        averages_(options.text("reduction") == "mean"),
        class_lanes_(options.text("vector_axis") == "classes"),
        tile_count_(std::clamp<Index>(kTileVectors / classes_, 1, 16)) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    const float* weights = tensors.get<float>(LossForwardOperand::kWeight);
    const double total_weight =
        target_kind_ == TargetKind::kProbabilities
            ? static_cast<double>(batch_size_ * positions_)
            : check_targets(tensors.get<Index>(LossForwardOperand::kTarget), weights, context);
    const double divisor = averages_ ? total_weight : 1;
    const LossParams params{classes_, weights, static_cast<float>(1 - smoothing_),
                            static_cast<float>(smoothing_ / classes_),
                            static_cast<float>(1 / divisor)};
    const Arguments args{params,
                         tensors.get<float>(LossForwardOperand::kLogits),
                         tensors.get<float>(LossForwardOperand::kTarget),
                         tensors.get<Index>(LossForwardOperand::kTarget),
                         reduces_ ? nullptr : tensors.get<float>(LossForwardOperand::kLoss),
                         tensors.get<float>(LossForwardOperand::kGradLogits)};
    context = context.limit_by_work(batch_size_ * positions_ * classes_, 1 << 13);
    const double total = target_kind_ == TargetKind::kClassIndex
                             ? compute_loss<TargetKind::kClassIndex>(args, context)
                         : target_kind_ == TargetKind::kSmoothed
                             ? compute_loss<TargetKind::kSmoothed>(args, context)
                             : compute_loss<TargetKind::kProbabilities>(args, context);
    if (reduces_)
      *tensors.get<float>(LossForwardOperand::kLoss) = static_cast<float>(total / divisor);
  }

 private:
  // The target number of logit vectors per group.
  static constexpr Index kTileVectors = 512;

  struct Arguments {
    LossParams params;
    const float *logits, *probabilities;
    const Index* targets;
    float *losses, *grad_logits;
  };

  bool is_valid_target(Index target) const {
    return (target == ignore_index_) |
           (static_cast<std::uint64_t>(target) < std::uint64_t(classes_));
  }

  // Throws if a target is out of range. Returns the total weight of the samples that are not
  // ignored.
  double check_targets(const Index* targets, const float* weights, ParallelContext context) const {
    const Index samples = batch_size_ * positions_;
    std::atomic<bool> all_valid = true;
    const double total =
        sum_partitions(context.limit_by_work(samples), samples, [&](Range partition) {
          Index valid = 0, counted = 0;
          for (Index i = partition.begin; i < partition.end; ++i) {
            valid += is_valid_target(targets[i]);
            counted += targets[i] != ignore_index_;
          }
          if (valid < partition.size()) all_valid = false;
          if (!all_valid || !weights || !averages_) return static_cast<double>(counted);
          double weight = 0;
          for (Index i = partition.begin; i < partition.end; ++i) {
            if (targets[i] != ignore_index_) weight += weights[targets[i]];
          }
          return weight;
        });
    for (Index i = 0; !all_valid && i < samples; ++i) {
      if (is_valid_target(targets[i])) continue;
      throw std::out_of_range("Target " + std::to_string(targets[i]) + " is out of bounds.");
    }
    return total;
  }

  template <TargetKind kTargetKind>
  double compute_loss(const Arguments& args, ParallelContext context) const {
    if (class_lanes_) {
      return sum_partitions(context, batch_size_,
                            [&](Range rows) { return run_class_lanes<kTargetKind>(args, rows); });
    }
    const Index groups = positions_ == 1 ? ceil_div(batch_size_, get_group_size())
                                         : batch_size_ * ceil_div(positions_, get_group_size());
    return sum_partitions(context, groups, [&](Range partition) {
      return run_sample_lanes<kTargetKind>(args, partition);
    });
  }

  template <TargetKind kTargetKind>
  double run_class_lanes(const Arguments args, Range rows) const {
    double total = 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index start = row * classes_;
      Samples sample{args.logits + start, nullptr,
                     args.grad_logits ? args.grad_logits + start : nullptr};
      if constexpr (kTargetKind == TargetKind::kProbabilities) {
        sample.probabilities = args.probabilities + start;
      } else {
        const bool is_counted = args.targets[row] != ignore_index_;
        const Index target = is_counted ? args.targets[row] : 0;
        sample.is_counted = splat_int(is_counted ? -1 : 0);
        sample.target = splat_int(static_cast<int>(target));
        sample.class_weight = splat(args.params.weights ? args.params.weights[target] : 1);
      }
      const float loss = compute_cross_entropy<ClassLanes, kTargetKind>(args.params, sample)[0];
      if (args.losses) args.losses[row] = loss;
      total += loss;
    }
    return total;
  }

  // Samples are packed one group at a time into tiles of (classes, kLanes) in scratch memory. With
  // `positions_ == 1`, packing is a transpose. Otherwise it copies a long run of each class,
  // because planes that are a power of two apart would evict each other between the passes.
  struct Group {
    Index first_sample, first_logit, size;
  };

  Index get_group_size() const { return tile_count_ * kLanes; }

  Group get_group(Index index) const {
    if (positions_ == 1) {
      const Index row = index * get_group_size();
      return {row, row * classes_, std::min(get_group_size(), batch_size_ - row)};
    }
    const Index per_image = ceil_div(positions_, get_group_size());
    const Index image = index / per_image, position = index % per_image * get_group_size();
    return {image * positions_ + position, image * classes_ * positions_ + position,
            std::min(get_group_size(), positions_ - position)};
  }

  template <TargetKind kTargetKind>
  double run_sample_lanes(const Arguments args, Range groups) const {
    constexpr bool kSoft = kTargetKind == TargetKind::kProbabilities;
    const Index group_floats = get_group_size() * classes_;
    const Scratch<float> tiles(kSoft ? 2 * group_floats : group_floats);
    double total = 0;
    for (Index index = groups.begin; index < groups.end; ++index) {
      const Group part = get_group(index), next = get_group(index + 1);
      pack_tiles(args.logits + part.first_logit, tiles.data(), part.size);
      if (kSoft) pack_tiles(args.probabilities + part.first_logit, &tiles[group_floats], part.size);
      for (Index i = 0; i < part.size; i += kLanes) {
        const int count = static_cast<int>(std::min<Index>(kLanes, part.size - i));
        float* tile = &tiles[i * classes_];
        if (index + 1 < groups.end) prefetch(args.logits + next.first_logit, i);
        if (args.grad_logits) prefetch(args.grad_logits + part.first_logit, i);
        Samples samples{tile, kSoft ? tile + group_floats : nullptr,
                        args.grad_logits ? tile : nullptr};
        samples.is_counted = make_prefix_mask(count);
        if (!kSoft) load_targets(samples, args, part.first_sample + i, count);
        const Vec losses = compute_cross_entropy<SampleLanes, kTargetKind>(args.params, samples);
        if (args.losses) store(args.losses + part.first_sample + i, losses, count);
        total += reduce_sum(losses);
      }
      if (args.grad_logits)
        unpack_tiles(tiles.data(), args.grad_logits + part.first_logit, part.size);
    }
    return total;
  }

  // Prefetches one tile of a group into L2, to overlap its loads with arithmetic.
  FASTCNN_INLINE void prefetch(const float* group, Index sample) const {
    const float* const first = group + (positions_ == 1 ? sample * classes_ : sample);
    const Index step = positions_ == 1 ? kLanes : positions_;
    for (Index c = 0; c < classes_; ++c) __builtin_prefetch(first + c * step, 0, 2);
  }

  FASTCNN_INLINE void load_targets(Samples& samples, const Arguments& args, Index first,
                                   int count) const {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    const auto [low, high] =
        load_pairs(reinterpret_cast<const float*>(args.targets + first), count);
    samples.is_counted &= ((IntVec)low != static_cast<std::int32_t>(ignore_index_)) |
                          ((IntVec)high != static_cast<std::int32_t>(ignore_index_ >> 32));
    samples.target = (IntVec)low & samples.is_counted;
    samples.class_weight = splat(1);
    if (const float* weights = args.params.weights) {
      FASTCNN_UNROLL
      for (int i = 0; i < kLanes; ++i) samples.class_weight[i] = weights[samples.target[i]];
    }
  }

  // Calls `body(tensor_offset, tile_offset, count)` for each vector of positions.
  template <class Body>
  FASTCNN_INLINE void for_each_run(Index size, const Body& body) const {
    const Index classes = classes_, positions = positions_;
    for (Index c = 0; c < classes; ++c) {
      for_each_vector(size, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        body(c * positions + i, i * classes + c * kLanes, count);
      });
    }
  }

  // Calls `body(tensor_offset, tile_offset, rows, classes)` for each kLanes × kLanes block.
  template <class Body>
  FASTCNN_INLINE void for_each_transpose_block(Index size, const Body& body) const {
    const Index classes = classes_;
    for_each_vector(size, [&](Index row, int rows) FASTCNN_INLINE_LAMBDA {
      for (Index c = 0; c < classes; c += kLanes) {
        const int count = static_cast<int>(std::min<Index>(kLanes, classes - c));
        body(row * classes + c, row * classes + c * kLanes, rows, count);
      }
    });
  }

  [[gnu::noinline]] void pack_tiles(const float* tensor, float* tiles, Index size) const {
    if (positions_ > 1) {
      return for_each_run(size, [=](Index from, Index to, int count) FASTCNN_INLINE_LAMBDA {
        store(tiles + to, load(tensor + from, count));
      });
    }
    const Index row_stride = classes_;
    for_each_transpose_block(
        size, [=](Index from, Index to, int rows, int count) FASTCNN_INLINE_LAMBDA {
          Vec block[kLanes];
          FASTCNN_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            block[i] = i < rows ? load(tensor + from + i * row_stride, count) : Vec{};
          }
          transpose(block);
          FASTCNN_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            if (i < count) store(tiles + to + i * kLanes, block[i]);
          }
        });
  }

  [[gnu::noinline]] void unpack_tiles(const float* tiles, float* tensor, Index size) const {
    if (positions_ > 1) {
      return for_each_run(size, [=](Index to, Index from, int count) FASTCNN_INLINE_LAMBDA {
        store(tensor + to, load(tiles + from), count);
      });
    }
    const Index row_stride = classes_;
    for_each_transpose_block(size,
                             [=](Index to, Index from, int rows, int count) FASTCNN_INLINE_LAMBDA {
                               Vec block[kLanes];
                               FASTCNN_UNROLL
                               for (int i = 0; i < kLanes; ++i) {
                                 block[i] = i < count ? load(tiles + from + i * kLanes) : Vec{};
                               }
                               transpose(block);
                               FASTCNN_UNROLL
                               for (int i = 0; i < kLanes; ++i) {
                                 if (i < rows) store(tensor + to + i * row_stride, block[i], count);
                               }
                             });
  }

  Index batch_size_, classes_, positions_, ignore_index_;
  double smoothing_;
  TargetKind target_kind_;
  bool reduces_, averages_, class_lanes_;
  Index tile_count_;  // Per group.
};

}  // namespace
}  // namespace fastcnn::FASTCNN_ISA::cross_entropy

namespace fastcnn::FASTCNN_ISA {

PlanPtr loss_forward(const Options& options) {
  return std::make_unique<cross_entropy::CrossEntropyForward>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

// Dropout. The forward and backward passes multiply by the same random factors.
//
// An element's factor depends on its row-major index and not on the layout, because a checkpoint's
// recomputation may run in another layout than its first pass.
#include <cmath>

#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

// The most elements in a thread's unit of work.
constexpr Index kTaskSize = 1 << 12;

// The output function of SplitMix64, which makes the keys of different seeds independent.
std::uint64_t mix_bits(std::uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// The counters have 32 bits, so the index's upper bits select the key.
std::uint64_t get_key(std::uint64_t seed, Index index) {
  return mix_bits(mix_bits(seed) + ((index >> 32) + 1) * 0x9e3779b97f4a7c15);
}

// A keyed hash of the counters. The multipliers are those of Wellons's "triple32", whose avalanche
// bias is that of a random permutation. Half of the key enters after the first round, so that
// seeds whose counters overlap still get unrelated bits.
FASTCNN_INLINE UintVec generate_random_bits(UintVec counters, std::uint64_t key) {
  UintVec z = counters + static_cast<std::uint32_t>(key);
  z = (z ^ z >> 17) * 0xed5ad4bb;
  z = (z ^ z >> 11 ^ static_cast<std::uint32_t>(key >> 32)) * 0xac4c1b51;
  return (z ^ z >> 15) * 0x31848bab;
}

// In memory, the tensor is [matrix][row][column], and in row-major order [matrix][column][row].
// So a contiguous tensor has one row, a channels-last one has a row for each pixel, and a
// batch-blocked one has a column for each lane.
class Dropout final : public Plan {
 public:
  explicit Dropout(const Options& options)
      : size_(options.integer("size")),
        matrix_(options.pair("matrix")),
        threshold_(static_cast<std::uint32_t>(std::ldexp(options.real("p"), 32))),
        scale_(static_cast<float>(1 / (1 - options.real("p")))) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    const std::uint64_t seed = *tensors.get<std::uint64_t>(DropoutOperand::kSeed);
    context.limit_by_work(size_).parallel_for(ceil_div(size_, kTaskSize), [&](Range tasks) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Range elements{task * kTaskSize, std::min((task + 1) * kTaskSize, size_)};
        apply_dropout(tensors.get<float>(DropoutOperand::kInput),
                      tensors.get<float>(DropoutOperand::kOutput), elements,
                      get_key(seed, elements.begin));
      }
    });
  }

 private:
  void apply_dropout(const float* x, float* y, Range elements, std::uint64_t key) const {
    const std::uint32_t threshold = threshold_, column_step = matrix_.h;
    const Vec scale = splat(scale_);
    const UintVec lane_steps = (UintVec)get_lane_indices() * column_step;
    const Index height = matrix_.h, width = matrix_.w;
    Index at = elements.begin, column = at % width, row = at / width % height;
    Index matrix_start = at - row * width - column;
    while (at < elements.end) {
      const Index length = std::min(width - column, elements.end - at);
      UintVec counters =
          lane_steps + static_cast<std::uint32_t>(matrix_start + column * height + row);
      for_each_vector(length, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
        // Multiply instead of selecting, because torch turns a dropped inf into NaN.
        const Vec factor = select(generate_random_bits(counters, key) >= threshold, scale, Vec{});
        store(y + at + i, load(x + at + i, count) * factor, count);
        counters += kLanes * column_step;
      });
      at += length, column = 0;
      if (++row == height) row = 0, matrix_start = at;
    }
  }

  Index size_;
  Pair matrix_;
  std::uint32_t threshold_;
  float scale_;
};

}  // namespace

PlanPtr dropout(const Options& options) { return std::make_unique<Dropout>(options); }

}  // namespace fastcnn::FASTCNN_ISA

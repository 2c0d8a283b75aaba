// Copies one input of a concatenation to its slice of the result. The input is `row_count` dense
// rows, which are pixels in channels-last and images in NCHW.
#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA {
namespace {

enum class CatOperand { kInput, kSlice };

class Cat final : public Plan {
 public:
  explicit Cat(const Options& options)
      : row_count_(options.integer("row_count")),
        row_size_(options.integer("row_size")),
        row_stride_(options.integer("row_stride")) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    const float* const input = tensors.get<float>(CatOperand::kInput);
    float* const slice = tensors.get<float>(CatOperand::kSlice);
    const Index size = row_count_ * row_size_;
    context.limit_by_work(size).parallel_for(
        size, [=, row_size = row_size_, row_stride = row_stride_](Range elements) {
          Index row = elements.begin / row_size, column = elements.begin % row_size;
          for (Index start = elements.begin; start < elements.end; ++row, column = 0) {
            const Index length = std::min(row_size - column, elements.end - start);
            float* const to = slice + row * row_stride + column;
            for_each_vector(length, [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
              store(to + i, load(input + start + i, count), count);
            });
            start += length;
          }
        });
  }

 private:
  Index row_count_, row_size_, row_stride_;
};

}  // namespace

PlanPtr cat(const Options& options) { return std::make_unique<Cat>(options); }

}  // namespace fastcnn::FASTCNN_ISA

// Unpadded 2×2 pooling with stride 2 on NCHW planes, with columns in the SIMD lanes. One shuffle
// separates even and odd columns, so both passes stream through memory without a transpose.
#include "pool/pool.h"

namespace fastcnn::FASTCNN_ISA::pooling {
namespace {

class Pool2x2Stride2 final : public Plan {
 public:
  explicit Pool2x2Stride2(const Options& options) : shape_(options) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    const Buffers buffers = Buffers::from_tensors(tensors);
    context.limit_by_work(shape_.get_input_numel())
        .parallel_for(shape_.planes * shape_.output.h, [&](Range rows) {
          if (shape_.backward) {
            shape_.is_max ? backward<true>(buffers, rows) : backward<false>(buffers, rows);
          } else {
            shape_.is_max ? forward<true>(buffers, rows) : forward<false>(buffers, rows);
          }
        });
  }

 private:
  // Calls `body(input_offset, output_offset, is_last_row_of_plane)` for each output row.
  template <class Body>
  FASTCNN_INLINE void for_each_row(Range rows, const Body& body) const {
    const Pair input_size = shape_.input_size, output = shape_.output;
    Index plane = rows.begin / output.h, row = rows.begin % output.h;
    for (Index i = rows.begin; i < rows.end; ++i) {
      body((plane * input_size.h + 2 * row) * input_size.w, i * output.w, row + 1 == output.h);
      if (++row == output.h) ++plane, row = 0;
    }
  }

  template <bool kMax>
  void forward(const Buffers buffers, Range rows) const {
    const Shape shape = shape_;
    for_each_row(rows, [&](Index input, Index output, bool) FASTCNN_INLINE_LAMBDA {
      for_each_overlapping_vector(
          shape.output.w, [&](Index column, int count) FASTCNN_INLINE_LAMBDA {
            const float* x = buffers.source + input + 2 * column;
            const Deinterleaved top = load_pairs(x, count),
                                bottom = load_pairs(x + shape.input_size.w, count);
            if constexpr (kMax) {
              RunningMax argmax{top.first, IntVec{}};
              argmax.update(top.second, 1);
              argmax.update(bottom.first, 2);
              argmax.update(bottom.second, 3);
              if (shape.relu) argmax.apply_relu();
              store(buffers.destination + output + column, argmax.value, count);
              if (buffers.mask) store_bytes(buffers.mask + output + column, argmax.index, count);
            } else {
              const Vec sum = (top.first + top.second) + (bottom.first + bottom.second);
              store(buffers.destination + output + column, sum / shape.get_full_divisor(), count);
            }
          });
    });
  }

  template <bool kMax>
  void backward(const Buffers buffers, Range rows) const {
    const Shape shape = shape_;
    const Index width = shape.input_size.w;
    const float weight = 1 / shape.get_full_divisor();
    for_each_row(rows, [&](Index input, Index output, bool last) FASTCNN_INLINE_LAMBDA {
      float* dx = buffers.destination + input;
      for_each_overlapping_vector(shape.output.w, [&](Index column,
                                                      int count) FASTCNN_INLINE_LAMBDA {
        const Vec gradient = load(buffers.source + output + column, count);
        const IntVec argmax = kMax ? load_bytes(buffers.mask + output + column, count) : IntVec{};
        const auto at = [&](int index) FASTCNN_INLINE_LAMBDA {
          return kMax ? select_gradient(index, argmax, gradient) : gradient * weight;
        };
        store_pairs(dx + 2 * column, {at(0), at(1)}, count);
        store_pairs(dx + width + 2 * column, {at(2), at(3)}, count);
      });
      // An odd last column or row belongs to no window.
      if (width % 2) dx[width - 1] = dx[2 * width - 1] = 0;
      if (last && shape.input_size.h % 2) std::fill_n(dx + 2 * width, width, 0.0f);
    });
  }

  Shape shape_;
};

}  // namespace
}  // namespace fastcnn::FASTCNN_ISA::pooling

namespace fastcnn::FASTCNN_ISA {

PlanPtr pool_2x2s2(const Options& options) {
  return std::make_unique<pooling::Pool2x2Stride2>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

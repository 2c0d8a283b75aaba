// After a 2x2 max-pool, at least three quarters of a convolution's grad_output are zeros. The
// sparse algorithm lists the nonzeros and multiplies only those.
#pragma once

#include "conv/nhwc/image_io.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

// Each nonzero multiplies one vector per tap. This many accumulators hide the FMA latency.
constexpr int kMaxTileTaps = 10;

// The L1 budget for the dense operand, in vectors. The rest holds the lists and the sums.
inline Index get_l1_vector_budget() { return get_l1_bytes() * 3 / 4 / sizeof(Vec); }

// Concatenated lists of nonzeros (CSR). Each has a value and an offset into the dense operand.
class NonzeroLists {
 public:
  NonzeroLists(Index nonzeros, Index lists)
      : values_(nonzeros + kLanes), offsets_(nonzeros + kLanes), ends_(lists) {}

  // Overwrites the lists. It is a separate small object so that its state stays in registers.
  struct Builder {
    float* values;
    Offset32 *offsets, *ends;
    Offset32 size = 0;

    FASTCNN_INLINE void add(IntVec is_nonzero, Vec value, IntVec offset) {
      const LaneCompressor compressor(is_nonzero);
      store(values + size, compressor.compress(value));
      store(reinterpret_cast<float*>(offsets + size), compressor.compress((Vec)offset));
      size += compressor.count();
    }
    FASTCNN_INLINE void end_list() { *ends++ = size; }
  };
  Builder make_builder() const { return {values_.data(), offsets_.data(), ends_.data()}; }

  // to[list_offsets[list] + to_taps[t]] += sum over the list of value * from[offset +
  // from_taps[t]].
  struct SpmmParams {
    Index lists, taps;
    const float* from;
    const Index* from_taps;
    float* to;
    const Index *list_offsets, *to_taps;
    SoftwarePrefetcher* prefetcher;  // Advanced once per kListsPerPrefetch lists, or null.
  };
  static constexpr std::size_t kListsPerPrefetch = 4;

  void run_spmm(const SpmmParams& sums) const {
    with_constant<kMaxTileTaps>(sums.taps, [&](auto taps) { run_spmm_tile<taps>(sums); });
  }

 private:
  template <int kTaps>
  __attribute__((noinline)) void run_spmm_tile(const SpmmParams& sums) const {
    const float* from[kTaps];
    FASTCNN_UNROLL
    for (int t = 0; t < kTaps; ++t) from[t] = make_opaque(sums.from + sums.from_taps[t]);
    const float* const values = values_.data();
    const Offset32* const offsets = offsets_.data();
    Index index = 0;
    for (Index list = 0; list < sums.lists; ++list) {
      if (list % kListsPerPrefetch == 0 && sums.prefetcher) sums.prefetcher->advance();
      const Index end = ends_[list];
      if (index == end) continue;
      Vec accumulators[kTaps] = {};
      do {
        const Vec value = splat(values[index]);
        const Index offset = offsets[index];
        FASTCNN_UNROLL
        for (int t = 0; t < kTaps; ++t) accumulators[t] += value * load(from[t] + offset);
      } while (++index != end);
      float* const to = sums.to + sums.list_offsets[list];
      const Index* const to_taps = make_opaque(sums.to_taps);
      FASTCNN_UNROLL
      for (int t = 0; t < kTaps; ++t) {
        float* const sum = to + to_taps[t];
        store(sum, load(sum) + accumulators[t]);
      }
    }
  }

  Scratch<float> values_;
  Scratch<Offset32> offsets_, ends_;
};

// Each tap's offset from the origin of a receptive field, for the given pixel strides.
inline std::vector<Index> get_tap_offsets(const ConvShape& shape, Pair strides) {
  std::vector<Index> offsets;
  for (Index row = 0; row < shape.kernel_size.h; ++row) {
    for (Index column = 0; column < shape.kernel_size.w; ++column) {
      offsets.push_back(row * shape.dilation.h * strides.h + column * shape.dilation.w * strides.w);
    }
  }
  return offsets;
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

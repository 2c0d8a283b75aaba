// Runs any pooling pass on a patch of pixels, vectorized over each pixel's floats.
#pragma once

#include "pool/axis.h"

namespace fastcnn::FASTCNN_ISA::pooling {

// The offset and lane count of one vector access.
struct VectorSlot {
  Index offset;
  int count;
};

// Each reducer combines the taps of one destination vector.

template <bool kMasked>
struct MaxReducer {
  FASTCNN_INLINE void start(int first_index) {
    argmax = {splat(-std::numeric_limits<float>::infinity()), splat_int(first_index)};
  }
  FASTCNN_INLINE void add(const Buffers& buffers, VectorSlot slot, int index, float) {
    argmax.update(load(buffers.source + slot.offset, slot.count), index);
  }
  FASTCNN_INLINE void end_row() {}
  FASTCNN_INLINE void finish(const Buffers& buffers, VectorSlot slot, float, bool relu) {
    if (relu) argmax.apply_relu();
    store(buffers.destination + slot.offset, argmax.value, slot.count);
    if constexpr (kMasked) store_bytes(buffers.mask + slot.offset, argmax.index, slot.count);
  }

  RunningMax argmax;
};

// Sums each row separately, to limit the rounding error of a large window.
struct AverageReducer {
  FASTCNN_INLINE void start(int) { sum = row = Vec{}; }
  FASTCNN_INLINE void add(const Buffers& buffers, VectorSlot slot, int, float) {
    row += load(buffers.source + slot.offset, slot.count);
  }
  FASTCNN_INLINE void end_row() { sum += std::exchange(row, Vec{}); }
  FASTCNN_INLINE void finish(const Buffers& buffers, VectorSlot slot, float divisor, bool) {
    store(buffers.destination + slot.offset, sum / divisor, slot.count);
  }

  Vec sum, row;
};

template <bool kMasked>
struct GradientReducer {
  FASTCNN_INLINE void start(int) { sum = Vec{}; }
  FASTCNN_INLINE void add(const Buffers& buffers, VectorSlot slot, int index, float weight) {
    const Vec gradient = load(buffers.source + slot.offset, slot.count);
    if constexpr (kMasked) {
      sum += select_gradient(index, load_bytes(buffers.mask + slot.offset, slot.count), gradient);
    } else {
      sum += gradient * weight;
    }
  }
  FASTCNN_INLINE void end_row() {}
  FASTCNN_INLINE void finish(const Buffers& buffers, VectorSlot slot, float, bool) {
    store(buffers.destination + slot.offset, sum, slot.count);
  }

  Vec sum;
};

struct Box {
  Index area() const { return rows.size() * columns.size(); }

  Range rows, columns;
};

// `requested` is the box to compute. `source` and `destination` are the boxes in the buffers.
struct Patch {
  Buffers buffers;
  Box source, destination, requested;
};

class Stencil {
 public:
  // `pixel_size` is the number of floats per pixel of a patch.
  Stencil(const Shape& shape, Index pixel_size)
      : rows(shape, &Pair::h), columns(shape, &Pair::w), shape_(shape), pixel_size_(pixel_size) {}

  void apply(const Patch& patch) const {
    const bool masked = patch.buffers.mask != nullptr;
    if (shape_.backward) {
      masked ? apply<GradientReducer<true>>(patch) : apply<GradientReducer<false>>(patch);
    } else if (shape_.is_max) {
      masked ? apply<MaxReducer<true>>(patch) : apply<MaxReducer<false>>(patch);
    } else {
      apply<AverageReducer>(patch);
    }
  }

  const Axis rows, columns;

 private:
  // The number of vectors reduced together, to amortize the loop over taps and hide its latency.
  static constexpr int kBlock = 4;

  struct Offsets {
    Offsets operator+(Index by) const { return {source + by, destination + by}; }

    Index source, destination;
  };

  // The state shared by all vectors of one destination pixel.
  struct Pixel {
    template <class Reducer, int kVectors>
    FASTCNN_INLINE void fill(Offsets first, Offsets step, int count) const {
      Reducer reducers[kVectors];
      const bool empty = row.taps.empty() || column.taps.empty();
      const int first_index = empty ? kNoArgmax : row.taps[0].index + column.taps[0].index;
      FASTCNN_UNROLL
      for (Reducer& reducer : reducers) reducer.start(first_index);
      for (const Tap& row_tap : row.taps) {
        for (const Tap& column_tap : column.taps) {
          const Index offset =
              first.source + row_tap.offset * source_pitch + column_tap.offset * pixel_size;
          FASTCNN_UNROLL
          for (int i = 0; i < kVectors; ++i) {
            reducers[i].add(buffers, {offset + i * step.source, count},
                            row_tap.index + column_tap.index, row_tap.weight * column_tap.weight);
          }
        }
        FASTCNN_UNROLL
        for (Reducer& reducer : reducers) reducer.end_row();
      }
      FASTCNN_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const VectorSlot slot{first.destination + i * step.destination, count};
        reducers[i].finish(buffers, slot, row.divisor * column.divisor, relu);
      }
    }

    Buffers buffers;
    Index source_pitch, pixel_size;
    bool relu;
    Position row{}, column{};
  };

  template <class Reducer>
  [[gnu::noinline]] void apply(const Patch patch) const {
    const Index pixel_size = pixel_size_,
                destination_pitch = patch.destination.columns.size() * pixel_size;
    const Range requested = patch.requested.columns;
    Pixel pixel{patch.buffers, patch.source.columns.size() * pixel_size, pixel_size, shape_.relu};

    for (Index r = patch.requested.rows.begin; r < patch.requested.rows.end; ++r) {
      pixel.row = rows[r];
      const Offsets row_start{(pixel.row.origin - patch.source.rows.begin) * pixel.source_pitch,
                              (r - patch.destination.rows.begin) * destination_pitch};
      const auto move_to = [&](Index c) FASTCNN_INLINE_LAMBDA {
        pixel.column = columns[c];
        return Offsets{
            row_start.source + (pixel.column.origin - patch.source.columns.begin) * pixel_size,
            row_start.destination + (c - patch.destination.columns.begin) * pixel_size};
      };
      if (pixel_size >= kBlock * kLanes) {
        for (Index c = requested.begin; c < requested.end; ++c)
          fill_by_channel_blocks<Reducer>(pixel, move_to(c));
      } else {
        fill_by_pixel_blocks<Reducer>(pixel, requested, move_to);
      }
    }
  }

  // A block is kBlock consecutive vectors of one pixel.
  template <class Reducer>
  static FASTCNN_INLINE void fill_by_channel_blocks(const Pixel& pixel, Offsets start) {
    Index done = 0;
    for (; done + kBlock * kLanes <= pixel.pixel_size; done += kBlock * kLanes) {
      pixel.fill<Reducer, kBlock>(start + done, {kLanes, kLanes}, kLanes);
    }
    for (; done < pixel.pixel_size; done += kLanes) {
      pixel.fill<Reducer, 1>(start + std::min(done, pixel.pixel_size - kLanes), {}, kLanes);
    }
  }

  // A block is one vector from each of kBlock pixels that are one period apart.
  template <class Reducer, class MoveTo>
  FASTCNN_INLINE void fill_by_pixel_blocks(const Pixel& pixel, Range requested,
                                           const MoveTo& move_to) const {
    const Index period = columns.period(), pixel_size = pixel.pixel_size;
    const Offsets step{columns.advance() * pixel_size, period * pixel_size};
    const Range interior{columns.interior().begin, std::min(columns.interior().end, requested.end)};
    for (Index c = requested.begin; c < requested.end;) {
      if (c >= interior.begin && c + kBlock * period <= interior.end) {
        for (Index phase = 0; phase < period; ++phase) {
          fill_pixels<Reducer, kBlock>(pixel, move_to(c + phase), step);
        }
        c += kBlock * period;
      } else {
        fill_pixels<Reducer, 1>(pixel, move_to(c++), step);
      }
    }
  }

  template <class Reducer, int kPixels>
  static FASTCNN_INLINE void fill_pixels(const Pixel& pixel, Offsets start, Offsets step) {
    for_each_overlapping_vector(pixel.pixel_size,
                                [&](Index offset, int count) FASTCNN_INLINE_LAMBDA {
                                  pixel.fill<Reducer, kPixels>(start + offset, step, count);
                                });
  }

  Shape shape_;
  Index pixel_size_;
};

}  // namespace fastcnn::FASTCNN_ISA::pooling

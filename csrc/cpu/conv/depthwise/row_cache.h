// Keeps rows that are computed from a tensor while consecutive bands, which overlap, read them.
#pragma once

#include <bit>
#include <vector>

#include "conv/depthwise/layout_adapter.h"

namespace fastcnn::FASTCNN_ISA::depthwise {

// One thread's ring buffer of packed rows for each channel vector.
class RowCache {
 public:
  // Bands read up to `max_rows` rows. If that is 0, `read` must not be called. If bands cannot
  // overlap, one slot is enough.
  RowCache(Index max_rows, Index width, Index slot_count)
      : capacity_(max_rows ? std::bit_ceil(std::size_t(max_rows)) : 0),
        width_(width),
        slot_size_((capacity_ * width + 2) * kLanes),  // The padding avoids cache set conflicts.
        slots_(max_rows ? slot_count : 0),
        memory_(slots_.size() * slot_size_) {}

  // Returns a view of `rows` that prefetches what `source` would. For the rows that are not cached,
  // it calls `compute(from, size, to)` with views of `source` and of the cache.
  template <class Compute>
  View read(const View& source, Slice slice, Range rows, const Compute& compute) {
    const Index index = slots_.size() == 1 ? 0 : slice.vector;
    View view = source.make_copy(&memory_[index * slot_size_], 0, width_);
    view.row_mask = capacity_ - 1;
    Slot& slot = slots_[index];
    const bool continues = slot.slice == slice && slot.rows.begin <= rows.begin;
    for (Index row = continues ? std::max(rows.begin, slot.rows.end) : rows.begin;
         row < rows.end;) {
      const Index count = std::min(rows.end - row, capacity_ - (row & view.row_mask));
      compute(source.get_pixels(row), Pair{count, width_}, view.get_pixels(row));
      row += count;
    }
    slot = {slice, rows};
    return view;
  }

 private:
  struct Slot {
    Slice slice{-1, -1};
    Range rows{};
  };

  Index capacity_, width_, slot_size_;
  std::vector<Slot> slots_;
  Scratch<float> memory_;
};

}  // namespace fastcnn::FASTCNN_ISA::depthwise

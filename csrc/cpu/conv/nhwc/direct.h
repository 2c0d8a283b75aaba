// Direct convolution as an implicit GEMM: each row of A is an output pixel's receptive field.
#pragma once

#include "conv/nhwc/algorithms.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

// The limits of the number of cells per block.
constexpr Index kMinBlockCells = 96, kMaxBlockCells = 128 * kTileRows;
constexpr Index kBlocksPerL2 = 4;  // A block's operands use 1 / kBlocksPerL2 of L2.

// An NCHW input with at most this many channels, such as a photo, is not worth transposing.
constexpr Index kMaxPlanarChannels = 4;

// The input of a block of cells. All rows have one stride, so a tap has one offset for all cells.
// In a *planar* copy, each row holds one run of pixels per channel.
class InputBlock {
 public:
  InputBlock(const Grid& grid, const Footprint& footprint, const ImageReader& source,
             Index max_cells)
      : grid_(grid),
        footprint_(footprint),
        source_(source),
        full_region_(footprint.get_region({0, {0, grid.size.h}, {0, grid.size.w}})),
        in_place_(source.is_in_place() &&
                  full_region_.clip_to(source.size()).size() == full_region_.size()),
        is_planar_(source.is_plain_nchw() && source.channels() <= kMaxPlanarChannels),
        row_stride_((in_place_ ? source.size().w : full_region_.columns.size()) *
                    source.channels()),
        copy_(in_place_ ? 0 : get_max_rows(max_cells) * row_stride_),
        cells_(max_cells) {}

  Index offset(Pair pixel) const {
    return pixel.h * row_stride_ + pixel.w * (is_planar_ ? 1 : source_.channels());
  }
  Index channel_stride() const { return is_planar_ ? full_region_.columns.size() : 1; }

  // The window of the block's i-th cell starts at `data() + get_cell_offsets()[i]`.
  const float* data() const { return data_; }
  const Index* get_cell_offsets() const { return cells_.data(); }

  void load(Range block) {
    const Range channels{0, source_.channels()};
    data_ = in_place_ ? source_.get_view({}, channels, nullptr).data : copy_.data();
    const Index area = grid_.size.area(), width = grid_.size.w;
    const Index column_stride = offset({0, footprint_.step.w}),
                row_stride = offset({footprint_.step.h, 0});
    Index used_rows = 0;
    for (Index cell = block.begin; cell < block.end;) {
      const Index image = cell / area, first = cell % area;
      const Index last = std::min(block.end - image * area, area) - 1;
      const Range rows{first / width, last / width + 1};
      const Range columns =
          rows.size() == 1 ? Range{first % width, last % width + 1} : Range{0, width};
      const Region region = footprint_.get_region({image, rows, columns});
      Index start = used_rows * row_stride_;
      if (in_place_) {
        start = source_.get_view(region, channels, nullptr).data - data_;
      } else {
        float* const to = copy_.data() + start;
        is_planar_ ? source_.gather_planes(region, to, row_stride_, channel_stride())
                   : source_.gather(region, channels, {to, row_stride_, channels.size()});
        used_rows += region.rows.size();
      }
      for (Index i = first, column = first % width; i <= last; ++i, ++cell) {
        cells_[cell - block.begin] = start + (column - columns.begin) * column_stride;
        if (++column == width) column = 0, start += row_stride;
      }
    }
  }

 private:
  Index get_max_rows(Index cells) const {
    const Index images = std::min(grid_.batch_size, cells / grid_.size.area() + 2);
    const Index rows =
        (cells / grid_.size.w + 2) * footprint_.step.h + images * footprint_.extent.h;
    return std::min(rows, images * full_region_.rows.size());
  }

  Grid grid_;
  Footprint footprint_;
  const ImageReader& source_;
  Region full_region_;
  bool in_place_, is_planar_;
  Index row_stride_;
  Scratch<float> copy_;
  Scratch<Index> cells_;
  const float* data_ = nullptr;
};

// The number of cells per block, if each cell reads and writes `floats` floats.
inline Index get_block_cell_count(Index floats) {
  return std::clamp(get_l2_floats() / kBlocksPerL2 / floats, kMinBlockCells, kMaxBlockCells);
}

// The panels of all groups.
struct GroupPanels {
  AlignedPartition panels;
  Index groups, columns;  // `columns` is per group.

  Index count() const { return groups * panels.count(); }
  Index width() const { return panels.max_size(); }
  Index group(Index i) const { return i / panels.count(); }
  Range get_range_in_group(Index i) const { return panels[i % panels.count()]; }
  Range operator[](Index i) const { return shift_range(get_range_in_group(i), group(i) * columns); }
};

}  // namespace fastcnn::FASTCNN_ISA::nhwc

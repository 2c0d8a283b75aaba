// The weight gradient of the sparse algorithm. Each filter lists the pooling windows with a nonzero
// gradient, and sums the receptive fields of their argmax pixels times that gradient.
#include "conv/nhwc/algorithms.h"
#include "conv/sparse/nonzero_lists.h"

namespace fastcnn::FASTCNN_ISA::nhwc {
namespace {

// Consecutive pooling windows: whole images, whole rows of one image, or part of one row.
struct Block {
  Range images;
  Region windows;  // Of the first image.

  Region get_region(Index i) const { return {images.begin + i, windows.rows, windows.columns}; }
};

// An NCHW view of a block's windows: the tensor itself, or a copy.
template <class T>
class NchwView {
 public:
  NchwView(TensorRef<T> tensor, const Block& block) : filters_(tensor.layout.channels) {
    const TensorLayout& layout = tensor.layout;
    if (!layout.channels_last) {
      plane_ = layout.size.area();
      data_ = tensor.data + block.images.begin * filters_ * plane_ +
              block.windows.rows.begin * layout.size.w + block.windows.columns.begin;
      return;
    }
    plane_ = block.windows.size().area();
    data_ = copy_.emplace(block.images.size() * filters_ * plane_).data();
    for (Index i = 0; i < block.images.size(); ++i) {
      copy_to_nchw(layout.get_pixels(tensor.data, block.get_region(i), 0),
                   {{1, plane_}, filters_, false}, {i, {0, 1}, {0, plane_}}, {0, filters_},
                   copy_->data());
    }
  }

  const T* at(Index image, Index filter) const {
    return data_ + (image * filters_ + filter) * plane_;
  }

 private:
  Index filters_, plane_;
  const T* data_;
  std::optional<Scratch<T>> copy_;
};

class SparseWeightGradient final : public WeightGradient {
 public:
  explicit SparseWeightGradient(const ConvShape& shape)
      : shape_(shape),
        grid_(shape.output_size, {1, 1}, shape.batch_size),
        footprint_(get_input_footprint(shape, {2, 2})),
        taps_(shape.kernel_size.area()),
        tap_tiles_(taps_, kMaxTileTaps),
        rows_(shape.output_size.h, get_max_block_size().h),
        columns_(shape.output_size.w, get_max_block_size().w),
        input_tile_size_(get_input_tile_size({rows_[0].size(), columns_[0].size()})),
        layout_(shape.batch_size,
                rows_.count() * columns_.count() > 1
                    ? 1
                    : std::max<Index>(get_max_tile_pixels() / input_tile_size_.area(), 1)),
        input_tap_offsets_(get_tap_offsets(shape, {input_tile_size_.w * kLanes, kLanes})),
        sum_taps_(make_offsets(taps_, kLanes)),
        sum_offsets_(make_offsets(shape.out_channels, taps_ * kLanes)) {}

  void run(const Arguments& args, ParallelContext context) const override {
    // Partition by blocks if there are enough and the sums fit in L2, and otherwise by channels.
    const Index vectors = ceil_div(shape_.in_channels, kLanes), size = vectors * get_vector_size();
    const Index blocks = layout_.count() * rows_.count() * columns_.count();
    const bool by_channels = size > get_l2_floats() / 2 || blocks < 4 * context.worker_count();
    const Index sets = by_channels ? context.get_even_group_count(vectors) : 1;
    const Index parts = std::min(
        round_up(ceil_div(blocks, kMaxAccumulatedGemms), context.worker_count() / sets), blocks);
    const Scratch<float> sums(parts * size);
    const ParallelContext reduction_context = context.limit_workers(parts * sets);
    reduction_context.run([&](int worker) {
      const Range items = reduction_context.get_partition(parts * sets, worker);
      for (Index item = items.begin; item < items.end; ++item) {
        accumulate_partition(args, worker,
                             ParallelContext(parts).get_partition(blocks, item / sets),
                             ParallelContext(sets).get_partition(vectors, item % sets),
                             sums.data() + item / sets * size);
      }
    });

    context.limit_by_work(parts * size).parallel_for(shape_.out_channels, [&](Range filters) {
      const Scratch<Vec> scratch(taps_ + 1);
      for (Index filter = filters.begin; filter < filters.end; ++filter) {
        for (Index v = 0; v < vectors; ++v) {
          Vec* const total =
              reinterpret_cast<Vec*>(&sums[v * get_vector_size() + sum_offsets_[filter]]);
          for (Index part = 1; part < parts; ++part) {
            for (Index t = 0; t < taps_; ++t) total[t] += total[part * size / kLanes + t];
          }
          store_taps(shape_, total, taps_, {filter, get_channels(v), args.dweight, false},
                     scratch.data());
        }
      }
    });
  }

 private:
  static Index get_max_tile_pixels() { return get_l1_vector_budget() * 3 / 4; }

  Pair get_input_tile_size(Pair windows) const {
    return footprint_.get_region({0, {0, windows.h}, {0, windows.w}}).size();
  }

  // The largest block of windows whose receptive fields fit in L1, at one vector per pixel.
  Pair get_max_block_size() const {
    Pair size = shape_.output_size;
    while (size.h > 1 && get_input_tile_size(size).area() > get_max_tile_pixels()) --size.h;
    while (size.w > kLanes && get_input_tile_size(size).area() > get_max_tile_pixels()) --size.w;
    return size;
  }

  Index get_vector_size() const { return shape_.out_channels * taps_ * kLanes; }
  Range get_channels(Index vector) const {
    return {vector * kLanes, std::min((vector + 1) * kLanes, shape_.in_channels)};
  }

  Block get_block(Index i) const {
    const Range images = layout_[i / columns_.count() / rows_.count()];
    return {images,
            {images.begin, rows_[i / columns_.count() % rows_.count()],
             columns_[i % columns_.count()]}};
  }

  Range get_cells(const Block& block) const {
    const auto& [image, rows, columns] = block.windows;
    const Index first = (image * grid_.size.h + rows.begin) * grid_.size.w + columns.begin;
    return {first, first + block.images.size() * block.windows.size().area()};
  }

  // `sums` is indexed by [channel vector][filter][tap].
  void accumulate_partition(const Arguments& args, Index worker, Range blocks, Range vectors,
                            float* sums) const {
    std::fill(sums + vectors.begin * get_vector_size(), sums + vectors.end * get_vector_size(),
              0.0f);
    const Index image_stride = input_tile_size_.area() * kLanes;
    const Scratch<float> input_tile(layout_[0].size() * image_stride);
    const NonzeroLists nonzeros(get_cells(get_block(0)).size() * shape_.out_channels,
                                shape_.out_channels);
    for (Index i = blocks.begin; i < blocks.end; ++i) {
      const Block block = get_block(i);
      const Range next = shift_range(get_cells(block), get_cells(block).size());
      SoftwarePrefetcher prefetcher = make_block_prefetcher(
          args.x.get_new_regions(grid_, next, footprint_),
          args.gradient.get_new_regions(grid_, next, Footprint::make_tiling({2, 2})),
          vectors.size() * tap_tiles_.count() *
              ceil_div(shape_.out_channels, NonzeroLists::kListsPerPrefetch));
      collect_nonzeros(args.gradient, block, nonzeros, [&](Index filter, Vec values) {
        if (vectors.begin == 0) args.bias.add(worker, filter, reduce_sum(values));
      });
      for (Index v = vectors.begin; v < vectors.end; ++v) {
        for (Index image = 0; image < block.images.size(); ++image) {
          args.x.gather(
              footprint_.get_region(block.get_region(image)), get_channels(v),
              {input_tile.data() + image * image_stride, input_tile_size_.w * kLanes, kLanes});
        }
        for (Index tile = 0; tile < tap_tiles_.count(); ++tile) {
          const Range taps = tap_tiles_[tile];
          nonzeros.run_spmm({.lists = shape_.out_channels,
                             .taps = taps.size(),
                             .from = input_tile.data(),
                             .from_taps = input_tap_offsets_.data() + taps.begin,
                             .to = sums + v * get_vector_size(),
                             .list_offsets = sum_offsets_.data(),
                             .to_taps = sum_taps_.data() + taps.begin,
                             .prefetcher = &prefetcher});
        }
      }
    }
  }

  // Also calls `observe(filter, sum)`, where the lanes of `sum` add up to the bias gradient.
  template <class Observe>
  void collect_nonzeros(const ImageReader& gradient, const Block& block,
                        const NonzeroLists& nonzeros, const Observe& observe) const {
    const NchwView values(gradient.get_values(), block);
    const NchwView argmax(gradient.get_argmax(), block);
    const Pair size = block.windows.size();
    const Offset32 row_offset = shape_.stride.h * input_tile_size_.w * kLanes,
                   column_offset = shape_.stride.w * kLanes;
    const Offset32 image_stride = input_tile_size_.area() * kLanes;
    const Scratch<Offset32> corners(size.area());
    for (Index y = 0; y < size.h; ++y) {
      for (Index x = 0; x < size.w; ++x)
        corners[y * size.w + x] = 2 * (y * row_offset + x * column_offset);
    }
    const float* const corner = reinterpret_cast<const float*>(corners.data());

    NonzeroLists::Builder builder = nonzeros.make_builder();
    for (Index filter = 0; filter < shape_.out_channels; ++filter) {
      Vec sum{};
      for (Offset32 image = 0; image < block.images.size(); ++image) {
        const float* const value = values.at(image, filter);
        const Byte* const argmax_row = argmax.at(image, filter);
        for_each_vector(size.area(), [&](Index i, int lanes) FASTCNN_INLINE_LAMBDA {
          const IntVec argmax_lanes = load_bytes(argmax_row + i, lanes);
          const IntVec is_selected =
              is_known_full(lanes) ? argmax_lanes < kOutputTileSize
                                   : (argmax_lanes < kOutputTileSize) & make_prefix_mask(lanes);
          const IntVec shift = (argmax_lanes >> 1) * row_offset +
                               (-(argmax_lanes & 1) & column_offset) + image * image_stride;
          const Vec gradients = load(value + i, lanes);
          builder.add(is_selected, gradients, (IntVec)load(corner + i, lanes) + shift);
          sum += select(is_selected, gradients, Vec{});
        });
      }
      builder.end_list();
      observe(filter, sum);
    }
  }

  ConvShape shape_;
  Grid grid_;
  Footprint footprint_;
  Index taps_;
  EvenPartition tap_tiles_, rows_, columns_;
  Pair input_tile_size_;  // The input pixels that a block reads per image.
  EvenPartition layout_;
  std::vector<Index> input_tap_offsets_, sum_taps_, sum_offsets_;
};

}  // namespace

std::unique_ptr<WeightGradient> make_sparse_weight_gradient(const ConvShape& shape) {
  return std::make_unique<SparseWeightGradient>(shape);
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

// The input gradient of the sparse algorithm. Each unpooled pixel lists the filters for which it is
// the argmax, sums their weights times the gradient, and adds the sum to its receptive field.
#include "conv/nhwc/algorithms.h"
#include "conv/sparse/nonzero_lists.h"

namespace fastcnn::FASTCNN_ISA::nhwc {
namespace {

class SparseInputGradient final : public ConvAlgorithm {
 public:
  explicit SparseInputGradient(const ConvShape& shape)
      : shape_(shape),
        footprint_(get_input_footprint(shape, {2, 2})),
        tap_tiles_(shape.kernel_size.area(), kMaxTileTaps),
        filter_stride_(tap_tiles_[0].size() * kLanes),
        filters_(shape.out_channels, get_l1_vector_budget() / tap_tiles_[0].size()),
        columns_(get_union(footprint_.get_region({0, {0, 1}, {0, shape.output_size.w}}).columns,
                           {0, shape.input_size.w})),
        weight_taps_(make_offsets(kMaxTileTaps, kLanes)) {}

  void run(const ImageReader& gradient, const Weights& weights, const ImageWriter& writer,
           ParallelContext context) const override {
    const Index vectors = ceil_div(shape_.in_channels, kLanes);
    const Scratch<float> packed(vectors * get_vector_size());
    std::vector<Index> list_offsets;
    for (Index tile = 0; tile < tap_tiles_.count(); ++tile) {
      for (Index t = 0; t < tap_tiles_[tile].size(); ++t) {
        list_offsets.push_back(tile * get_tile_size() + t * kLanes);
      }
    }
    context.limit_by_work(vectors * get_vector_size()).parallel_for(vectors, [&](Range partition) {
      for (Index v = partition.begin; v < partition.end; ++v) {
        weights.copy({v * kLanes, std::min((v + 1) * kLanes, shape_.in_channels)},
                     {0, shape_.out_channels},
                     {packed.data() + v * get_vector_size(), list_offsets.data(), filter_stride_});
      }
    });

    // With more workers than images, partition channels before rows, because bands overlap.
    const Index workers_per_image = ceil_div(context.worker_count(), shape_.batch_size);
    const AlignedPartition channels(
        shape_.in_channels, std::min(ceil_div(vectors, workers_per_image) * kLanes, kPanelWidth));
    const Index pixel_stride = channels.max_size(), row_stride = columns_.size() * pixel_stride;
    const Index cache_capacity =
        std::max(get_l2_floats() / 4 / row_stride, kMinBandHeight * footprint_.extent.h);
    const Index rows_per_worker =
        ceil_div(shape_.input_size.h, ceil_div(workers_per_image, channels.count()));
    const EvenPartition bands(shape_.input_size.h, std::min(cache_capacity, rows_per_worker));
    const Index images_per_block =
        std::clamp<Index>(kBlockWindows / shape_.output_size.area(), 1,
                          ceil_div(shape_.batch_size, 2 * context.worker_count()));
    const EvenPartition images(shape_.batch_size, bands.count() > 1 ? 1 : images_per_block);
    const Arguments args{gradient, writer, packed.data(), pixel_stride};
    context.parallel_for(images.count() * bands.count() * channels.count(), [&](Range items) {
      for (Index item = items.begin; item < items.end; ++item) {
        const Index band = item / channels.count();
        run_block(args, images[band / bands.count()], bands[band % bands.count()],
                  channels[item % channels.count()]);
      }
    });
  }

 private:
  static constexpr Index kMinBandHeight = 4;  // In footprints. Bands overlap by about one.
  static constexpr Index kBlockWindows = 64;  // Enough to amortize loading weights into L1.

  struct Arguments {
    const ImageReader& gradient;
    const ImageWriter& writer;
    const float* weights;  // [channel vector][tap tile][filter][tap]
    Index pixel_stride;
  };

  static Range get_union(Range a, Range b) {
    return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
  }

  Index get_tile_size() const { return shape_.out_channels * filter_stride_; }
  Index get_vector_size() const { return tap_tiles_.count() * get_tile_size(); }

  // The rows of pooling windows whose receptive fields intersect the input `rows`.
  Range get_window_rows(Range rows) const {
    const Index step = footprint_.step.h, top = rows.begin - footprint_.origin.h;
    const Index end = std::min(ceil_div(top + rows.size(), step), shape_.output_size.h);
    const Index begin = ceil_div(std::max<Index>(top - footprint_.extent.h + 1, 0), step);
    return {std::min(begin, end), end};
  }

  // Accumulates into a buffer that covers all receptive fields, including the padding.
  void run_block(const Arguments& args, Range images, Range band, Range channels) const {
    const Region windows{0, get_window_rows(band), {0, shape_.output_size.w}};
    const Region input_region = footprint_.get_region(windows);
    const Range rows = windows.empty() ? band : get_union(input_region.rows, band);
    const Pair strides{columns_.size() * args.pixel_stride, args.pixel_stride};
    const Index image_stride = rows.size() * strides.h;
    const Scratch<float> padded_gradient(images.size() * image_stride);
    std::fill_n(padded_gradient.data(), images.size() * image_stride, 0.0f);

    const Index count = images.size() * windows.size().area();
    const Scratch<Index> list_offsets(kOutputTileSize * count);
    Index* next_offset = list_offsets.data();
    for (Index image = 0; image < images.size(); ++image) {
      const Index top = image * image_stride + (input_region.rows.begin - rows.begin) * strides.h;
      for (Index y = 0; y < 2 * windows.rows.size(); y += 2) {
        for (Index x = 0; x < 2 * shape_.output_size.w; x += 2) {
          for (int i = 0; i < kOutputTileSize; ++i) {
            *next_offset++ = top + (y + i / 2) * shape_.stride.h * strides.h +
                             (x + i % 2) * shape_.stride.w * strides.w;
          }
        }
      }
    }

    const std::vector<Index> padded_tap_offsets = get_tap_offsets(shape_, strides);
    const NonzeroLists nonzeros(count * filters_.max_size(), kOutputTileSize * count);
    for (Index chunk = 0; count > 0 && chunk < filters_.count(); ++chunk) {
      collect_nonzeros(args.gradient, images, windows, filters_[chunk], nonzeros);
      for (Index channel = channels.begin; channel < channels.end; channel += kLanes) {
        const float* const weights = args.weights + channel / kLanes * get_vector_size() +
                                     filters_[chunk].begin * filter_stride_;
        for (Index tile = 0; tile < tap_tiles_.count(); ++tile) {
          nonzeros.run_spmm({.lists = kOutputTileSize * count,
                             .taps = tap_tiles_[tile].size(),
                             .from = weights + tile * get_tile_size(),
                             .from_taps = weight_taps_.data(),
                             .to = padded_gradient.data() + channel - channels.begin,
                             .list_offsets = list_offsets.data(),
                             .to_taps = padded_tap_offsets.data() + tap_tiles_[tile].begin,
                             .prefetcher = nullptr});
        }
      }
    }

    for (Index i = 0; i < images.size(); ++i) {
      const Pixels<float> all{padded_gradient.data() + i * image_stride, strides.h, strides.w};
      args.writer.write({images.begin + i, band, {0, shape_.input_size.w}}, channels,
                        all.from(band.begin - rows.begin, -columns_.begin));
    }
  }

  void collect_nonzeros(const ImageReader& gradient, Range images, Region windows, Range filters,
                        const NonzeroLists& nonzeros) const {
    NonzeroLists::Builder builder = nonzeros.make_builder();
    const int step = filter_stride_;
    for (windows.image = images.begin; windows.image < images.end; ++windows.image) {
      const NhwcView values(gradient.get_values().data, gradient.get_values().layout, windows,
                            filters);
      const NhwcView argmax(gradient.get_argmax().data, gradient.get_argmax().layout, windows,
                            filters);
      for (Index window = 0, count = windows.size().area(); window < count; ++window) {
        const float* const value = values.pixels.at(0, window);
        const Byte* const argmax_row = argmax.pixels.at(0, window);
        for (int position = 0; position < kOutputTileSize; ++position) {
          IntVec offsets = get_lane_indices() * step;
          for_each_vector(filters.size(), [&](Index k, int lanes) FASTCNN_INLINE_LAMBDA {
            const IntVec argmax_lanes = load_bytes(argmax_row + k, lanes) == position;
            builder.add(
                is_known_full(lanes) ? argmax_lanes : argmax_lanes & make_prefix_mask(lanes),
                load(value + k, lanes), offsets);
            offsets += kLanes * step;
          });
          builder.end_list();
        }
      }
    }
  }

  ConvShape shape_;
  Footprint footprint_;
  EvenPartition tap_tiles_;
  Index filter_stride_;       // In the packed weights.
  AlignedPartition filters_;  // Each chunk's weights fit in L1.
  Range columns_;             // Of `padded_gradient`.
  std::vector<Index> weight_taps_;
};

}  // namespace

std::unique_ptr<ConvAlgorithm> make_sparse_input_gradient(const ConvShape& shape) {
  return std::make_unique<SparseInputGradient>(shape);
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

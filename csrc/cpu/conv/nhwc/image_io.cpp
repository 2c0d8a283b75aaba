#include "conv/nhwc/image_io.h"

#include "conv/pool_epilogue.h"

namespace fastcnn::FASTCNN_ISA::nhwc {
namespace {

// Calls `body(row, column, channel, count)` for each vector of a region.
template <class Body>
FASTCNN_INLINE void for_each_pixel_vector(Pair size, Index channels, const Body& body) {
  for (Index row = 0; row < size.h; ++row) {
    for (Index column = 0; column < size.w; ++column) {
      for_each_vector(channels, [&](Index channel, int count)
                                    FASTCNN_INLINE_LAMBDA { body(row, column, channel, count); });
    }
  }
}

void copy_pixels(Pixels<const float> from, Pair size, Index channels, Pixels<float> to) {
  if (from.pixel_stride == channels && to.pixel_stride == channels) channels *= size.w, size.w = 1;
  for_each_pixel_vector(size, channels,
                        [&](Index y, Index x, Index c, int n) FASTCNN_INLINE_LAMBDA {
                          store(to.at(y, x) + c, load(from.at(y, x) + c, n), n);
                        });
}

// The pooling windows that intersect `region`.
Region get_pool_windows(const Region& region) {
  return {region.image,
          {region.rows.begin / 2, (region.rows.end + 1) / 2},
          {region.columns.begin / 2, (region.columns.end + 1) / 2}};
}

}  // namespace

Range Grid::get_new_rows(Range cells, const Footprint& footprint, Index height) const {
  const auto count_rows = [&](Index end) -> Index {
    if (end <= 0) return 0;
    const Index row = (std::min(end, this->cell_count()) - 1) / size.w;
    const Index bottom = row % size.h * footprint.step.h + footprint.origin.h + footprint.extent.h;
    return row / size.h * height + std::clamp<Index>(bottom, 0, height);
  };
  return {count_rows(cells.begin), count_rows(cells.end)};
}

Footprint get_input_footprint(const ConvShape& shape, Pair cell) {
  const auto extent = [&](Index Pair::* a) {
    return (cell.*a - 1) * shape.stride.*a + (shape.kernel_size.*a - 1) * shape.dilation.*a + 1;
  };
  return {.step = {cell.h * shape.stride.h, cell.w * shape.stride.w},
          .origin = {-shape.padding.h, -shape.padding.w},
          .extent = {extent(&Pair::h), extent(&Pair::w)}};
}

ImageReader ImageReader::for_input(const ConvShape& shape, const float* x,
                                   const DeferredInput& deferred) {
  ImageReader source;
  if (deferred) source.deferred_ = &deferred;
  source.data_ = x;
  source.layout_ = TensorLayout::for_input(shape);
  return source;
}

ImageReader ImageReader::for_gradient(const ConvShape& shape, bool channels_last,
                                      const Tensors& tensors) {
  ImageReader source;
  source.data_ = tensors.get<float>(BackwardOperand::kGradOutput);
  source.mask_ = tensors.get<void>(BackwardOperand::kMask);
  source.layout_ = source.mask_layout_ = TensorLayout::for_output(shape);
  source.layout_.channels_last = channels_last;
  source.epilogue_ = shape.epilogue;
  source.pool_ = shape.get_pool_size();
  source.pool_scale_ = shape.get_pool_scale();
  return source;
}

Pixels<const float> ImageReader::get_view(const Region& region, Range channels,
                                          float* scratch) const {
  if (is_in_place()) return layout_.get_pixels(data_, region, channels.begin);
  const Pixels<float> copy = make_dense_view(scratch, region, channels);
  if (!region.empty()) gather_inside(region, channels, copy);
  return copy;
}

void ImageReader::gather(const Region& region, Range channels, Pixels<float> to) const {
  const Region inside = region.clip_to(size());
  const Index left = inside.columns.begin - region.columns.begin;
  const Index right = inside.columns.end - region.columns.begin;
  const bool has_partial_vector =
      channels.size() % kLanes != 0 && to.pixel_stride > channels.size();
  for (Index row = 0; row < region.rows.size(); ++row) {
    const auto clear = [&](Index begin, Index end) {
      for_each_vector((end - begin) * to.pixel_stride,
                      [&](Index i, int count) FASTCNN_INLINE_LAMBDA {
                        store(make_opaque(to.at(row, begin) + i), Vec{}, count);
                      });
    };
    if (has_partial_vector || !inside.contains(region.rows.begin + row, inside.columns.begin)) {
      clear(0, region.columns.size());
    } else {
      clear(0, left);
      clear(right, region.columns.size());
    }
  }
  if (inside.empty()) return;
  gather_inside(inside, channels, to.from(inside.rows.begin - region.rows.begin, left));
}

void ImageReader::gather_planes(const Region& region, float* to, Index row_stride,
                                Index channel_stride) const {
  const Region inside = region.clip_to(size());
  const Index width = region.columns.size();
  for (Index row = region.rows.begin; row < region.rows.end; ++row, to += row_stride) {
    const Index count = inside.contains(row, inside.columns.begin) ? inside.columns.size() : 0;
    const Index left = count ? inside.columns.begin - region.columns.begin : 0;
    for (Index channel = 0; channel < channels(); ++channel) {
      float* const run = to + channel * channel_stride;
      const Index first = ((region.image * channels() + channel) * size().h + row) * size().w;
      std::fill_n(run, left, 0.0f);
      if (count) std::copy_n(data_ + first + inside.columns.begin, count, run + left);
      std::fill(run + left + count, run + width, 0.0f);
    }
  }
}

void ImageReader::gather_inside(const Region& region, Range channels, Pixels<float> to) const {
  if (pool_ == 2) return unpool(region, channels, to);
  if (deferred_) {
    return deferred_->apply(layout_.get_pixels(data_, region, channels.begin), region.size(),
                            channels, to);
  }
  if (!layout_.channels_last && !mask_layout_.channels_last && epilogue_ == Epilogue::kRelu) {
    const float *const gradient = data_, *const relu_output = static_cast<const float*>(mask_);
    const auto load_relu_gradient = [=](Index offset, int count) FASTCNN_INLINE_LAMBDA {
      return select(load(relu_output + offset, count) <= 0, Vec{}, load(gradient + offset, count));
    };
    return read_nchw(load_relu_gradient, layout_, region, channels, to);
  }
  if (!layout_.channels_last) copy_from_nchw(data_, layout_, region, channels, to);
  const Pixels<const float> from =
      layout_.channels_last ? layout_.get_pixels(data_, region, channels.begin) : to;
  if (epilogue_ == Epilogue::kNone) {
    if (layout_.channels_last) copy_pixels(from, region.size(), channels.size(), to);
    return;
  }
  const NhwcView window(static_cast<const float*>(mask_), mask_layout_, region, channels);
  const Pixels<const float> relu_output = window.pixels;
  for_each_pixel_vector(
      region.size(), channels.size(), [&](Index y, Index x, Index c, int n) FASTCNN_INLINE_LAMBDA {
        const IntVec is_masked = load(relu_output.at(y, x) + c, n) <= 0;
        store(to.at(y, x) + c, select(is_masked, Vec{}, load(from.at(y, x) + c, n)), n);
      });
}

void ImageReader::unpool(const Region& region, Range channels, Pixels<float> to) const {
  const Region windows = get_pool_windows(region);
  const NhwcView gradient(data_, layout_, windows, channels);
  const NhwcView mask(static_cast<const Byte*>(mask_), mask_layout_, windows, channels);
  const Pixels<const float> from = gradient.pixels;
  const Pixels<const Byte> bytes = mask.pixels;
  const Pair parity{region.rows.begin % 2, region.columns.begin % 2};
  const bool is_max_pool = epilogue_ == Epilogue::kMax;
  const float scale = pool_scale_;
  const Pair size = region.size();
  const Scratch<float> discarded(channels.size());  // Receives the pixels outside `region`.
  for (Index row = 0; row < windows.rows.size(); ++row) {
    for (Index column = 0; column < windows.columns.size(); ++column) {
      float* pixels[kOutputTileSize];
      FASTCNN_UNROLL
      for (int i = 0; i < kOutputTileSize; ++i) {
        const std::size_t y = 2 * row + i / 2 - parity.h, x = 2 * column + i % 2 - parity.w;
        pixels[i] =
            y < std::size_t(size.h) && x < std::size_t(size.w) ? to.at(y, x) : discarded.data();
      }
      const Byte* const masks = bytes.at(row, column);
      const float* const values = from.at(row, column);
      for_each_vector(channels.size(), [=](Index c, int n) FASTCNN_INLINE_LAMBDA {
        const IntVec mask = load_bytes(masks + c, n);
        const Vec value = load(values + c, n) * scale;
        FASTCNN_UNROLL
        for (int i = 0; i < kOutputTileSize; ++i) {
          const IntVec is_selected =
              (mask & (is_max_pool ? 0xff : 1 << i)) == (is_max_pool ? i : 1 << i);
          store(pixels[i] + c, select(is_selected, value, Vec{}), n);
        }
      });
    }
  }
}

ImageRegions ImageReader::get_new_regions(const Grid& grid, Range cells, const Footprint& footprint,
                                          std::optional<Range> channels) const {
  Range rows = grid.get_new_rows(cells, footprint, size().h);
  rows = {rows.begin / pool_, rows.end / pool_};
  const void* const output = epilogue_ == Epilogue::kRelu ? mask_ : nullptr;
  return {layout_.get_row_region(data_, rows, channels),
          mask_layout_.get_row_region(static_cast<const float*>(output), rows, channels)};
}

StagedReader::StagedReader(const ImageReader& source, Index batch_size, ParallelContext context)
    : copy_(source.is_in_place() ? 0 : batch_size * source.size().area() * source.channels()),
      source_(source) {
  if (source.is_in_place()) return;
  const Grid grid(source.size(), {1, 1}, batch_size);
  const Range channels{0, source.channels()};
  const Index limit = std::max<Index>(get_l2_floats() / 8 / channels.size(), 4 * kLanes);
  context.limit_by_work(grid.cell_count() * channels.size())
      .parallel_for(grid.cell_count(), [&](Range pixels) {
        grid.for_each_rectangle(pixels, limit, [&](const Region& region, Index first) {
          source.gather_inside(region, channels,
                               {copy_.data() + first * channels.size(),
                                region.columns.size() * channels.size(), channels.size()});
        });
      });
  source_ = ImageReader();
  source_.data_ = copy_.data();
  source_.layout_ = source.layout_;
  source_.layout_.size = source.size();
  source_.layout_.channels_last = true;
}

ImageWriter ImageWriter::for_output(const ConvShape& shape, const NormFusion& norm,
                                    const FoldedNorm& folded, const Tensors& tensors,
                                    const BatchStatistics& statistics, Index pixel_stride) {
  ImageWriter writer;
  writer.data_ = tensors.get<float>(ForwardOperand::kOutput);
  writer.mask_ = tensors.get<Byte>(ForwardOperand::kMask);
  if (statistics) writer.statistics_ = &statistics;
  const bool has_bias = tensors.get<float>(ForwardOperand::kBias);
  if (has_bias || norm.is_folded || shape.epilogue != Epilogue::kNone) writer.folded_ = &folded;
  writer.layout_ = TensorLayout::for_output(shape);
  writer.layout_.channels = pixel_stride;
  writer.activation_ = norm.activation;
  if (shape.epilogue == Epilogue::kRelu) writer.activation_.kind = Activation::kRelu;
  writer.epilogue_ = shape.epilogue;
  writer.pool_ = shape.get_pool_size();
  writer.pool_scale_ = shape.get_pool_scale();
  return writer;
}

ImageWriter ImageWriter::for_input_gradient(const ConvShape& shape, float* dx,
                                            const DeferredInput& deferred) {
  ImageWriter writer;
  if (deferred) writer.deferred_ = &deferred;
  writer.data_ = dx;
  writer.layout_ = TensorLayout::for_input(shape);
  return writer;
}

Pixels<float> ImageWriter::get_destination(const Region& region, Range channels,
                                           float* scratch) const {
  if (layout_.channels_last && !folded_) return layout_.get_pixels(data_, region, channels.begin);
  return make_dense_view(scratch, region, channels);
}

std::optional<ImageWriter::Row> ImageWriter::get_row(Index pixel, Range channels) const {
  const std::optional<Clamp> clamp = activation_.get_clamp();
  if (!layout_.channels_last || pool_ != 1 || !clamp) return std::nullopt;
  const Pixels<float> pixels = layout_.get_pixels(data_, {}, channels.begin).from(0, pixel);
  if (!folded_) return Row{pixels, std::nullopt};
  const float* const residual = folded_->residual();
  return Row{
      pixels,
      GemmEpilogue{.scale = folded_->has_scale() ? folded_->scale() + channels.begin : nullptr,
                   .shift = folded_->shift() + channels.begin,
                   .residual = residual ? residual + (pixels.data - data_) : nullptr,
                   .clamp = activation_.kind == Activation::kNone ? std::nullopt : clamp}};
}

void ImageWriter::write(const Region& region, Range channels, Pixels<float> sums) const {
  if (pool_ == 2) return apply_pool(region, channels, sums);
  const Pixels<float> to =
      layout_.channels_last ? layout_.get_pixels(data_, region, channels.begin) : sums;
  if (folded_) {
    apply_activation(region, channels, sums, to);
  } else if (to.data != sums.data) {
    copy_pixels(sums, region.size(), channels.size(), to);
  }
  finish_pixels(to, region.size(), channels);
  if (!layout_.channels_last) copy_to_nchw(sums, layout_, region, channels, data_);
}

void ImageWriter::finish_pixels(Pixels<float> result, Pair size, Range channels) const {
  if (statistics_) statistics_->add(task_, result, size, channels);
  if (deferred_) {
    const Pixels<const float> z{deferred_->data() + (result.data - data_), result.row_stride,
                                result.pixel_stride};
    deferred_->backpropagate(task_, z, result, size, channels, result);
  }
}

void ImageWriter::apply_activation(const Region& region, Range channels, Pixels<const float> sums,
                                   Pixels<float> to) const {
  const NhwcView window(folded_->residual(), layout_, region, channels);
  const Pixels<const float> residual = window.pixels;
  const float* const scale = folded_->scale() + channels.begin;
  const float* const shift = folded_->shift() + channels.begin;
  activation_.visit([&](auto activation) {
    for_each_pixel_vector(region.size(), channels.size(),
                          [=](Index y, Index x, Index c, int n) FASTCNN_INLINE_LAMBDA {
                            Vec z = load(sums.at(y, x) + c) * load(scale + c) + load(shift + c);
                            if (residual.data) z += load(residual.at(y, x) + c, n);
                            store(to.at(y, x) + c, activation(z), n);
                          });
  });
}

void ImageWriter::apply_pool(const Region& region, Range channels, Pixels<const float> sums) const {
  const Region windows = get_pool_windows(region);
  const NhwcView output(data_, layout_, windows, channels);
  const NhwcView mask(mask_, layout_, windows, channels);
  const Pixels<float> to = output.pixels;
  const Pixels<Byte> bytes = mask.pixels;
  const float* const shift = folded_->shift() + channels.begin;
  const bool is_max_pool = epilogue_ == Epilogue::kMax;
  const float scale = pool_scale_;
  for_each_pixel_vector(
      windows.size(), channels.size(), [&](Index y, Index x, Index c, int n) FASTCNN_INLINE_LAMBDA {
        OutputTile output_tile;
        FASTCNN_UNROLL
        for (int i = 0; i < kOutputTileSize; ++i) {
          output_tile[i] = load(sums.at(2 * y + i / 2, 2 * x + i % 2) + c) + load(shift + c);
        }
        const PoolResult pooled =
            is_max_pool ? max_pool(output_tile) : sum_pool(output_tile, scale);
        store(to.at(y, x) + c, pooled.value, n);
        if (bytes.data) store_bytes(bytes.at(y, x) + c, pooled.mask, n);
      });
  output.commit();
  mask.commit();
}

ImageRegions ImageWriter::get_new_regions(const Grid& grid, Range cells, Pair cell,
                                          std::optional<Range> channels) const {
  Range rows = grid.get_new_rows(cells, Footprint::make_tiling(cell), size().h);
  rows = {rows.begin / pool_, rows.end / pool_};
  const float* const operand = folded_     ? folded_->residual()
                               : deferred_ ? deferred_->data()
                                           : nullptr;
  return {layout_.get_row_region(data_, rows, channels),
          layout_.get_row_region(operand, rows, channels)};
}

BiasGradient::BiasGradient(float* result, Index filters, ParallelContext context)
    : result_(result),
      filters_(filters),
      totals_(context, result ? round_up(filters, kCacheLineFloats) : 0) {}

void BiasGradient::add(Index task, Pixels<const float> gradient, Pair size, Range filters) {
  if (!result_) return;
  double* const totals = totals_.get(task) + filters.begin;
  for_each_vector(filters.size(), [&](Index filter, int count) FASTCNN_INLINE_LAMBDA {
    Vec total{};
    for (Index row = 0; row < size.h; ++row) {
      Vec sum{};
      for (Index x = 0; x < size.w; ++x) sum += load(gradient.at(row, x) + filter, count);
      total += sum;
    }
    for (int i = 0; i < count; ++i) totals[filter + i] += total[i];
  });
}

void BiasGradient::finish() const {
  if (result_) std::copy_n(totals_.add_up(), filters_, result_);
}

void BiasGradient::compute_standalone(const ImageReader& gradient, Index batch_size, float* result,
                                      ParallelContext context) {
  constexpr Index kPixels = 64;
  const Grid grid(gradient.size(), {1, 1}, batch_size);
  const Range filters{0, gradient.channels()};
  context = context.limit_by_work(grid.cell_count() * filters.size());
  BiasGradient bias(result, filters.size(), context);
  context.run([&](int worker) {
    const Scratch<float> scratch(kPixels * round_up(filters.size(), kLanes));
    grid.for_each_rectangle(context.get_partition(grid.cell_count(), worker), kPixels,
                            [&](Region region, Index) {
                              bias.add(worker, gradient.get_view(region, filters, scratch.data()),
                                       region.size(), filters);
                            });
  });
  bias.finish();
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

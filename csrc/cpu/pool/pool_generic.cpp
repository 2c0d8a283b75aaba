// The two pooling plans for arbitrary windows. They vectorize over channels or over bands of rows.
#include "pool/stencil.h"

namespace fastcnn::FASTCNN_ISA::pooling {
namespace {

// Vectorizes over channels, for channels-last tensors.
class ChannelLanes final : public Plan {
 public:
  explicit ChannelLanes(const Options& options)
      : shape_(options), stencil_(shape_, shape_.pixel_size) {}

  void run(const Tensors& tensors, ParallelContext context) const override {
    const Buffers buffers = Buffers::from_tensors(tensors);
    const Index rows = shape_.planes * stencil_.rows.size(), columns = stencil_.columns.size();
    context = context.limit_by_work(shape_.get_input_numel());
    if (rows >= context.worker_count()) {
      context.parallel_for(rows, [&](Range partition) { fill(buffers, partition, {0, columns}); });
    } else {
      context.parallel_for(columns, [&](Range partition) { fill(buffers, {0, rows}, partition); });
    }
  }

 private:
  // `rows` are numbered across planes.
  void fill(const Buffers& buffers, Range rows, Range columns) const {
    const Index height = stencil_.rows.size();
    const Box source{{0, stencil_.rows.source_size()}, {0, stencil_.columns.source_size()}};
    const Box destination{{0, height}, {0, stencil_.columns.size()}};
    for (Index plane = rows.begin / height; plane * height < rows.end; ++plane) {
      const Index first = plane * shape_.pixel_size, top = plane * height;
      const Buffers plane_buffers{
          buffers.source + first * source.area(), buffers.destination + first * destination.area(),
          buffers.mask ? buffers.mask + first * shape_.output.area() : nullptr};
      const Range requested{std::max<Index>(rows.begin - top, 0), std::min(rows.end - top, height)};
      stencil_.apply({plane_buffers, source, destination, {requested, columns}});
    }
  }

  Shape shape_;
  Stencil stencil_;
};

// Transposes the same box of kLanes bands to and from a tile with one band per lane.
struct BandTransposer {
  template <class T>
  void gather(const T* tensor, T* tile) const {
    for_each_run([&](Index from, Index to, int count) FASTCNN_INLINE_LAMBDA {
      decltype(load_lanes(tensor, 0)) block[kLanes];
      FASTCNN_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = load_lanes(tensor + starts[i] + from, count);
      transpose(block);
      FASTCNN_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i < count) store_lanes(tile + (to + i) * kLanes, block[i], kLanes);
      }
    });
  }

  template <class T>
  void scatter(const T* tile, T* tensor) const {
    for_each_run([&](Index to, Index from, int count) FASTCNN_INLINE_LAMBDA {
      decltype(load_lanes(tensor, 0)) block[kLanes];
      FASTCNN_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        block[i] = load_lanes(tile + (from + (i < count ? i : 0)) * kLanes, kLanes);
      }
      transpose(block);
      FASTCNN_UNROLL
      for (int i = 0; i < kLanes; ++i) store_lanes(tensor + starts[i] + to, block[i], count);
    });
  }

  // Calls `body(band_offset, box_offset, count)` for vectors that cover the box.
  template <class Body>
  FASTCNN_INLINE void for_each_run(const Body& body) const {
    const Index width = box.columns.size() * pixel_size;
    const Index corner = box.rows.begin * pitch + box.columns.begin * pixel_size;
    // Full-width rows form one contiguous run, so that narrow planes also fill the vectors.
    const Index runs = width == pitch ? 1 : box.rows.size();
    const Index length = width == pitch ? box.area() * pixel_size : width;
    if (length == 0) return;
    for (Index run = 0; run < runs; ++run) {
      for_each_overlapping_vector(length, [&](Index offset, int count) FASTCNN_INLINE_LAMBDA {
        body(corner + run * pitch + offset, run * length + offset, count);
      });
    }
  }

  static FASTCNN_INLINE Vec load_lanes(const float* from, int count) { return load(from, count); }
  static FASTCNN_INLINE IntVec load_lanes(const std::uint8_t* from, int count) {
    return load_bytes(from, count);
  }
  static FASTCNN_INLINE void store_lanes(float* to, Vec v, int count) { store(to, v, count); }
  static FASTCNN_INLINE void store_lanes(std::uint8_t* to, IntVec v, int count) {
    store_bytes(to, v, count);
  }

  Box box;
  Index pixel_size, pitch;
  Index starts[kLanes] = {};
};

// Vectorizes over bands of rows, for NCHW and for few channels. kLanes bands are transposed in
// cache, so that any window works without shuffles. A small plane is one band. A large plane has
// many, so that a single image occupies all lanes and threads.
class BandLanes final : public Plan {
 public:
  explicit BandLanes(const Options& options)
      : shape_(options), stencil_(shape_, shape_.pixel_size * kLanes) {
    const Axis &rows = stencil_.rows, &columns = stencil_.columns;
    const Index column_tiles = ceil_div(shape_.input_size.w * shape_.pixel_size, kTileWidth);
    const Index column_tile_pixels = ceil_div(shape_.input_size.w, column_tiles);
    const Index width = column_tiles == 1
                            ? columns.size()
                            : columns.count_positions_spanning(column_tile_pixels + 1);
    for (Index left = 0; left < columns.size(); left += width) {
      const Range column_tile{left, std::min(left + width, columns.size())};
      column_tiles_.push_back({column_tile, columns.get_source_range(column_tile)});
    }
    if (column_tiles == 1) column_tiles_[0].source = {0, columns.source_size()};

    // The bands of a tile must have identical taps, so border rows get separate tiles.
    const Index height =
        rows.count_positions_spanning(kTileArea / (column_tile_pixels * shape_.pixel_size));
    const Index top = rows.interior().begin, bands = rows.interior().size() / height;
    if (bands < 2) {
      add_section({0, rows.size()}, 1);
    } else {
      add_section({0, top}, 1);
      add_section({top, top + height}, bands);
      add_section({top + bands * height, rows.size()}, 1);
    }
  }

  void run(const Tensors& tensors, ParallelContext context) const override {
    context = context.limit_by_work(shape_.get_input_numel());
    context.run([&](int worker) {
      for (const Section& section : sections_) {
        const Index groups = ceil_div(shape_.planes * section.bands, kLanes);
        const Index column_tiles = std::ssize(column_tiles_);
        const Range partition = context.get_partition(groups * column_tiles, worker);
        for (Index i = partition.begin; i < partition.end; ++i) {
          fill_tile(Buffers::from_tensors(tensors), section, i / column_tiles * kLanes,
                    column_tiles_[i % column_tiles]);
        }
      }
    });
  }

 private:
  // The size of an input tile, in vectors.
  static constexpr Index kTileWidth = 160, kTileArea = 768;

  struct Extent {
    Range destination, source;
  };

  // Consecutive bands of equal height in every plane.
  struct Section {
    Extent first;
    Index bands;
  };

  void add_section(Range rows, Index bands) {
    if (rows.size() > 0) sections_.push_back({{rows, stencil_.rows.get_source_range(rows)}, bands});
  }

  void fill_tile(const Buffers& buffers, const Section& section, Index first_band,
                 const Extent& column_tile) const {
    const Axis &rows = stencil_.rows, &columns = stencil_.columns;
    const Index pixel_size = shape_.pixel_size;
    BandTransposer source{
        {section.first.source, column_tile.source}, pixel_size, columns.source_size() * pixel_size};
    BandTransposer destination{{section.first.destination, column_tile.destination},
                               pixel_size,
                               columns.size() * pixel_size};
    const Index destination_stride = section.first.destination.size();
    const Index source_stride = destination_stride / rows.period() * rows.advance();
    Index plane = first_band / section.bands, band = first_band % section.bands;
    for (int lane = 0; lane < kLanes; ++lane) {
      source.starts[lane] = (plane * rows.source_size() + band * source_stride) * source.pitch;
      destination.starts[lane] =
          (plane * rows.size() + band * destination_stride) * destination.pitch;
      // Unused lanes repeat the last band.
      if (band + 1 < section.bands) {
        ++band;
      } else if (plane + 1 < shape_.planes) {
        ++plane, band = 0;
      }
    }

    const Index source_size = source.box.area() * pixel_size * kLanes;
    const Index destination_size = destination.box.area() * pixel_size * kLanes;
    const Index mask_size = shape_.backward ? source_size : destination_size;
    const Scratch<float> memory(source_size + destination_size + mask_size / sizeof(float));
    float *source_tile = memory.data(), *destination_tile = source_tile + source_size;
    auto* mask_tile = buffers.mask
                          ? reinterpret_cast<std::uint8_t*>(destination_tile + destination_size)
                          : nullptr;

    source.gather(buffers.source, source_tile);
    if (mask_tile && shape_.backward) source.gather(buffers.mask, mask_tile);
    stencil_.apply(
        {{source_tile, destination_tile, mask_tile}, source.box, destination.box, destination.box});
    destination.scatter(destination_tile, buffers.destination);
    if (mask_tile && !shape_.backward) destination.scatter(mask_tile, buffers.mask);
  }

  Shape shape_;
  Stencil stencil_;
  std::vector<Extent> column_tiles_;
  std::vector<Section> sections_;
};

}  // namespace
}  // namespace fastcnn::FASTCNN_ISA::pooling

namespace fastcnn::FASTCNN_ISA {

PlanPtr pool_channel_vectorized(const Options& options) {
  return std::make_unique<pooling::ChannelLanes>(options);
}

PlanPtr pool_row_vectorized(const Options& options) {
  return std::make_unique<pooling::BandLanes>(options);
}

}  // namespace fastcnn::FASTCNN_ISA

// Packs and unpacks tile batches by transposing runs of contiguous elements, or by copying the
// vectors of a batch-blocked tensor.
#pragma once

#include <vector>

#include "conv/batch_vectorized/tiling.h"
#include "gemm/register_tile.h"

namespace fastcnn::FASTCNN_ISA {

// Masked loads and stores access only the elements whose bit is set. Loads zero the other lanes. A
// byte is widened to int32 and bit-cast to float.

FASTCNN_INLINE Vec load_vector(const float* from) { return load(from); }
FASTCNN_INLINE Vec load_vector(const std::uint8_t* from) { return (Vec)load_bytes(from); }
FASTCNN_INLINE void store_vector(float* to, Vec v) { store(to, v); }
FASTCNN_INLINE void store_vector(std::uint8_t* to, Vec v) { store_bytes(to, (IntVec)v); }

constexpr unsigned kAllBits = (1u << kLanes) - 1;

template <class T>
__attribute__((noinline)) void copy_masked(T* to, const T* from, unsigned bits) {
  for (; bits != 0; bits &= bits - 1) to[__builtin_ctz(bits)] = from[__builtin_ctz(bits)];
}

template <class T>
FASTCNN_INLINE Vec load_masked(const T* from, unsigned bits) {
  if (bits == kAllBits) return load_vector(from);
  T elements[kLanes] = {};
  copy_masked(elements, from, bits);
  return load_vector(elements);
}

template <class T>
FASTCNN_INLINE void store_masked(T* to, Vec v, unsigned bits) {
  if (bits == kAllBits) return store_vector(to, v);
  T elements[kLanes];
  store_vector(elements, v);
  copy_masked(to, elements, bits);
}

#if defined(__AVX512F__)
FASTCNN_INLINE Vec load_masked(const float* from, unsigned bits) {
  return _mm512_maskz_loadu_ps(bits, from);
}
FASTCNN_INLINE Vec load_masked(const std::uint8_t* from, unsigned bits) {
  return (Vec)widen((ByteVec)_mm_maskz_loadu_epi8(bits, from));
}
FASTCNN_INLINE void store_masked(float* to, Vec v, unsigned bits) {
  _mm512_mask_storeu_ps(to, bits, v);
}
FASTCNN_INLINE void store_masked(std::uint8_t* to, Vec v, unsigned bits) {
  _mm_mask_storeu_epi8(to, bits, (__m128i)narrow((IntVec)v));
}
#elif defined(__AVX2__)
FASTCNN_INLINE __m256i make_sign_mask(unsigned bits) {
  return (__m256i)((UintVec)splat_int(bits) << (31 - get_lane_indices()));
}
FASTCNN_INLINE Vec load_masked(const float* from, unsigned bits) {
  if (__builtin_constant_p(bits) && bits == kAllBits) return load(from);
  return _mm256_maskload_ps(from, make_sign_mask(bits));
}
FASTCNN_INLINE void store_masked(float* to, Vec v, unsigned bits) {
  if (bits == kAllBits) return store(to, v);
  _mm256_maskstore_ps(to, make_sign_mask(bits), v);
}
#endif

// The bounds of each lane's window. Unused lanes have an empty row range.
struct LaneBounds {
  Index origins[kLanes] = {};  // Offsets in the tensor.
  IntVec first_row{}, end_row{};
  IntVec begin{}, end{};    // Within each run.
  Range rows{}, columns{};  // In a blocked tensor, where all lanes have the window of `origins[0]`.
};

class Packer {
 public:
  // `get_index(channel, row, column)` returns the index of an element's vector in the packed
  // buffer.
  template <class GetIndex>
  Packer(const TensorTiling& tensor_tiling, const GetIndex& get_index)
      : tensor_tiling_(tensor_tiling) {
    const AxisTiling &rows = tensor_tiling.rows, &columns = tensor_tiling.columns;
    const Range row_range =
        rows.is_single_window() ? rows.get_valid_range(0) : Range{0, rows.extent};
    const Range column_range =
        columns.is_single_window() ? columns.get_valid_range(0) : Range{0, columns.extent};
    if (tensor_tiling.is_blocked) {
      for (Index channel = 0; channel < tensor_tiling.channels; ++channel) {
        for (Index row = 0; row < rows.extent; ++row) {
          for (Index column = 0; column < columns.extent; ++column) {
            blocked_offsets_.push_back(get_index(channel, row, column) * kLanes);
          }
        }
      }
      return;
    }
    const Index run_length = tensor_tiling.get_run_length();
    Offset32 position = 0;
    const auto add = [&](Index channel, Index row, Index column) {
      if (position % kLanes == 0) {
        const Index offset = channel * tensor_tiling.channel_stride() +
                             row * tensor_tiling.row_stride() +
                             column * tensor_tiling.column_stride();
        chunks_.push_back(
            {.offset = offset, .row = static_cast<Offset32>(row), .position = position});
      }
      Chunk& chunk = chunks_.back();
      chunk.offsets[chunk.count++] = get_index(channel, row, column) * kLanes;
      if (++position == run_length) position = 0;
    };
    for (Index plane = 0; plane < tensor_tiling.get_plane_count(); ++plane) {
      for (Index row = row_range.begin; row < row_range.end; ++row) {
        for (Index column = column_range.begin; column < column_range.end; ++column) {
          for (Index i = 0; i < tensor_tiling.column_stride(); ++i) add(plane + i, row, column);
        }
      }
    }
  }

  const TensorTiling& tensor_tiling() const { return tensor_tiling_; }

  LaneBounds get_lane_bounds(Range tile_batch) const {
    const AxisTiling &rows = tensor_tiling_.rows, &columns = tensor_tiling_.columns;
    LaneBounds bounds;
    const Index images_per_block = tensor_tiling_.images_per_block;
    const Index window = tile_batch.begin / images_per_block;
    Index image = window / tensor_tiling_.get_patches_per_image() * images_per_block;
    Index i = window / columns.count % rows.count, j = window % columns.count;
    if (tensor_tiling_.is_blocked) {
      bounds.origins[0] = image * tensor_tiling_.get_image_size() +
                          (rows.get_origin(i) * columns.size + columns.get_origin(j)) * kLanes;
      bounds.rows = rows.get_valid_range(i), bounds.columns = columns.get_valid_range(j);
      return bounds;
    }
    for (int lane = 0; lane < tile_batch.size() && image < tensor_tiling_.batch_size; ++lane) {
      bounds.origins[lane] = image * tensor_tiling_.get_image_size() +
                             rows.get_origin(i) * tensor_tiling_.row_stride() +
                             columns.get_origin(j) * tensor_tiling_.column_stride();
      Range valid_rows{0, rows.extent}, valid{0, tensor_tiling_.get_run_length()};
      if (!columns.is_single_window()) {
        valid_rows = rows.get_valid_range(i);
        valid = scale_range(columns.get_valid_range(j), tensor_tiling_.column_stride());
      } else if (!rows.is_single_window()) {
        valid = scale_range(rows.get_valid_range(i), tensor_tiling_.row_stride());
      }
      bounds.first_row[lane] = valid_rows.begin, bounds.end_row[lane] = valid_rows.end;
      bounds.begin[lane] = valid.begin, bounds.end[lane] = valid.end;
      if (images_per_block > 1) {
        ++image;
        continue;
      }
      if (++j == columns.count) j = 0, ++i;
      if (i == rows.count) i = 0, ++image;
    }
    return bounds;
  }

  // Calls `consume(offset, vector)` for each element of a window. Padding is passed as zeros, or
  // skipped if it is padding in every window.
  template <class T, class Consumer>
  __attribute__((noinline)) void read(const T* tensor, const LaneBounds& bounds,
                                      Consumer consume) const {
    if (tensor_tiling_.is_blocked) {
      return for_each_blocked_vector(
          bounds,
          [&](Offset32 offset, Index at)
              FASTCNN_INLINE_LAMBDA { consume(offset, load_vector(tensor + at)); },
          [&](Offset32 offset) FASTCNN_INLINE_LAMBDA { consume(offset, Vec{}); });
    }
    for (const Chunk& chunk : chunks_) {
      const LaneBits bits(chunk, bounds);
      const T* start = tensor + chunk.offset;
      Vec vectors[kLanes];
      FASTCNN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        vectors[lane] = load_masked(start + bounds.origins[lane], bits[lane]);
      }
      transpose(vectors);
      const int count = chunk.count;
      unroll<kLanes>([&](auto i) FASTCNN_INLINE_LAMBDA {
        if (__builtin_expect(i < count, true)) consume(chunk.offsets[i], vectors[i]);
      });
    }
  }

  template <class T>
  void pack(const T* tensor, const LaneBounds& bounds, float* packed) const {
    read(tensor, bounds, [packed](Offset32 offset, Vec v) { store(packed + offset, v); });
  }

  template <class T>
  void unpack(const float* packed, const LaneBounds& bounds, T* tensor) const {
    write(packed, bounds, tensor, [](T* to, Vec v, unsigned bits) { store_masked(to, v, bits); });
  }

  // Lanes are added sequentially, so their windows may overlap.
  void unpack_and_add(const float* packed, const LaneBounds& bounds, float* tensor) const {
    write(packed, bounds, tensor, [](float* to, Vec v, unsigned bits) {
      store_masked(to, load_masked(to, bits) + v, bits);
    });
  }

 private:
  // Up to kLanes contiguous elements of a run.
  struct Chunk {
    Index offset;  // Relative to the window's origin.
    Offset32 row;
    Offset32 position;  // Within the run.
    int count = 0;
    Offset32 offsets[kLanes] = {};
  };

  // For each lane, a bit mask of the chunk's elements that are inside the lane's bounds.
  class LaneBits {
   public:
    FASTCNN_INLINE LaneBits(const Chunk& chunk, const LaneBounds& bounds) {
      const auto get_bits_below = [&](IntVec position) FASTCNN_INLINE_LAMBDA {
        IntVec count = position - chunk.position;
        count = count < 0 ? IntVec{} : count;
        count = count < chunk.count ? count : splat_int(chunk.count);
        return (splat_int(1) << count) - 1;
      };
      const IntVec valid = (bounds.first_row <= chunk.row) & (bounds.end_row > chunk.row);
      const IntVec bits = valid & get_bits_below(bounds.end) & ~get_bits_below(bounds.begin);
      std::memcpy(bits_, &bits, sizeof bits);
      // Force `bits_` into memory: a scalar load is cheaper than extracting a lane by shuffles.
      asm("" : "+m"(bits_));
    }

    unsigned operator[](int lane) const { return bits_[lane]; }

   private:
    alignas(Vec) unsigned bits_[kLanes];
  };

  static Range scale_range(Range range, Index step) {
    return {range.begin * step, range.end * step};
  }

  // Calls `inside(packed offset, tensor offset)` or `outside(packed offset)` for each element.
  template <class Inside, class Outside>
  FASTCNN_INLINE void for_each_blocked_vector(const LaneBounds& bounds, const Inside& inside,
                                              const Outside& outside) const {
    const Index height = tensor_tiling_.rows.extent, width = tensor_tiling_.columns.extent;
    const Index row_stride = tensor_tiling_.columns.size * kLanes;
    const Index channel_stride = tensor_tiling_.rows.size * row_stride;
    const Index origin = bounds.origins[0], channels = tensor_tiling_.channels;
    const Range rows = bounds.rows, columns = bounds.columns;
    const Offset32* offsets = blocked_offsets_.data();
    for (Index channel = 0; channel < channels; ++channel) {
      for (Index row = 0; row < height; ++row, offsets += width) {
        Index column = 0;
        if (row >= rows.begin && row < rows.end) {
          const Index start = origin + channel * channel_stride + row * row_stride;
          for (; column < columns.begin; ++column) outside(offsets[column]);
          for (; column < columns.end; ++column) inside(offsets[column], start + column * kLanes);
        }
        for (; column < width; ++column) outside(offsets[column]);
      }
    }
  }

  template <class T, class Store>
  __attribute__((noinline)) void write(const float* packed, const LaneBounds& bounds, T* tensor,
                                       Store store_lane) const {
    if (tensor_tiling_.is_blocked) {
      return for_each_blocked_vector(
          bounds,
          [&](Offset32 offset, Index at)
              FASTCNN_INLINE_LAMBDA { store_lane(tensor + at, load(packed + offset), kAllBits); },
          [](Offset32) {});
    }
    for (const Chunk& chunk : chunks_) {
      const LaneBits bits(chunk, bounds);
      T* start = tensor + chunk.offset;
      Vec vectors[kLanes];
      FASTCNN_UNROLL
      for (int i = 0; i < kLanes; ++i) vectors[i] = load(packed + chunk.offsets[i]);
      transpose(vectors);
      FASTCNN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        store_lane(start + bounds.origins[lane], vectors[lane], bits[lane]);
      }
    }
  }

  TensorTiling tensor_tiling_;
  std::vector<Chunk> chunks_;
  std::vector<Offset32> blocked_offsets_;  // In place of the chunks: by channel, row and column.
};

inline Packer make_input_packer(const Tiling& tiling) {
  return Packer(tiling.input, [&](Index channel, Index row, Index column) {
    return tiling.get_input_index(channel, row, column);
  });
}

// Calls `body(tile_batch, next)` for each tile batch of `patches`. The last `next` is empty.
template <class Body>
void for_each_tile_batch(Range patches, const Body& body) {
  const auto get_tile_batch = [&](Index patch) {
    return Range{patch, std::min(patch + kLanes, patches.end)};
  };
  for (Range tile_batch = get_tile_batch(patches.begin); tile_batch.size() > 0;) {
    const Range next = get_tile_batch(tile_batch.end);
    body(tile_batch, next);
    tile_batch = next;
  }
}

// The images whose first patch is in `patches`.
inline Range get_started_images(Range patches, const TensorTiling& tensor_tiling) {
  const Index unit = tensor_tiling.images_per_block;
  const Index image_count = tensor_tiling.is_blocked ? round_up(tensor_tiling.batch_size, unit)
                                                     : tensor_tiling.batch_size;
  const auto get_next_image = [&](Index patch) {
    return std::min(ceil_div(patch, tensor_tiling.get_patches_per_image() * unit) * unit,
                    image_count);
  };
  return {get_next_image(patches.begin), get_next_image(patches.end)};
}

// The images that start in `tile_batch`, unless prefetching them would evict packed data from L2.
template <class T>
MemoryRegion get_prefetch_region(const T* tensor, const TensorTiling& tensor_tiling,
                                 Range tile_batch) {
  const Range images = get_started_images(tile_batch, tensor_tiling);
  const Index size = images.size() * tensor_tiling.get_image_size();
  if (!tensor || size * Index{sizeof(T)} > get_l2_bytes() / 2) return {};
  return {tensor + images.begin * tensor_tiling.get_image_size(), size};
}

// Packs each group's weight matrix by register tile. The tile that starts at `row` of `group` has
// the offset `(group * rows + row) * columns`.
inline void pack_weights(Matrix matrix, Pair size, Index groups, float* packed,
                         ParallelContext context) {
  const Index rows = size.h, columns = size.w;
  const EvenPartition tiles(rows, kTileRows);
  context.limit_by_work(groups * size.area())
      .parallel_for(groups * tiles.count(), [&](Range partition) {
        for (Index i = partition.begin; i < partition.end; ++i) {
          const Range tile = tiles[i % tiles.count()];
          const Index start = i / tiles.count() * rows * columns;
          Matrix source = matrix.from(tile.begin, 0);
          source.data += start;
          with_constant<kTileRows>(tile.size(), [&](auto count) {
            pack_rows<count>(source, columns, packed + start + tile.begin * columns);
          });
        }
      });
}

}  // namespace fastcnn::FASTCNN_ISA

// The element at row-major index i takes word i % 4 of Philox4x32-10 (Salmon et al., 2011), with
// the seed as the key and i / 4 as the counter.
#include "common/launch.cuh"
#include "common/strided.cuh"
#include "dropout/dropout.h"

namespace fastcnn {
namespace {

constexpr int kThreads = 256;

// Bit i of the result is set if the element at row-major index 4 * counter + i is kept.
__device__ __forceinline__ unsigned generate_mask(uint64_t seed, uint64_t counter,
                                                  uint32_t threshold) {
  uint32_t key[2] = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)};
  AlignedVector<uint32_t, 4> words{
      {static_cast<uint32_t>(counter), static_cast<uint32_t>(counter >> 32), 0, 0}};
#pragma unroll
  for (int round = 0; round < 10; ++round, key[0] += 0x9e3779b9u, key[1] += 0xbb67ae85u) {
    const uint64_t first = uint64_t{words[0]} * 0xd2511f53u;
    const uint64_t second = uint64_t{words[2]} * 0xcd9e8d57u;
    words = {{static_cast<uint32_t>(second >> 32) ^ words[1] ^ key[0],
              static_cast<uint32_t>(second), static_cast<uint32_t>(first >> 32) ^ words[3] ^ key[1],
              static_cast<uint32_t>(first)}};
  }
  unsigned mask = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) mask |= (words[i] >= threshold) << i;
  return mask;
}

// Multiplies instead of selecting, because torch turns a dropped infinity into NaN.
template <typename T>
__device__ __forceinline__ T scale_or_drop(T value, bool is_kept, float scale) {
  return from_float<T>(to_float(value) * (is_kept ? scale : 0.f));
}

__device__ __forceinline__ int64_t get_thread_index() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

// A thread takes 16 bytes.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    dropout_contiguous(const __grid_constant__ DropoutShape shape, const T* x, const uint64_t* seed,
                       T* y) {
  constexpr int kWidth = kVectorWidth<T>;
  const int64_t first = get_thread_index() * kWidth;
  const int count = min(shape.pixels - first, int64_t{kWidth});
  sync_grid_dependency();
  if (count <= 0) return;
  AlignedVector<T, kWidth> values = load_any_layout<kWidth>(x + first, 1, count);
  unsigned mask = 0;
#pragma unroll
  for (int i = 0; i < kWidth / 4; ++i)
    mask |= generate_mask(*seed, first / 4 + i, shape.threshold) << 4 * i;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = scale_or_drop(values[i], mask >> i & 1, shape.scale);
  store_any_layout(y + first, 1, count, values);
}

// A thread takes four channels of four pixels: an access spans channels, and a counter pixels.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    dropout_channels_last(const __grid_constant__ DropoutShape shape, const T* x,
                          const uint64_t* seed, T* y) {
  const int64_t channel_groups = ceil_div(shape.channels, 4),
                pixel_groups = ceil_div(shape.pixels, 4);
  const int64_t rest = get_thread_index() / channel_groups, image = rest / pixel_groups;
  const int64_t channel = 4 * (get_thread_index() - rest * channel_groups),
                pixel = 4 * (rest - image * pixel_groups);
  const int64_t offset = (image * shape.pixels + pixel) * shape.channels + channel;
  const auto count_channels = [&](int p) -> int {
    return pixel + p < shape.pixels ? min(shape.channels - channel, int64_t{4}) : 0;
  };
  sync_grid_dependency();
  if (image >= shape.images) return;
  AlignedVector<T, 4> values[4];
#pragma unroll
  for (int p = 0; p < 4; ++p)
    values[p] = load_any_layout<4>(x + offset + p * shape.channels, 1, count_channels(p));

  unsigned masks = 0;  // Bit 4 * c + p.
#pragma unroll 1
  for (int c = 0; c < 4; ++c) {
    const uint64_t index = (image * shape.channels + channel + c) * shape.pixels + pixel;
    unsigned mask = generate_mask(*seed, index / 4, shape.threshold);
    if (index % 4 != 0) mask |= generate_mask(*seed, index / 4 + 1, shape.threshold) << 4;
    masks |= (mask >> index % 4 & 15) << 4 * c;
  }
#pragma unroll
  for (int p = 0; p < 4; ++p) {
#pragma unroll
    for (int c = 0; c < 4; ++c)
      values[p][c] = scale_or_drop(values[p][c], masks >> (4 * c + p) & 1, shape.scale);
    store_any_layout(y + offset + p * shape.channels, 1, count_channels(p), values[p]);
  }
}

}  // namespace

void apply_dropout(LaunchTarget target, const DropoutShape& shape, const void* x,
                   const uint64_t* seed, void* y) {
  dispatch_dtype(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool is_contiguous = shape.images == 1 && shape.channels == 1;
    const int64_t thread_count =
        is_contiguous ? ceil_div(shape.pixels, kVectorWidth<T>)
                      : shape.images * ceil_div(shape.pixels, 4) * ceil_div(shape.channels, 4);
    launch(is_contiguous ? dropout_contiguous<T> : dropout_channels_last<T>,
           ceil_div(thread_count, kThreads), kThreads, 0, target, shape, static_cast<const T*>(x),
           seed, static_cast<T*>(y));
  });
}

}  // namespace fastcnn

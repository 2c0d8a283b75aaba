// Global average pooling, where one thread per output would not fill the device.
#include <algorithm>

#include "common/launch.cuh"
#include "common/reductions.cuh"
#include "pool/reducers.cuh"

namespace fastcnn::pool {
namespace {

constexpr int kThreads = 256, kMaxThreads = 1024;
constexpr int kInFlight = 4;  // Vectors that a thread loads or stores at once.

struct Images {
  int count, pixels, channels;
  float factor;
};

// Sums vectors first, first + step, ... below `count`, which are `stride` elements apart.
template <int V, typename T>
__device__ __forceinline__ AlignedVector<float, V> sum_vectors(const T* data, int stride, int first,
                                                               int step, int count) {
  Average<T, V> accumulator{broadcast<V>(0.f)};
#pragma unroll 1
  for (int i = first; i < count; i += kInFlight * step) {
    AlignedVector<T, V> vectors[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      vectors[k] = load_if<V>(i + k * step < count, data + int64_t{i + k * step} * stride);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) accumulator.merge(Average<T, V>::from_tap(vectors[k], 0));
  }
  return accumulator.sums;
}

// A thread group sums each one-channel image.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    average_planes(Images images, Tensors<T> tensors, Divisor thread_group_size) {
  sync_grid_dependency();
  constexpr int V = kVectorWidth<T>;
  const ThreadGroup thread_group(thread_group_size);
  const int image = blockIdx.x * thread_group.groups_per_block + thread_group.index;
  const bool exists = image < images.count;
  const T* plane = tensors.source + (exists ? image * images.pixels : 0);
  const AlignedSplit<V> split(plane, exists ? images.pixels : 0);

  const auto sums = sum_vectors<V>(plane + split.head, V, thread_group.lane, thread_group.size,
                                   split.vector_count);
  float sum = 0;
#pragma unroll 4
  for (int i = thread_group.lane; i < split.scalar_count; i += thread_group.size) {
    sum += to_float(plane[split.get_scalar_offset(i)]);
  }
#pragma unroll
  for (int i = 0; i < V; ++i) sum += sums[i];
  sum = thread_group.reduce(sum);
  if (exists && thread_group.lane == 0) tensors.result[image] = from_float<T>(sum * images.factor);
}

// A block sums some channels of one image, with vectors along threadIdx.x and pixels along y.
template <typename T, int V>
__global__ void __launch_bounds__(kMaxThreads)
    average_channels(Images images, Tensors<T> tensors, Divisor blocks_per_image) {
  sync_grid_dependency();
  const auto block = blocks_per_image.divmod(blockIdx.x);
  const int channel = (block.remainder * blockDim.x + threadIdx.x) * V;
  const bool exists = channel < images.channels;
  const T* column = tensors.source + block.quotient * images.pixels * images.channels + channel;
  Average<T, V> accumulator{
      sum_vectors<V>(column, images.channels, threadIdx.y, blockDim.y, exists ? images.pixels : 0)};

  auto* thread_slot = get_dynamic_shared<Average<T, V>>() + threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) *thread_slot = accumulator;
    __syncthreads();
    if (threadIdx.y < half) accumulator.merge(thread_slot[half * blockDim.x]);
  }
  if (exists && threadIdx.y == 0) {
    store_as_words(tensors.result + block.quotient * images.channels + channel,
                   accumulator.get_values(broadcast<V>(images.factor)));
  }
}

// Fills one-channel images of at least one vector's length, so that a vector spans two at most.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    broadcast_planes(Images images, Tensors<T> tensors, Divisor pixels) {
  sync_grid_dependency();
  constexpr int V = kVectorWidth<T>;
  const int elements = images.count * images.pixels;
  const auto get_start = [](int k) -> int {
    return ((blockIdx.x * kInFlight + k) * kThreads + threadIdx.x) * V;
  };
  T grads[kInFlight][2];
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    const int image = pixels.divide(get_start(k));
    grads[k][0] = tensors.source[min(image, images.count - 1)];
    grads[k][1] = tensors.source[min(image + 1, images.count - 1)];
  }
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    const int start = get_start(k),
              first_image_count = images.pixels - pixels.divmod(start).remainder;
    const T first = from_float<T>(to_float(grads[k][0]) * images.factor);
    const T second = from_float<T>(to_float(grads[k][1]) * images.factor);
    if (start + V <= elements) {
      AlignedVector<T, V> vector;
#pragma unroll
      for (int i = 0; i < V; ++i) vector[i] = i < first_image_count ? first : second;
      store_as_words(tensors.result + start, vector);
    } else {
#pragma unroll 1
      for (int i = start; i < elements; ++i) tensors.result[i] = first;
    }
  }
}

template <typename T>
void launch_planes(const PoolCall& call, const Images& images) {
  const int requested_threads =
      next_power_of_two(ceil_div(images.pixels, kVectorWidth<T> * kInFlight));
  const int thread_group = requested_threads <= 2 * kWarpSize
                               ? std::clamp(requested_threads, 2, kWarpSize)
                               : std::min(requested_threads / 2, kMaxThreads);
  const int threads = thread_group > kWarpSize ? thread_group : kThreads;
  launch(average_planes<T>, ceil_div(images.count, threads / thread_group), threads, 0, call.target,
         images, call.get_tensors<T>(), Divisor(thread_group));
}

template <typename T, int V>
void launch_channels(const PoolCall& call, const Images& images) {
  const int vectors_per_pixel = images.channels / V;
  const int max_block_rows = next_power_of_two(ceil_div(images.pixels, 2 * kInFlight));
  // With few images, narrow the blocks down to one 32-byte sector to get more of them.
  int block_columns = std::min(next_power_of_two(vectors_per_pixel), kWarpSize);
  const auto has_too_few_blocks = [&] {
    return images.count * ceil_div(vectors_per_pixel, block_columns) <
           2 * get_multiprocessor_count(call.target.device);
  };
  while (block_columns * V * sizeof(T) > 32 && has_too_few_blocks()) block_columns /= 2;
  const int block_rows =
      std::min(max_block_rows, (has_too_few_blocks() ? kMaxThreads : 2 * kThreads) / block_columns);
  const Divisor blocks_per_image(ceil_div(vectors_per_pixel, block_columns));
  launch(average_channels<T, V>, images.count * blocks_per_image.value,
         dim3(block_columns, block_rows), block_columns * block_rows * sizeof(Average<T, V>),
         call.target, images, call.get_tensors<T>(), blocks_per_image);
}

template <typename T>
void launch_broadcast(const PoolCall& call, const Images& images) {
  if (images.channels > 1 || images.pixels < kVectorWidth<T> || !is_aligned(call.result)) {
    return launch_generic(call);
  }
  launch(broadcast_planes<T>,
         ceil_div(images.count * images.pixels, kThreads * kInFlight * kVectorWidth<T>), kThreads,
         0, call.target, images, call.get_tensors<T>(), Divisor(images.pixels));
}

}  // namespace

void launch_global(const PoolCall& call) {
  const PoolShape& shape = call.shape;
  const int pixels = shape.rows.input_size * shape.columns.input_size;
  const Images images{static_cast<int>(shape.images), pixels, shape.channels,
                      1 / (shape.divisor != 0 ? shape.divisor : pixels)};
  dispatch_dtype(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (call.is_backward) return launch_broadcast<T>(call, images);
    if (shape.channels == 1) return launch_planes<T>(call, images);
    const bool is_vectorizable = shape.channels % kVectorWidth<T> == 0 && call.is_aligned();
    is_vectorizable ? launch_channels<T, kVectorWidth<T>>(call, images)
                    : launch_channels<T, 1>(call, images);
  });
}

}  // namespace fastcnn::pool

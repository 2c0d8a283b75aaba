// The reductions of max and average pooling, over V windows at once.
//
// A reducer is an accumulator. make_initial() starts a window, from_tap() wraps one tap, and
// merge() adds a reducer of later taps. accumulate_gradient() is its backward rule.
#pragma once

#include "common/shared_copy.cuh"
#include "pool/pool.h"

namespace fastcnn::pool {

// The tensors of one launch. `source` is x or the incoming gradient, and `result` is y or dx.
template <typename T>
struct Tensors {
  const T* source;
  T* result;
  uint8_t* mask;
  // For tiles in shared memory, the tensor offsets of their first elements.
  int source_origin = 0, result_origin = 0;
};

// An average's factor is the product of one for each axis.
__host__ __device__ inline float get_axis_factor(const PoolShape& shape, const PoolAxis& axis,
                                                 float divisor, int window) {
  const int margin = shape.count_include_pad ? axis.padding : 0;
  const int start = window * axis.stride - axis.padding;
  const int extent = min(start + axis.kernel_size, axis.input_size + margin) - max(start, -margin);
  return 1 / (shape.divisor != 0 ? divisor : extent);
}

__host__ __device__ inline float get_row_factor(const PoolShape& shape, int window) {
  return get_axis_factor(shape, shape.rows, shape.divisor, window);
}

__host__ __device__ inline float get_column_factor(const PoolShape& shape, int window) {
  return get_axis_factor(shape, shape.columns, 1, window);
}

template <typename T, int V>
struct Average {
  using Element = T;
  static constexpr int kLanes = V;
  static constexpr bool kIsMax = false;

  static __device__ __forceinline__ T get_padding_value() { return from_float<T>(0); }
  static __device__ __forceinline__ Average make_initial(const PoolShape&,
                                                         const AlignedVector<uint8_t, V>&) {
    return {broadcast<V>(0.f)};
  }
  static __device__ __forceinline__ Average from_tap(const AlignedVector<T, V>& tap, int) {
    return {convert<float>(tap)};
  }
  __device__ __forceinline__ void merge(const Average& other, int = 0) {
#pragma unroll
    for (int i = 0; i < V; ++i) sums[i] += other.sums[i];
  }
  __device__ __forceinline__ AlignedVector<T, V> get_values(
      const AlignedVector<float, V>& factors) const {
    AlignedVector<float, V> means;
#pragma unroll
    for (int i = 0; i < V; ++i) means[i] = sums[i] * factors[i];
    return convert<T>(means);
  }
  static __device__ __forceinline__ void accumulate_gradient(float& accumulator, T grad,
                                                             float factor, uint8_t, int) {
    accumulator += to_float(grad) * factor;
  }

  AlignedVector<float, V> sums;
};

// Selects the first maximum, or the last NaN.
__device__ __forceinline__ void update_argmax(float& best, uint32_t& argmax_index, float value,
                                              uint32_t position) {
  const bool is_better = value > best || value != value;
  best = is_better ? value : best;
  argmax_index = is_better ? position : argmax_index;
}

// The same for two 16-bit values, each with its position in its own half of a register.
template <typename Pair>
__device__ __forceinline__ void update_argmax(Pair& best, uint32_t& argmax_index, Pair value,
                                              uint32_t position) {
  const uint32_t is_better = __hgt2_mask(value, best) | __hneu2_mask(value, value);
  best = bit_cast<Pair>((bit_cast<uint32_t>(value) & is_better) |
                        (bit_cast<uint32_t>(best) & ~is_better));
  argmax_index = (position & is_better) | (argmax_index & ~is_better);
}

template <typename T, int V>
struct Maximum {
  using Element = T;
  static constexpr int kLanes = V;
  static constexpr bool kIsMax = true;

  static constexpr bool kPaired = sizeof(T) == 2 && V % 2 == 0;
  static constexpr int kWords = kPaired ? V / 2 : V;
  static constexpr uint32_t kOnePosition = kPaired ? 0x10001 : 1;
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  using Words = AlignedVector<std::conditional_t<kPaired, Pair, float>, kWords>;
  using Position = std::conditional_t<kPaired, uint16_t, uint32_t>;

  static __device__ __forceinline__ T get_padding_value() { return from_float<T>(-INFINITY); }

  // Padding is never the argmax, since it does not exceed the initial value. `first` is the first
  // tap inside the image.
  static __device__ __forceinline__ Maximum make_initial(const PoolShape& shape,
                                                         const AlignedVector<uint8_t, V>& first) {
    Maximum initial =
        from_tap(broadcast<V>(shape.relu ? from_float<T>(0) : get_padding_value()), 0);
    AlignedVector<Position, V> positions;
#pragma unroll
    for (int i = 0; i < V; ++i) positions[i] = shape.relu ? kBlocked : first[i];
    initial.argmax_index = bit_cast<AlignedVector<uint32_t, kWords>>(positions);
    return initial;
  }
  static __device__ __forceinline__ Maximum from_tap(const AlignedVector<T, V>& tap, int position) {
    const auto argmax_index = broadcast<kWords>(position * kOnePosition);
    if constexpr (kPaired) {
      return {bit_cast<Words>(tap), argmax_index};
    } else {
      return {convert<float>(tap), argmax_index};
    }
  }
  // `offset` is added to the positions of `other`.
  __device__ __forceinline__ void merge(const Maximum& other, int offset = 0) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      update_argmax(best[i], argmax_index[i], other.best[i],
                    other.argmax_index[i] + offset * kOnePosition);
    }
  }
  __device__ __forceinline__ AlignedVector<T, V> get_values(const AlignedVector<float, V>&) const {
    if constexpr (kPaired) {
      return bit_cast<AlignedVector<T, V>>(best);
    } else {
      return convert<T>(best);
    }
  }
  __device__ __forceinline__ AlignedVector<uint8_t, V> get_mask() const {
    const auto positions = bit_cast<AlignedVector<Position, V>>(argmax_index);
    AlignedVector<uint8_t, V> bytes;
#pragma unroll
    for (int i = 0; i < V; ++i) bytes[i] = positions[i];
    return bytes;
  }
  static __device__ __forceinline__ void accumulate_gradient(float& accumulator, T grad, float,
                                                             uint8_t argmax, int position) {
    if (argmax == position) accumulator += to_float(grad);
  }

  Words best;
  AlignedVector<uint32_t, kWords> argmax_index;
};

template <typename T>
struct Type {
  using type = T;
};

// Calls `body` with the Type of the shape's pool, V windows wide.
template <typename T, int V, typename Body>
void dispatch_pool(const PoolShape& shape, Body&& body) {
  shape.is_max ? body(Type<Maximum<T, V>>{}) : body(Type<Average<T, V>>{});
}

// The arguments of a method's launcher. `shape` fits in one launch.
struct PoolCall {
  LaunchTarget target;
  PoolShape shape;
  bool is_backward;
  const void* source;
  void* result;
  uint8_t* mask;

  template <typename T>
  Tensors<T> get_tensors() const {
    return {static_cast<const T*>(source), static_cast<T*>(result), mask};
  }
  bool is_aligned() const {
    return fastcnn::is_aligned(source) && fastcnn::is_aligned(result) && fastcnn::is_aligned(mask);
  }
};

inline int get_element_bytes(const PoolShape& shape) {
  return shape.dtype == Dtype::float32 ? 4 : 2;
}
inline int get_vector_width(const PoolShape& shape) { return 16 / get_element_bytes(shape); }

bool supports_vectorized(const PoolShape& shape);
bool supports_shared_memory(const PoolShape& shape);

void launch_global(const PoolCall& call);
void launch_vectorized(const PoolCall& call);
void launch_shared_memory(const PoolCall& call);
void launch_generic(const PoolCall& call);

}  // namespace fastcnn::pool

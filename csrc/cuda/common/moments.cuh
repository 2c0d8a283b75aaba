// The mean and variance of one channel's values, in a form that merges without cancellation.
#pragma once

#include <cuda_runtime.h>

namespace fastcnn {

struct alignas(16) Moments {
  float pivot;    // One of the values.
  float mean;     // Relative to `pivot`, so that a large common offset costs it no precision.
  float squares;  // The sum of squared deviations from the mean.
  int count;

  // The pairwise update of Chan, Golub and LeVeque (1979).
  __device__ __forceinline__ void merge(const Moments& other) {
    if (count == 0) {
      *this = other;
    } else if (other.count > 0) {
      const float difference = (other.pivot - pivot) + (other.mean - mean);
      const float step = difference * __fdividef(other.count, count + other.count);
      mean += step;
      squares += other.squares + difference * step * count;
      count += other.count;
    }
  }
};

}  // namespace fastcnn

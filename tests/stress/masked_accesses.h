// GCC's AddressSanitizer does not check masked loads and stores. The sanitized build includes this
// file first, which has each of them read its first and last active element in the ordinary way.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>

static __attribute__((noinline, unused)) void check_active_lanes(const void* address, unsigned mask,
                                                                 int size) {
  if (!mask) return;
  const auto bytes = static_cast<const volatile char*>(address);
  [[maybe_unused]] const char first = bytes[__builtin_ctz(mask) * size];
  [[maybe_unused]] const char last = bytes[(32 - __builtin_clz(mask)) * size - 1];
}

#define TOUCH_8(address, mask) check_active_lanes(address, _mm256_movemask_ps((__m256)(mask)), 4)
#define TOUCH_16(address, mask, size) check_active_lanes(address, (__mmask16)(mask), size)

// clang-format off
#define _mm256_maskload_ps(address, m) (TOUCH_8(address, m), _mm256_maskload_ps(address, m))
#define _mm256_maskstore_ps(address, m, v) (TOUCH_8(address, m), _mm256_maskstore_ps(address, m, v))
#define _mm512_maskz_loadu_ps(m, address) (TOUCH_16(address, m, 4), _mm512_maskz_loadu_ps(m, address))
#define _mm512_mask_storeu_ps(address, m, v) (TOUCH_16(address, m, 4), _mm512_mask_storeu_ps(address, m, v))
#define _mm_maskz_loadu_epi8(m, address) (TOUCH_16(address, m, 1), _mm_maskz_loadu_epi8(m, address))
#define _mm_mask_storeu_epi8(address, m, v) (TOUCH_16(address, m, 1), _mm_mask_storeu_epi8(address, m, v))
// clang-format on
#endif

// The transforms of Winograd's F(n x n, k x k) and F(n, k), generated from the interpolation
// points.
//
// A tile and a kernel are polynomials. Their product is interpolated from its values at the
// *positions* 0, +p and -p for each listed point p, and infinity. Cross-correlation is the
// transpose of that algorithm.
#pragma once

#include "runtime/runtime.h"
#include "runtime/simd.h"

namespace fastcnn::FASTCNN_ISA::nhwc {

// The positive interpolation points, by input tile size.
template <int kInputSize>
constexpr std::array<double, kInputSize / 2 - 1> kPoints{};
// Exact on small integers, and an all-zero window gives exactly zero.
template <>
inline constexpr std::array<double, 1> kPoints<4>{1};
// Nearly reciprocal points have several times less rounding error than the usual 1 and 2.
template <>
inline constexpr std::array<double, 2> kPoints<6>{0.625, 1.5};
// For rows only. A second axis would square the growth of the rounding error.
template <>
inline constexpr std::array<double, 3> kPoints<8>{0.5, 1, 2};

// Whether the rounding error of an output depends on pixels outside its window.
constexpr bool is_large_tile(Index input_size) { return input_size > 4; }

// With kIsRow, tiles and kernels have one row, as in a 1-D convolution. Otherwise they are square.
template <int kTileSize, int kKernelSize, bool kIsRow = false>
struct Winograd {
  static constexpr int kTile = kTileSize, kKernel = kKernelSize, kInputSize = kTile + kKernel - 1;

  // The size of a tile or a kernel that is kWidth wide.
  template <int kWidth>
  static constexpr Pair kShape{kIsRow ? 1 : kWidth, kWidth};

  static constexpr int kTaps = kShape<kKernel>.area(), kPositions = kShape<kInputSize>.area();
  static constexpr int kPairs = kInputSize / 2 - 1;
  static constexpr bool kMixesWindows = is_large_tile(kInputSize);
  // Whether this can fall back to tile size 2, whose results depend only on their own windows.
  static constexpr bool kHasSmallerTile = kKernel == 3 && kMixesWindows;

  // G: evaluates a polynomial at the positions. Applies to kernels and to grad_output tiles.
  struct FilterTransform {
    template <int kCount>
    FASTCNN_INLINE void operator()(const Vec (&terms)[kCount], Vec (&values)[kInputSize]) const {
      values[0] = terms[0];
      values[kInputSize - 1] = terms[kCount - 1];
      unroll<kPairs>([&](auto pair) FASTCNN_INLINE_LAMBDA {
        constexpr double p = kPoints<kInputSize>[pair];
        Vec even = terms[0], odd = terms[1];
        unroll<kCount>([&](auto i) FASTCNN_INLINE_LAMBDA {
          constexpr float factor = power(p, i / 2 * 2);
          if constexpr (i > 1) (i % 2 ? odd : even) += terms[i] * factor;
        });
        values[1 + 2 * pair] = even + odd * float(p);
        values[2 + 2 * pair] = even - odd * float(p);
      });
    }
  };

  // A^T, the transpose of FilterTransform. Produces output tiles and weight gradients.
  struct OutputTransform {
    template <int kCount>
    FASTCNN_INLINE void operator()(const Vec (&values)[kInputSize], Vec (&terms)[kCount]) const {
      unroll<kCount>([&](auto i) FASTCNN_INLINE_LAMBDA {
        unroll<kPairs>([&](auto pair) FASTCNN_INLINE_LAMBDA {
          constexpr float factor = power(kPoints<kInputSize>[pair], i);
          const Vec plus = values[1 + 2 * pair], minus = values[2 + 2 * pair];
          const Vec term = (i % 2 ? plus - minus : plus + minus) * factor;
          terms[i] = pair == 0 ? term : terms[i] + term;
        });
      });
      terms[0] += values[0];
      terms[kCount - 1] += values[kInputSize - 1];
    }
  };

  // B^T, the transpose of Lagrange interpolation. Applies to input tiles.
  struct InputTransform {
    FASTCNN_INLINE void operator()(const Vec (&pixels)[kInputSize],
                                   Vec (&values)[kInputSize]) const {
      values[0] = pixels[0];
      values[kInputSize - 1] = pixels[kInputSize - 1];
      unroll<kPairs>([&](auto i) FASTCNN_INLINE_LAMBDA {
        constexpr Polynomial all = make_vanishing_polynomial(-1);
        values[0] += pixels[2 * i + 2] * float(all[i + 1] / all[0]);
        values[kInputSize - 1] += pixels[2 * i + 1] * float(all[i]);
      });
      unroll<kPairs>([&](auto pair) FASTCNN_INLINE_LAMBDA {
        constexpr double p = kPoints<kInputSize>[pair];
        constexpr Polynomial others = make_vanishing_polynomial(pair);
        constexpr float scale = 1 / (2 * p * p * evaluate_polynomial(others, p * p));
        Vec even = pixels[2 * kPairs], odd = pixels[2 * kPairs - 1];
        unroll<kPairs - 1>([&](auto i) FASTCNN_INLINE_LAMBDA {
          even += pixels[2 * i + 2] * float(others[i]);
          odd += pixels[2 * i + 1] * float(others[i]);
        });
        values[1 + 2 * pair] = even * scale + odd * float(scale * p);
        values[2 + 2 * pair] = even * scale - odd * float(scale * p);
      });
    }
  };

 private:
  using Polynomial = std::array<double, kPairs + 1>;  // Coefficients of powers of x^2.

  static constexpr double power(double base, int n) { return n ? base * power(base, n - 1) : 1; }

  // The monic polynomial whose roots are all points other than the one with index `except`.
  static constexpr Polynomial make_vanishing_polynomial(int except) {
    Polynomial product{1};
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair == except) continue;
      const double root = power(kPoints<kInputSize>[pair], 2);
      for (int i = kPairs; i >= 0; --i) product[i] = (i ? product[i - 1] : 0) - root * product[i];
    }
    return product;
  }

  static constexpr double evaluate_polynomial(const Polynomial& polynomial, double z) {
    double value = 0;
    for (int i = kPairs; i >= 0; --i) value = value * z + polynomial[i];
    return value;
  }
};

// Calls `body(Winograd<...>)` for F(2x2, 3x3), F(4x4, 3x3) or F(2x2, 5x5) or, if the kernel has one
// row, for F(2, 3), F(4, 3), F(4, 5) or F(2, 7).
template <class Body>
auto with_winograd(Index tile, Pair kernel, const Body& body) {
  if (kernel.h == 1) {
    if (kernel.w == 7) return body(Winograd<2, 7, true>{});
    if (kernel.w == 5) return body(Winograd<4, 5, true>{});
    return tile == 2 ? body(Winograd<2, 3, true>{}) : body(Winograd<4, 3, true>{});
  }
  if (kernel.w == 5) return body(Winograd<2, 5>{});
  return tile == 2 ? body(Winograd<2, 3>{}) : body(Winograd<4, 3>{});
}

// Applies a 1-D transform along each axis. `read(i)` and `write(i, vector)` use row-major indices.
template <class Algorithm, int kIn, int kOut, class Transform, class Read, class Write>
FASTCNN_INLINE void transform(Transform transform_line, const Read& read, const Write& write) {
  constexpr int kRows = Algorithm::template kShape<kIn>.h;
  Vec intermediate[kRows][kOut];
  FASTCNN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    Vec line[kIn];
    FASTCNN_UNROLL
    for (int column = 0; column < kIn; ++column) line[column] = read(row * kIn + column);
    transform_line(line, intermediate[row]);
  }
  FASTCNN_UNROLL
  for (int column = 0; column < kOut; ++column) {
    if constexpr (kRows == 1) {
      write(column, intermediate[0][column]);
    } else {
      Vec line[kIn], result[kOut];
      FASTCNN_UNROLL
      for (int row = 0; row < kIn; ++row) line[row] = intermediate[row][column];
      transform_line(line, result);
      FASTCNN_UNROLL
      for (int row = 0; row < kOut; ++row) write(row * kOut + column, result[row]);
    }
  }
}

}  // namespace fastcnn::FASTCNN_ISA::nhwc

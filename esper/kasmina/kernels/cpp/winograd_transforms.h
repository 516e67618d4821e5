// A 3×3 convolution by Winograd's F(2×2, 3×3), with 16 products for a tile instead of 36:
//
//   tile = Aᵀ [ Σ (G filter Gᵀ) ⊙ (Bᵀ patch B) ] A,   summed over the input channels.
//
// Between the transforms, each of the 16 positions is a 1×1 convolution. The matrices hold only
// 0, ±1 and ±½, so little is lost to rounding, and a NaN reaches the same outputs as it would.
// The backward pass is the same steps transposed.

#pragma once

#include "simd.h"

namespace winograd {

template <class T, int N>
struct Line {
  T at[N];
};

// Each transform along one axis, and then its transpose.
struct Patch {
  Line<Vec, 4> operator()(Vec a, Vec b, Vec c, Vec d) { return {a - c, b + c, c - b, d - b}; }
};
struct PatchGradient {
  Line<Vec, 4> operator()(Vec a, Vec b, Vec c, Vec d) { return {a, b - c - d, b + c - a, d}; }
};
struct Result {
  Line<Vec, 2> operator()(Vec a, Vec b, Vec c, Vec d) { return {a + b + c, b - c + d}; }
};
struct ResultGradient {
  Line<Vec, 4> operator()(Vec a, Vec b) { return {a, a + b, a - b, b}; }
};
struct Filter {
  Line<float, 4> operator()(float a, float b, float c) {
    return {a, (a + c + b) / 2, (a + c - b) / 2, c};
  }
};
struct FilterGradient {
  Line<float, 3> operator()(float a, float b, float c, float d) {
    return {a + (b + c) / 2, (b - c) / 2, (b + c) / 2 + d};
  }
};

template <class Transform, class Get, int... N>
inline auto along(Get get, std::integer_sequence<int, N...>) {
  return Transform()(get(N)...);
}

// Transforms the square get(y, x) along both axes, and calls put(y, x, value) with the result.
template <class Transform, int Side, class Get, class Put>
inline void transform(Get get, Put put) {
  constexpr auto side = std::make_integer_sequence<int, Side>();
  const auto row = [&](int y) { return along<Transform>([&](int x) { return get(y, x); }, side); };
  using Row = decltype(row(0));
  constexpr int NEW_SIDE = sizeof(Row) / sizeof(Row::at[0]);
  Row rows[Side];
  unroll<Side>([&](int y) { rows[y] = row(y); });
  unroll<NEW_SIDE>([&](int x) {
    const Row column = along<Transform>([&](int y) { return rows[y].at[x]; }, side);
    unroll<NEW_SIDE>([&](int y) { put(y, x, column.at[y]); });
  });
}

}  // namespace winograd

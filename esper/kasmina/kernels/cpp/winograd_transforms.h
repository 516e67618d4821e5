// A 3×3 convolution by Winograd's method, which makes a tile of T×T outputs with (T + 2)² products
// instead of 9 T²:
//
//   tile = Aᵀ [ Σ (G filter Gᵀ) ⊙ (Bᵀ patch B) ] A,   summed over the input channels.
//
// Between the transforms, each of the (T + 2)² positions is a 1×1 convolution. The filter's
// gradient is Gᵀ [ Σ (A gradient Aᵀ) ⊙ (Bᵀ patch B) ] G, summed over the tiles.
#pragma once

#include <array>

#include "simd.h"

namespace winograd {

template <int N>
using Line = std::array<Vec, N>;

// Each transform along one axis, for tiles of that side.
template <int Tile>
struct Transforms;

template <>
struct Transforms<2> {
  static Line<4> patch(Line<4> d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]}; }
  static Line<2> result(Line<4> m) { return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]}; }
  static Line<4> tile(Line<2> y) { return {y[0], y[0] + y[1], y[0] - y[1], y[1]}; }
  static Line<4> filter(Line<3> g) {
    return {g[0], (g[0] + g[2] + g[1]) / 2, (g[0] + g[2] - g[1]) / 2, g[2]};
  }
  static Line<3> filter_gradient(Line<4> u) {
    return {u[0] + (u[1] + u[2]) / 2, (u[1] - u[2]) / 2, (u[1] + u[2]) / 2 + u[3]};
  }
};

// These interpolate at 0, ±1/√2, ±√2 and infinity, which rounds less than the usual ±1 and ±2.
template <>
struct Transforms<4> {
  static constexpr float P = 0.70710678f, Q = 2 * P;
  static constexpr float P_WEIGHT = -2.f / 3, Q_WEIGHT = 1.f / 6;

  static Line<6> patch(Line<6> d) {
    const Vec p_even = d[4] - 2 * d[2], p_odd = d[3] - 2 * d[1];
    const Vec q_even = d[4] - 0.5f * d[2], q_odd = d[3] - 0.5f * d[1];
    return {d[0] + d[4] - 2.5f * d[2], p_even + P * p_odd, p_even - P * p_odd,
            q_even + Q * q_odd,        q_even - Q * q_odd, d[1] + d[5] - 2.5f * d[3]};
  }
  static Line<4> result(Line<6> m) {
    const Vec p_even = m[1] + m[2], p_odd = m[1] - m[2], q_even = m[3] + m[4], q_odd = m[3] - m[4];
    return {m[0] + p_even + q_even, P * p_odd + Q * q_odd, 0.5f * p_even + 2 * q_even,
            m[5] + P / 2 * p_odd + 2 * Q * q_odd};
  }
  static Line<6> tile(Line<4> y) {
    const Vec p_even = y[0] + 0.5f * y[2], p_odd = y[1] + 0.5f * y[3];
    const Vec q_even = y[0] + 2 * y[2], q_odd = y[1] + 2 * y[3];
    return {y[0], p_even + P * p_odd, p_even - P * p_odd, q_even + Q * q_odd, q_even - Q * q_odd,
            y[3]};
  }
  static Line<6> filter(Line<3> g) {
    const Line<6> u = tile({g[0], g[1], g[2], Vec{}});
    return {g[0], P_WEIGHT * u[1], P_WEIGHT * u[2], Q_WEIGHT * u[3], Q_WEIGHT * u[4], g[2]};
  }
  static Line<3> filter_gradient(Line<6> u) {
    const Line<4> g =
        result({u[0], P_WEIGHT * u[1], P_WEIGHT * u[2], Q_WEIGHT * u[3], Q_WEIGHT * u[4], Vec{}});
    return {g[0], g[1], g[2] + u[5]};
  }
};

// Transforms the square get(y, x) along both axes, and calls put(y, x, value) with the result.
template <auto Along, int Side, class Get, class Put>
inline void transform(Get get, Put put) {
  using Row = decltype(Along(Line<Side>()));
  constexpr int NEW_SIDE = std::tuple_size_v<Row>;
  const auto line = [](auto value_at) {
    Line<Side> values;
    unroll<Side>([&](int n) { values[n] = value_at(n); });
    return Along(values);
  };
  Row rows[Side];
  unroll<Side>([&](int y) { rows[y] = line([&](int x) { return in_register(get(y, x)); }); });
  unroll<NEW_SIDE>([&](int x) {
    const Row column = line([&](int y) { return rows[y][x]; });
    unroll<NEW_SIDE>([&](int y) { put(y, x, column[y]); });
  });
}

}  // namespace winograd

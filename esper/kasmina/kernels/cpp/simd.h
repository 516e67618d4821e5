// The compiler's vector types, at the width of the machine that the build is for.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__)
#define NATIVE_LANES 16
#elif defined(__AVX__)
#define NATIVE_LANES 8
#else
#define NATIVE_LANES 4
#endif
#ifndef ESPER_LANES  // a build may force another width, to test it
#define ESPER_LANES NATIVE_LANES
#endif

#define INLINE inline __attribute__((always_inline))
#define FLAT __attribute__((flatten, noinline))  // all that it calls is inlined into it
#define INDEPENDENT _Pragma("omp simd")          // its turns may run side by side, in lanes

using Index = std::int64_t;

constexpr int LANES = ESPER_LANES;
constexpr int REGISTERS = LANES == 8 ? 16 : 32;  // AVX2 has half as many as AVX-512 and NEON

using Vec = float __attribute__((vector_size(4 * LANES)));
using Mask = std::int32_t __attribute__((vector_size(4 * LANES)));
using Quad = float __attribute__((vector_size(16)));

// A batch is padded to whole pairs of vectors, so that a weight, once loaded, is used twice.
constexpr int PAIR = 2;

template <int N>
using Constant = std::integral_constant<int, N>;

// Loops that are written out, whatever the optimiser would do, so that arrays become registers.
template <class Body, int... N>
INLINE void unroll([[maybe_unused]] Body body, std::integer_sequence<int, N...>) {
  (body(N), ...);
}
template <int Count, class Body>
INLINE void unroll(Body body) {
  unroll(body, std::make_integer_sequence<int, Count>());
}
template <int Outer, int Inner, class Body>
INLINE void unroll(Body body) {
  unroll<Outer * Inner>([&](int n) { body(n / Inner, n % Inner); });
}

INLINE Vec splat(float value) { return value - Vec{}; }

// Zero in the other lanes.
INLINE Vec only(Mask lanes, Vec value) { return Vec(lanes & Mask(value)); }

// `value` where a ReLU would pass `input`. As in PyTorch, it passes a NaN.
INLINE Vec if_active(Vec input, Vec value) { return only(~(input <= 0), value); }

// Keeps x86 compilers from loading a vector again for each use, which would make loads the limit.
INLINE Vec in_register(Vec value) {
#if defined(__AVX__) && ESPER_LANES == NATIVE_LANES
  asm("" : "+v"(value));
#endif
  return value;
}

// In each group of four lanes: the even (or odd) lanes of `a`, then those of `b`.
template <int Odd, int... Lane>
INLINE Vec alternate_lanes(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b,
                                 (Lane / 4 * 4 + Lane % 2 * 2 + Odd + Lane / 2 % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b,
                           Mask{(Lane / 4 * 4 + Lane % 2 * 2 + Odd + Lane / 2 % 2 * LANES)...});
#endif
}

INLINE Vec add_neighbours(Vec a, Vec b) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  return alternate_lanes<0>(a, b, lanes) + alternate_lanes<1>(a, b, lanes);
}

// The sum of each one's lanes. Four at once cost little more than one.
INLINE Quad sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  const Vec parts = add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
  const auto quad = [&](int n) {
    return Quad{parts[4 * n], parts[4 * n + 1], parts[4 * n + 2], parts[4 * n + 3]};
  };
  Quad sums = quad(0);
  unroll<LANES / 4 - 1>([&](int n) { sums += quad(n + 1); });
  return sums;
}

// to[0..3] += values, wherever `to` points.
INLINE void add_to(float* to, Quad values) {
  Quad sums;
  std::memcpy(&sums, to, sizeof sums);
  sums += values;
  std::memcpy(to, &sums, sizeof sums);
}

template <class Function>
INLINE Vec each_lane(Vec values, Function function) {
  for (int lane = 0; lane < LANES; ++lane) values[lane] = function(values[lane]);
  return values;
}

// The compiler's vector types, at the width of the machine that the build is for.
#pragma once

#include <algorithm>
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

using Index = std::int64_t;

constexpr int LANES = ESPER_LANES;
constexpr int REGISTERS = LANES == 8 ? 16 : 32;  // AVX2 has half as many as AVX-512 and NEON

using Vec = float __attribute__((vector_size(4 * LANES)));
using Mask = std::int32_t __attribute__((vector_size(4 * LANES)));
using Quad = float __attribute__((vector_size(16)));

// Examples are stored in blocks of 16, so one channel of one pixel takes PARTS vectors.
constexpr int BLOCK = 16, PARTS = BLOCK / LANES;

inline Index divided_up(Index count, Index size) { return (count + size - 1) / size; }
inline Index rounded_up(Index count, Index size) { return divided_up(count, size) * size; }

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

// Calls visit(value) with `value` as a constant, which is from `Least` to `Most`.
template <int Most, int Least = 1, class Visit>
inline void with_constant(Index value, Visit visit) {
  if (value == Most) visit(Constant<Most>());
  else if constexpr (Most > Least) with_constant<Most - 1, Least>(value, visit);
}

INLINE Vec splat(float value) { return value - Vec{}; }

// Zero in the other lanes.
INLINE Vec only(Mask lanes, Vec value) { return Vec(lanes & Mask(value)); }

// Keeps x86 compilers from loading a vector again for each use, which would make loads the limit.
INLINE Vec in_register(Vec value) {
#if defined(__AVX__) && ESPER_LANES == NATIVE_LANES
  asm("" : "+v"(value));
#endif
  return value;
}

// Adds a × b to a sum that stays in its register. Left to itself, GCC moves sums from one register
// to another when all are in use, and then spills them.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__FMA__) && ESPER_LANES == NATIVE_LANES
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum += a * b;
#endif
}

// In each group of four lanes: the even (or odd) lanes of `a`, then those of `b`.
template <int Odd, class V, int... Lane>
INLINE V alternate(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int COUNT = sizeof...(Lane);
#ifdef __clang__
  return __builtin_shufflevector(a, b,
                                 (Lane / 4 * 4 + Lane % 2 * 2 + Odd + Lane / 2 % 2 * COUNT)...);
#else
  return __builtin_shuffle(
      a, b, decltype(a < b){(Lane / 4 * 4 + Lane % 2 * 2 + Odd + Lane / 2 % 2 * COUNT)...});
#endif
}

template <int Odd, class V>
INLINE V alternate(V a, V b) {
  return alternate<Odd>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(float)>());
}

INLINE Vec add_neighbours(Vec a, Vec b) { return alternate<0>(a, b) + alternate<1>(a, b); }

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

INLINE float sum_lanes(Vec a) { return sum_lanes(a, a, a, a)[0]; }

// Loads a vector from an address that need not be aligned.
template <class V>
INLINE V load(const float* from) {
  V values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

template <class V>
INLINE void store(float* to, V values) {
  std::memcpy(to, &values, sizeof values);
}

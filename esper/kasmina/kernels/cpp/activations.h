// The activation functions, and their gradients. As in PyTorch, a NaN passes through them.
#pragma once

#include "simd.h"

enum Activation { IDENTITY, RELU, RELU6, SILU, GELU };  // in the order that Python numbers them

// Returns e to the power of x, within 2e-7 of it, from a power of two and a Taylor series.
INLINE Vec exponential(Vec x) {
  constexpr float ROUNDER = 12582912;  // adding this leaves the nearest integer in the low bits
  x = x < -80 ? splat(-80) : x;
  x = x > 80 ? splat(80) : x;
  const Vec shifted = x * 1.44269504f + ROUNDER, twos = shifted - ROUNDER;
  const Vec r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  const Vec tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
  return (1 + r * (1 + r * (0.5f + r * tail))) * Vec(((Mask(shifted) & 511) + 127 & 255) << 23);
}

// The standard normal distribution, by formula 26.2.17 of Abramowitz and Stegun.
struct Normal {
  Vec density, below;

  explicit Normal(Vec x) : density(only(~(x * x > 128), 0.39894228f * exponential(-0.5f * x * x))) {
    const Vec t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
    const Vec series = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
    const Vec tail = density * t * (0.319381530f + t * (-0.356563782f + t * series));
    below = x < 0 ? tail : 1 - tail;
  }
};

template <int Kind>
INLINE Vec activated(Vec x) {
  if constexpr (Kind == RELU) return only(~(x <= 0), x);
  else if constexpr (Kind == RELU6) return only(~(x <= 0), x > 6 ? splat(6) : x);
  else if constexpr (Kind == SILU) return x / (1 + exponential(-x));
  else if constexpr (Kind == GELU) return x * Normal(x).below;
  else return x;
}

// Returns the gradient of an activation's input `x`, from that of its output.
template <int Kind>
INLINE Vec through_activation(Vec x, Vec gradient) {
  if constexpr (Kind == RELU) return only(~(x <= 0), gradient);
  else if constexpr (Kind == RELU6) return only(~((x <= 0) | (x >= 6)), gradient);
  else if constexpr (Kind == SILU) {
    const Vec gate = 1 / (1 + exponential(-x));
    return gradient * gate * (1 + x * (1 - gate));
  } else if constexpr (Kind == GELU) {
    const Normal normal(x);
    return gradient * (normal.below + x * normal.density);
  } else return gradient;
}

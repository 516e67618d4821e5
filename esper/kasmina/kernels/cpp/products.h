// The two loops that do nearly all the arithmetic: a matrix product in every pixel, and the
// gradient of its matrix. Every convolution is made of them. Both keep their sums in registers.
#pragma once

#include "simd.h"

constexpr int SUMS = REGISTERS * 3 / 4;  // the other registers hold the factors

// A rectangle of pixels, each of which has `count` values. The steps to the next row and to the
// next pixel are in vectors. `offset(n)` is where a pixel's nth value lies, and it must be readable
// up to the next multiple of four.
template <class Offset>
struct Grid {
  Vec* data;
  Index row_step, pixel_step, count;
  Offset offset;
};

template <class Step>  // an Index, or a Constant, which saves registers
struct Evenly {
  Step step;
  Index operator()(Index n) const { return n * step; }
};

struct Listed {
  const Index* offsets;
  Index operator()(Index n) const { return offsets[n]; }
};

struct Extent {
  Index rows, pixels;
};

// Cuts `count` values into blocks of nearly equal sizes, since a small last one would stall.
template <int Most>
class Blocks {
 public:
  explicit Blocks(Index count)
      : count_(count),
        size_(divided_up(count, divided_up(count, Most))),
        in_large_((count - (size_ - 1) * divided_up(count, Most)) * size_) {}

  // Calls visit(first, size) for each block, with `size` as a constant.
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    with_constant<Most>(size_, [&](auto size) {
      Index first = 0;
      for (; first < in_large_; first += size) visit(first, size);
      if constexpr (size > 1) {
        for (; first < count_; first += size - 1) visit(first, Constant<size - 1>());
      }
    });
  }

 private:
  Index count_, size_, in_large_;
};

// Returns the floats to set aside for a row of weights. Long rows get an odd number of cache lines,
// or their columns would compete for the same few.
inline Index weights_row(Index count) {
  return count <= 16 ? count : (divided_up(count, 16) | 1) * 16;
}

using BlocksToMultiply = Blocks<6>;
using BlocksToCorrelate = Blocks<REGISTERS == 16 ? 3 : 5>;

template <int Outputs, int Pixels, class In, class Out>
INLINE void multiply_block(const float* weights, Index weights_step, const In& in, const Vec* from,
                           const Out& out, Vec* to) {
  constexpr int WIDTH = Pixels * PARTS;
  Vec sums[Outputs][WIDTH];
  unroll<Outputs, WIDTH>([&](int o, int v) { sums[o][v] = Vec{}; });
  for (Index k = 0; k < in.count; ++k, weights += weights_step) {
    const Vec* first = from + in.offset(k);
    const auto value = [&](int v) { return first[v / PARTS * in.pixel_step + v % PARTS]; };
    if constexpr (WIDTH <= Outputs) {  // the fewer factors stay in registers
      unroll<Outputs, WIDTH>([&](int o, int v) { sums[o][v] += weights[o] * value(v); });
    } else {
      unroll<WIDTH>([&](int v) {
        const Vec factor = value(v);
        unroll<Outputs>([&](int o) { add_product(sums[o][v], splat(weights[o]), factor); });
      });
    }
  }
  unroll<Outputs, WIDTH>([&](int o, int v) {
    to[out.offset(o) + v / PARTS * out.pixel_step + v % PARTS] = sums[o][v];
  });
}

template <int Outputs, class In, class Out>
FLAT void multiply_outputs(const float* weights, Index weights_step, const In& given_in,
                           const Out& given_out, Index first, Extent extent) {
  constexpr int PIXELS = std::min(SUMS / (Outputs * PARTS), 4) / 2 * 2;
  const In in = given_in;  // copies, which no store can change
  const Out out = given_out;
  for (Index y = 0; y < extent.rows; ++y) {
    const Vec* from = in.data + y * in.row_step;
    Vec* to = out.data + out.offset(first) + y * out.row_step;
    Index left = extent.pixels;
    const auto advance = [&](auto pixels) {
      for (; left >= pixels; left -= pixels) {
        multiply_block<Outputs, pixels>(weights + first, weights_step, in, from, out, to);
        from += pixels * in.pixel_step, to += pixels * out.pixel_step;
      }
    };
    if constexpr (PIXELS > 1) advance(Constant<PIXELS>());
    advance(Constant<1>());
  }
}

// In every pixel, out[o] = Σ weights[k, o] × in[k].
template <class In, class Out>
INLINE void multiply(const float* weights, Index weights_step, const In& in, const Out& out,
                     const BlocksToMultiply& outputs, Extent extent) {
  outputs.for_each([&](Index first, auto size) {
    multiply_outputs<size>(weights, weights_step, in, out, first, extent);
  });
}

template <int Count, int Depth, class A, class B>
INLINE void correlate_block(const A& a, const B& b, Index first, Extent extent, float* out,
                            Index out_step) {
  constexpr int QUADS = (Depth + 3) / 4;
  Vec sums[Count][4 * QUADS];
  unroll<Count, 4 * QUADS>([&](int c, int k) { sums[c][k] = Vec{}; });
  Index at[Depth];
  unroll<Depth>([&](int k) { at[k] = b.offset(first + k) - b.offset(first); });
  for (Index y = 0; y < extent.rows; ++y) {
    const Vec *left = a.data + y * a.row_step, *right = b.data + b.offset(first) + y * b.row_step;
    for (Index x = extent.pixels; x; --x, left += a.pixel_step, right += b.pixel_step) {
      unroll<PARTS>([&](int part) {
        Vec factors[Count];
        unroll<Count>([&](int c) { factors[c] = left[a.offset(c) + part]; });
        unroll<Depth>([&](int k) {
          const Vec factor = right[at[k] + part];
          unroll<Count>([&](int c) { add_product(sums[c][k], factors[c], factor); });
        });
      });
    }
  }
  unroll<Count, QUADS>([&](int c, int q) {
    const Vec* four = sums[c] + 4 * q;
    float* to = out + c * out_step + first + 4 * q;
    store(to, load<Quad>(to) + sum_lanes(four[0], four[1], four[2], four[3]));
  });
}

template <int Count, class A, class B>
FLAT void correlate_some(const A& given_a, const B& given_b, Index first, Extent extent, float* out,
                         Index out_step) {
  A a = given_a;
  const B b = given_b;
  a.data += a.offset(first), out += first * out_step;
  if constexpr (Count == 1) {  // a depthwise 3×3 filter is one block
    if (b.count == 9) return correlate_block<1, 9>(a, b, 0, extent, out, out_step);
  }
  for (Index k = 0; k < b.count; k += 4) correlate_block<Count, 4>(a, b, k, extent, out, out_step);
}

// out[c, k] += Σ a[c] × b[k], over every pixel and example. It also writes to the end of each row
// of `out`, up to the next multiple of four.
template <class A, class B>
INLINE void correlate(const A& a, const BlocksToCorrelate& blocks, const B& b, Extent extent,
                      float* out, Index out_step) {
  blocks.for_each(
      [&](Index first, auto size) { correlate_some<size>(a, b, first, extent, out, out_step); });
}

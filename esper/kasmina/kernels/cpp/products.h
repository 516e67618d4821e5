// The two loops that do nearly all the arithmetic: a 1×1 convolution, and its weights' gradient.
// Every other convolution is made of them. Both keep a block of sums in registers.
#pragma once

#include "simd.h"

// Weights with any strides. If there is a `step`, each pixel has a matrix of its own.
struct Matrix {
  const float* data;
  Index row_step, column_step, step = 0;

  Matrix transposed() const { return {data, column_step, row_step, step}; }
};

// Pixels that lie `step` vectors apart.
template <class V>
struct Run {
  V* data;
  Index channels, step;
};

// How many pixels a run has, how many vectors a channel has, and how far apart channels lie.
// The functions below also take a type in which the last two are constants, to save registers.
struct Extent {
  Index pixels, vectors, channel_step = vectors;
};

// Calls visit(size) with `size` as a constant, which is at most `Most`.
template <int Most, class Visit>
inline void with_constant(Index size, Visit visit) {
  if (size == Most) visit(Constant<Most>());
  else if constexpr (Most > 1) with_constant<Most - 1>(size, visit);
}

// Calls visit(first, size) for blocks of nearly equal sizes, since a small last one would stall.
template <int Most, class Visit>
inline void in_blocks(Index count, Visit visit) {
  const Index blocks = (count + Most - 1) / Most;
  Index small = Most;
  while (small * blocks > count) --small;
  for (Index block = 0, first = 0; block < blocks; ++block) {
    const Index size = small + (block < count - small * blocks);
    with_constant<Most>(size, [&](auto constant) { visit(first, constant); });
    first += size;
  }
}

enum class Write { REPLACE, ADD };

template <Write How, int Rows>
inline void multiply_block(Matrix weights, const Vec* in, Index depth, Index channel_step,
                           Vec* out) {
  Vec sums[Rows][PAIR];
  unroll<Rows, PAIR>([&](int r, int v) {
    sums[r][v] = weights.data[r * weights.row_step] * in[v];
    if (How == Write::ADD) sums[r][v] += out[r * channel_step + v];
  });
  while (--depth) {
    in += channel_step;
    weights.data += weights.column_step;
    unroll<Rows, PAIR>(
        [&](int r, int v) { sums[r][v] += weights.data[r * weights.row_step] * in[v]; });
  }
  unroll<Rows, PAIR>([&](int r, int v) { out[r * channel_step + v] = sums[r][v]; });
}

template <Write How, int Rows, class AnyExtent>
FLAT void multiply_rows(Matrix weights, Run<const Vec> in, Run<Vec> out, AnyExtent extent) {
  for (Index p = 0; p < extent.pixels; ++p) {
    for (Index v = 0; v < extent.vectors; v += PAIR) {
      multiply_block<How, Rows>(weights, in.data + v, in.channels, extent.channel_step,
                                out.data + v);
    }
    weights.data += weights.step;
    in.data += in.step;
    out.data += out.step;
  }
}

// In every pixel, out[o] = Σ weights[o, c] × in[c].
template <Write How, class AnyExtent>
FLAT void multiply(Matrix weights, Run<const Vec> in, Run<Vec> out, AnyExtent extent) {
  in_blocks<REGISTERS == 16 ? 6 : 8>(out.channels, [&](Index, auto rows) {
    multiply_rows<How, rows>(weights, in, out, extent);
    weights.data += rows * weights.row_step;
    out.data += rows * extent.channel_step;
  });
}

template <int Rows, int Columns, class AnyExtent>
inline void correlate_block(Run<const Vec> a, Run<const Vec> b, AnyExtent extent, float* out,
                            Index row_step) {
  Vec sums[Rows][4];
  unroll<Rows, 4>([&](int r, int c) { sums[r][c] = Vec{}; });
  const auto add_products = [&](const Vec* left, const Vec* right) {
    Vec rows[Rows];
    unroll<Rows>([&](int r) { rows[r] = in_register(left[r * extent.channel_step]); });
    unroll<Columns>([&](int c) {
      const Vec column = in_register(right[c * extent.channel_step]);
      unroll<Rows>([&](int r) { sums[r][c] += rows[r] * column; });
    });
  };
  for (Index p = 0; p < extent.pixels; ++p, a.data += a.step, b.data += b.step) {
    for (Index v = 0; v < extent.vectors; ++v) add_products(a.data + v, b.data + v);
  }
  unroll<Rows>([&](int r) {
    const Quad totals = sum_lanes(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
    float* row = out + r * row_step;
    if constexpr (Columns == 4) add_to(row, totals);
    else unroll<Columns>([&](int c) { row[c] += totals[c]; });
  });
}

// out[o, c] += Σ a[o] × b[c], over every pixel and example.
template <class AnyExtent>
FLAT void correlate(Run<const Vec> a, Run<const Vec> b, AnyExtent extent, float* out,
                    Index row_step) {
  in_blocks<4>(b.channels, [&](Index c, auto columns) {
    constexpr int COLUMNS = columns, MOST_ROWS = REGISTERS == 16 && COLUMNS == 4 ? 3 : 4;
    in_blocks<MOST_ROWS>(a.channels, [&](Index o, auto rows) {
      correlate_block<rows, COLUMNS>({a.data + o * extent.channel_step, rows, a.step},
                                     {b.data + c * extent.channel_step, COLUMNS, b.step}, extent,
                                     out + o * row_step + c, row_step);
    });
  });
}

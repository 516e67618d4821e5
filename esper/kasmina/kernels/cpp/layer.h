// What the layers have in common, and the ways to run them.
#pragma once

#include "maps.h"
#include "team.h"

// How a window slides along one axis.
struct Axis {
  Index taps, stride, padding, dilation;

  static Axis from(Index taps, Index stride, Index padding, Index dilation) {
    return {taps, stride, padding, dilation};
  }
};

enum Kind { CONVOLUTION, MAX_POOL, MEAN_POOL };  // in the order that Python numbers them

struct Layer {
  Kind kind;
  Index groups;
  Axis y, x;
  bool pools;  // a convolution may end in max pooling of 2×2

  static Layer from(Kind kind, Index groups, Axis y, Axis x, bool pools) {
    return {kind, groups, y, x, pools};
  }
};

// A convolution's weights and their gradient, either of which may be null. They are indexed by the
// channel that a pass writes, the one that it reads, and the tap.
struct Weights {
  float *values, *gradients;
  Index group_step, written_step, read_step, tap_step;

  Index at(Index group, Index written, Index read, Index tap) const {
    return group * group_step + written * written_step + read * read_step + tap * tap_step;
  }
};

// One pass of a layer. Forward, it reads the input and writes the output. Backward, it reads the
// output's gradient and writes the input's. So each share of the work writes pixels of its own, and
// nothing is scattered. The weights' gradient is the products of what a pass reads with its
// `partner`, which is the input in a backward pass, and the output's gradient in a forward one.
struct Pass {
  Team team;
  Layer layer;
  bool is_backward;
  const Reader& from;
  Shape out;              // of what it writes, and of the partner
  Writer* to;             // null if only the weights' gradient is needed
  const Reader* partner;  // null if no gradient is
  Weights weights;

  Index shares(Index items) const { return team.shares(items, from.shape.size + out.size); }
};

// Cuts the maps that a pass writes into rectangles, whose values fit in the cache.
struct Patches {
  Shape shape;
  Index height, width;
  Index rows = divided_up(shape.height, height), columns = divided_up(shape.width, width);
  Index count = rows * columns;  // in one block

  // Returns patches of about `pixels` pixels, and at least `least_height` high. Their sides are
  // multiples of the units. They are wide, since a row is contiguous in memory.
  static Patches of(const Pass& pass, Index pixels, Index least_height, Index unit_y,
                    Index unit_x) {
    const Shape& out = pass.out;
    const auto side = [](Index length, Index most, Index unit) {
      const Index units = divided_up(length, unit), most_units = std::max<Index>(most / unit, 1);
      return divided_up(units, divided_up(units, most_units)) * unit;
    };
    const Index for_each_thread = divided_up(pass.team.threads, out.blocks * pass.layer.groups);
    if (for_each_thread > 1) pixels = std::min(pixels, out.pixels / for_each_thread);
    const Index width = side(out.width, pixels / std::min(least_height, out.height), unit_x);
    return {out, side(out.height, pixels / width, unit_y), width};
  }

  Rect at(Index n) const {
    return shape.clipped({n / columns * height, n % columns * width, height, width});
  }
};

void pool(const Pass& pass);
void convolve_directly(const Pass& pass);
template <int Tile>
void convolve_by_winograd(const Pass& pass);  // 3×3 only, with fewer products

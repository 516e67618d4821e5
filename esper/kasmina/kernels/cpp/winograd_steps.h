// The transforms applied to maps and weights, and the memory that holds their results.
#pragma once

#include "tiles.h"
#include "winograd_transforms.h"

namespace winograd {

constexpr int POSITIONS = 16;
// Places whose gradients are summed in registers, to spread the cost of then summing the lanes.
constexpr int GROUP = 8;

// One channel of one place, transformed. Without the spare pair, a position's channels would lie
// a power of two apart, and compete for the same few lines of the cache.
struct Square {
  Vec at[POSITIONS + 1][PAIR];
};

struct Squares {  // an Extent
  Index pixels;
  static constexpr Index vectors = PAIR, channel_step = sizeof(Square) / sizeof(Vec);
};

// Transformed filters, or their gradients: (positions, outputs, inputs), padded likewise.
struct Filters {
  Index outputs, inputs, step = ((outputs * inputs + 15) / 16 | 1) * 16;
  Buffer<float> data = zeros<float>(POSITIONS * step);

  float* at(int position) const { return data + position * step; }

  // Calls visit(tap, i) for each filter: where it starts in the weights, and in a position.
  template <class Visit>
  void for_each(Visit visit) const {
    for (Index o = 0; o < outputs; ++o) {
      INDEPENDENT for (Index c = 0; c < inputs; ++c) visit(o * 9 * inputs + c, o * inputs + c);
    }
  }
};

FLAT inline Filters transform_filters(const Convolution& conv) {
  const Index inputs = conv.in.channels;
  Filters filters = {conv.outputs, inputs};
  filters.for_each([&](Index tap, Index i) {
    transform<Filter, 3>([&](int y, int x) { return conv.weights[tap + (3 * y + x) * inputs]; },
                         [&](int y, int x, float value) { filters.at(4 * y + x)[i] = value; });
  });
  return filters;
}

FLAT inline void add_filter_gradients(const Filters& d_filters, float* d_weights) {
  const Index inputs = d_filters.inputs;
  d_filters.for_each([&](Index tap, Index i) {
    transform<FilterGradient, 4>(
        [&](int y, int x) { return d_filters.at(4 * y + x)[i]; },
        [&](int y, int x, float value) { d_weights[tap + (3 * y + x) * inputs] += value; });
  });
}

FLAT inline void transform_patch(const Shape& in, const Vec* map, const Vec* zero, Place place,
                                 Square* out) {
  const Window<4, const Vec> patch(map, in, place, zero);
  for_each_in_pixel(in, place, [&](Index i, Index c, int v) {
    transform<Patch, 4>([&](int y, int x) { return patch.at[y][x][i]; },
                        [&](int y, int x, Vec value) { out[c].at[4 * y + x][v] = value; });
  });
}

FLAT inline void add_patch_gradient(const Shape& in, Vec* map, Vec* unused, Place place,
                                    const Square* from) {
  const Window<4, Vec> patch(map, in, place, unused);
  for_each_in_pixel(in, place, [&](Index i, Index c, int v) {
    transform<PatchGradient, 4>([&](int y, int x) { return from[c].at[4 * y + x][v]; },
                                [&](int y, int x, Vec value) { patch.at[y][x][i] += value; });
  });
}

FLAT inline void write_result(const Square* sums, Place place, const TileWriter& out) {
  out.write(place, [&](Index, Index o, int v) {
    Tile tile;
    transform<Result, 4>([&](int y, int x) { return sums[o].at[4 * y + x][v]; },
                         [&](int y, int x, Vec value) { tile.at[y][x] = value; });
    return tile;
  });
}

FLAT inline void read_result_gradient(const TileReader& d_out, Place place, Square* d_sums) {
  d_out.read(place, [&](Index, Index o, int v, const Tile& tile) {
    transform<ResultGradient, 2>(
        [&](int y, int x) { return tile.at[y][x]; },
        [&](int y, int x, Vec value) { d_sums[o].at[4 * y + x][v] = value; });
  });
}

// Calls visit(places, count) for up to GROUP places at a time.
template <class Visit>
void for_each_group(const Convolution& conv, Visit visit) {
  Place places[GROUP];
  Index count = 0;
  for (Index row = 0; row < conv.tile_rows; ++row) {
    conv.for_each_place(row, [&](Place place) {
      places[count++] = place;
      if (count == GROUP) visit(places, std::exchange(count, 0));
    });
  }
  if (count) visit(places, count);
}

}  // namespace winograd

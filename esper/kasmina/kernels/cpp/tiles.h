// A convolution works in tiles of 2×2 outputs, which are also the windows of max pooling. These
// classes take its tiles forward and supply their gradients, so what is pooled is never stored.
#pragma once

#include "maps.h"

struct Tile {
  Vec at[2][2];
};

// One tile, for the pair of vectors from the `v`th on.
struct Place {
  Index row, column, v;
};

// A convolution that pads its input to keep the size. Weights are (outputs, kernel, kernel,
// inputs).
struct Convolution {
  Shape in;
  Index outputs, kernel;
  bool pools;
  const float* weights;

  // Pooling drops an odd last row or column. Without it, they are half a tile.
  Index tile_rows = (in.height + !pools) / 2, tile_columns = (in.width + !pools) / 2;
  Shape out = {in.batch, outputs, pools ? tile_rows : in.height, pools ? tile_columns : in.width};
  Index weight_count = outputs * kernel * kernel * in.channels;

  template <class Visit>
  void for_each_place(Index row, Visit visit) const {
    for (Index column = 0; column < tile_columns; ++column) {
      for (Index v = 0; v < in.vectors; v += PAIR) visit(Place{row, column, v});
    }
  }
};

// Calls visit(i, c, v) for a place's vectors: where it is in a pixel, its channel, and 0 or 1.
template <class Visit>
inline void for_each_in_pixel(const Shape shape, Place place, Visit visit) {
  for (Index c = 0, i = place.v; c < shape.channels; ++c, i += shape.vectors) {
    unroll<PAIR>([&](int v) { visit(i + v, c, v); });
  }
}

// The Side × Side pixels around a tile. Those beyond the map's edge are all `outside`.
template <int Side, class V>
struct Window {
  V* at[Side][Side];

  Window(V* map, const Shape& shape, Place place, V* outside) {
    const Index top = 2 * place.row + 1 - Side / 2, left = 2 * place.column + 1 - Side / 2;
    const bool is_inside = shape.holds(top, left) && shape.holds(top + Side - 1, left + Side - 1);
    const auto pixel = [&](int y, int x) { return map + shape.at(top + y, left + x); };
    if (is_inside) unroll<Side, Side>([&](int y, int x) { at[y][x] = pixel(y, x); });
    else
      unroll<Side, Side>(
          [&](int y, int x) { at[y][x] = shape.holds(top + y, left + x) ? pixel(y, x) : outside; });
  }
};

class TileWriter {
 public:
  // `winners` notes which of a tile's four values was the largest, unless it is null.
  TileWriter(const Convolution& conv, Vec* out, Vec* winners)
      : shape_(conv.out), pools_(conv.pools), out_(out), winners_(winners), unused_(shape_.pixel) {}

  // Writes tile_at(i, c, v) for each of the place's vectors.
  template <class TileAt>
  void write(Place place, TileAt tile_at) const {
    const Index first = shape_.at(place.row, place.column);
    if (!pools_) {
      const Window<2, Vec> out(out_, shape_, place, unused_);
      for_each_in_pixel(shape_, place, [&](Index i, Index c, int v) {
        const Tile tile = tile_at(i, c, v);
        unroll<2, 2>([&](int y, int x) { out.at[y][x][i] = tile.at[y][x]; });
      });
    } else if (Vec* out = out_ + first; winners_) {
      Vec* winners = winners_ + first;
      for_each_in_pixel(shape_, place, [&](Index i, Index c, int v) {
        out[i] = largest(tile_at(i, c, v), winners[i]);
      });
    } else {
      Vec unused;
      for_each_in_pixel(shape_, place, [&](Index i, Index c, int v) {
        out[i] = largest(tile_at(i, c, v), unused);
      });
    }
  }

 private:
  // As in PyTorch, a NaN wins, and so does the first of equals.
  static Vec largest(const Tile& tile, Vec& winner) {
    Vec best = tile.at[0][0], place = {};
    unroll<3>([&](int n) {
      const Vec value = tile.at[(n + 1) / 2][(n + 1) % 2];
      const Mask wins = (value > best) | (value != value);
      best = wins ? value : best;
      place = wins ? splat(n + 1) : place;
    });
    winner = place;
    return best;
  }

  Shape shape_;
  bool pools_;
  Vec *out_, *winners_;
  Buffer<Vec> unused_;
};

class TileReader {
 public:
  TileReader(const Convolution& conv, const Vec* gradient, const Vec* winners)
      : shape_(conv.out), gradient_(gradient), winners_(winners), zero_(zeros<Vec>(shape_.pixel)) {}

  // Calls take(i, c, v, tile) with the gradient for each of the place's vectors.
  template <class Take>
  void read(Place place, Take take) const {
    const Index first = shape_.at(place.row, place.column);
    Tile tile;
    if (winners_) {
      const Vec *gradient = gradient_ + first, *winners = winners_ + first;
      for_each_in_pixel(shape_, place, [&](Index i, Index c, int v) {
        unroll<2, 2>([&](int y, int x) {
          tile.at[y][x] = winners[i] == splat(2 * y + x) ? gradient[i] : Vec{};
        });
        take(i, c, v, tile);
      });
    } else {
      const Window<2, const Vec> gradient(gradient_, shape_, place, zero_);
      for_each_in_pixel(shape_, place, [&](Index i, Index c, int v) {
        unroll<2, 2>([&](int y, int x) { tile.at[y][x] = gradient.at[y][x][i]; });
        take(i, c, v, tile);
      });
    }
  }

 private:
  Shape shape_;
  const Vec *gradient_, *winners_;
  Buffer<Vec> zero_;
};

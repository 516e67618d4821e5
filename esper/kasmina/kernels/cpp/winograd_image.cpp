// The backward pass of a first layer, whose input is an image. With so few channels, storing the
// transformed gradients would take longer than the products, so they are made in registers.

#include "convolution.h"
#include "products.h"
#include "winograd_steps.h"

namespace winograd {
namespace {

struct GroupOfTiles {  // of one output channel
  Tile at[GROUP][PAIR];
};

FLAT void read_tiles(const TileReader& d_out, Place place, GroupOfTiles* tiles, Index n) {
  d_out.read(place, [&](Index, Index o, int v, const Tile& tile) {
    unroll<2, 2>([&](int y, int x) { tiles[o].at[n][v].at[y][x] = tile.at[y][x]; });
  });
}

// Row `y` of a tile's transformed gradient.
inline Line<Vec, 4> transformed_row(const Tile& tile, int y) {
  const auto column = [&](int x) { return ResultGradient()(tile.at[0][x], tile.at[1][x]); };
  return ResultGradient()(in_register(column(0).at[y]), in_register(column(1).at[y]));
}

template <int Inputs>
FLAT void correlate_tiles(const GroupOfTiles& tiles, const Square* patches, Index count,
                          const Filters& d_filters, Index o) {
  unroll<4>([&](int y) {
    Vec sums[Inputs][4];
    unroll<Inputs, 4>([&](int c, int x) { sums[c][x] = Vec{}; });
    for (Index n = 0; n < count; ++n) {
      for (int v = 0; v < PAIR; ++v) {
        const Line<Vec, 4> row = transformed_row(tiles.at[n][v], y);
        unroll<4, Inputs>([&](int x, int c) {
          sums[c][x] += row.at[x] * patches[n * Inputs + c].at[4 * y + x][v];
        });
      }
    }
    unroll<Inputs>([&](int c) {
      const Quad totals = sum_lanes(sums[c][0], sums[c][1], sums[c][2], sums[c][3]);
      unroll<4>([&](int x) { d_filters.at(4 * y + x)[o * Inputs + c] += totals[x]; });
    });
  });
}

}  // namespace

void backward_from_image(const Convolution& conv, const Vec* x, const TileReader& d_out,
                         float* d_weights) {
  const Index inputs = conv.in.channels, outputs = conv.outputs;
  const Filters d_filters = {outputs, inputs};
  const Buffer<Square> patches(GROUP * inputs);
  const Buffer<GroupOfTiles> tiles(outputs);
  const Buffer<Vec> zero = zeros<Vec>(conv.in.pixel);

  for_each_group(conv, [&](const Place* places, Index count) {
    for (Index n = 0; n < count; ++n) {
      transform_patch(conv.in, x, zero, places[n], patches + n * inputs);
      read_tiles(d_out, places[n], tiles, n);
    }
    with_constant<IMAGE_CHANNELS>(inputs, [&](auto few) {
      for (Index o = 0; o < outputs; ++o)
        correlate_tiles<few>(tiles[o], patches, count, d_filters, o);
    });
  });
  add_filter_gradients(d_filters, d_weights);
}

}  // namespace winograd

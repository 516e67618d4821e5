// Convolution by its definition, a row of tiles at a time. Taps on the padding are skipped.

#include "convolution.h"
#include "products.h"

namespace direct {
namespace {

// Neighbouring outputs that see the same taps of one row of the kernel. Those taps and their
// channels are contiguous in both the input and the weights, so they act as one 1×1 convolution.
struct Stretch {
  Index out, in, weight;  // where it starts: in the row of tiles, the input and a filter
  Index depth;            // taps × channels
  Extent extent;
};

Shape row_of_tiles(const Convolution& conv) {
  return {conv.in.batch, conv.outputs, 2, 2 * conv.tile_columns};
}

template <class Visit>
void for_each_stretch(const Convolution& conv, Index tile_row, Visit visit) {
  const Shape in = conv.in, rows = row_of_tiles(conv);
  const Index pad = conv.kernel / 2, width = rows.width < in.width ? rows.width : in.width;
  for (Index y = 2 * tile_row; y < 2 * tile_row + 2 && y < in.height; ++y) {
    for (Index x = 0, count; x < width; x += count) {
      const Index left = x < pad ? pad - x : 0;  // taps that are cut off
      const Index right = x + pad >= in.width ? x + pad + 1 - in.width : 0;
      count = left || right ? 1 : (in.width - pad < width ? in.width - pad : width) - x;
      for (Index tap_row = 0; tap_row < conv.kernel; ++tap_row) {
        if (!in.holds(y + tap_row - pad, x)) continue;
        visit(Stretch{rows.at(y % 2, x),
                      in.at(y + tap_row - pad, x + left - pad),
                      (tap_row * conv.kernel + left) * in.channels,
                      (conv.kernel - left - right) * in.channels,
                      {count, in.vectors}});
      }
    }
  }
}

FLAT void write_tile(const Shape& rows, const Vec* sums, Place place, const TileWriter& out) {
  const Window<2, const Vec> from(sums, rows, {0, place.column, place.v}, nullptr);
  out.write(place, [&](Index i, Index, int) {
    Tile tile;
    unroll<2, 2>([&](int y, int x) { tile.at[y][x] = from.at[y][x][i]; });
    return tile;
  });
}

FLAT void read_tile(const TileReader& d_out, Place place, const Shape& rows, Vec* d_sums) {
  const Window<2, Vec> to(d_sums, rows, {0, place.column, place.v}, nullptr);
  d_out.read(place, [&](Index i, Index, int, const Tile& tile) {
    unroll<2, 2>([&](int y, int x) { to.at[y][x][i] = tile.at[y][x]; });
  });
}

}  // namespace

void forward(const Convolution& conv, const Vec* x, const TileWriter& out) {
  const Shape rows = row_of_tiles(conv);
  const Index filter = conv.weight_count / conv.outputs;
  const Buffer<Vec> sums(rows.size);
  for (Index row = 0; row < conv.tile_rows; ++row) {
    clear<Vec>(sums, rows.size);
    for_each_stretch(conv, row, [&](Stretch s) {
      multiply<Write::ADD>({conv.weights + s.weight, filter, 1}, {x + s.in, s.depth, conv.in.pixel},
                           {sums + s.out, conv.outputs, rows.pixel}, s.extent);
    });
    conv.for_each_place(row, [&](Place place) { write_tile(rows, sums, place, out); });
  }
}

void backward(const Convolution& conv, const Vec* x, const TileReader& d_out, Vec* d_x,
              float* d_weights) {
  const Shape rows = row_of_tiles(conv);
  const Index filter = conv.weight_count / conv.outputs;
  const Buffer<Vec> d_sums(rows.size);
  for (Index row = 0; row < conv.tile_rows; ++row) {
    conv.for_each_place(row, [&](Place place) { read_tile(d_out, place, rows, d_sums); });
    for_each_stretch(conv, row, [&](Stretch s) {
      const Run<const Vec> gradient = {d_sums + s.out, conv.outputs, rows.pixel};
      if (d_weights) {
        correlate(gradient, {x + s.in, s.depth, conv.in.pixel}, s.extent, d_weights + s.weight,
                  filter);
      }
      if (d_x) {
        multiply<Write::ADD>(Matrix{conv.weights + s.weight, filter, 1}.transposed(), gradient,
                             {d_x + s.in, s.depth, conv.in.pixel}, s.extent);
      }
    });
  }
}

}  // namespace direct

// A 3×3 convolution: transform the patches, multiply at each position, transform back. The backward
// pass is the same with the filters flipped, so it shares its patches with the weights' gradient.

#include "layer.h"
#include "products.h"
#include "winograd_transforms.h"

namespace winograd {

template <int Tile>
class Convolution {
  using With = Transforms<Tile>;
  static constexpr int SIDE = Tile + 2, POSITIONS = SIDE * SIDE;
  // One channel of a transformed tile has a spare position, so that channels lie an odd number of
  // cache lines apart.
  static constexpr int SQUARE = (POSITIONS + 1) * PARTS;
  using Squares = Grid<Evenly<Constant<SQUARE>>>;  // of one position, in a row of tiles

 public:
  explicit Convolution(const Pass& pass) : pass_(pass) {}

  // Each share transforms the filters and its gradients itself. That is quicker than fetching them,
  // four times their size, from another core's cache.
  void run() const {
    pass_.team.run(shares_, items_, [&](Index share, Index item) {
      if (item == Team::first_item(share, shares_, items_)) {
        if (pass_.to) transform_filters(share);
        if (learns_) std::memset(d_filters(share), 0, POSITIONS * d_filter_step_ * sizeof(float));
      }
      run_patch(share, item / patches_.count, patches_.at(item % patches_.count));
      if (learns_ && item + 1 == Team::first_item(share + 1, shares_, items_)) {
        transform_gradients(share);
      }
    });
    if (learns_) pass_.team.run(shares_, writes_, [&](Index, Index o) { sum_gradients(o); });
  }

 private:
  Patches choose_patches() const {
    constexpr Index CACHED = 6144;  // lines of the cache, each a position of one channel
    const Index channels = reads_ + writes_;
    // Enough vectors of each position to spread the cost of summing the lanes.
    const Index fewest = (learns_ && channels <= 64 ? 16 : 8) / PARTS;
    const Index tiles = std::max(CACHED / (POSITIONS * channels), fewest);
    return Patches::of(pass_, tiles * Tile * Tile, Tile, Tile, Tile);
  }

  Index weight_at(Index written, Index read, int y, int x) const {
    return pass_.weights.at(0, written, read, pass_.is_backward ? 8 - 3 * y - x : 3 * y + x);
  }

  float* filters(Index share) const {
    return reinterpret_cast<float*>(memory_[share] + memory_size_);
  }
  float* d_filters(Index share) const { return filters(share) + POSITIONS * filter_step_; }

  FLAT void transform_filters(Index share) const {
    for (Index c = 0; c < reads_; ++c) {
      for (Index first = 0; first < writes_; first += LANES) {
        Vec taps[3][3] = {};
        for (Index o = first; o < std::min(first + LANES, writes_); ++o) {
          unroll<3, 3>([&](int y, int x) {
            taps[y][x][o - first] = pass_.weights.values[weight_at(o, c, y, x)];
          });
        }
        float* to = filters(share) + c * filter_row_ + first;
        transform<With::filter, 3>(
            [&](int y, int x) { return taps[y][x]; },
            [&](int y, int x, Vec value) { store(to + (y * SIDE + x) * filter_step_, value); });
      }
    }
  }

  // Leaves the gradients of the nine taps in place of the first nine positions.
  FLAT void transform_gradients(Index share) const {
    const Index step = d_filter_step_;
    for (float *at = d_filters(share), *end = at + writes_ * d_filter_row_; at < end; at += LANES) {
      transform<With::filter_gradient, SIDE>(
          [&](int y, int x) { return load<Vec>(at + (y * SIDE + x) * step); },
          [&](int y, int x, Vec value) { store(at + (3 * y + x) * step, value); });
    }
  }

  FLAT void sum_gradients(Index o) const {
    for (Index first = 0; first < reads_; first += LANES) {
      Vec taps[9] = {};
      for (Index share = 0; share < shares_; ++share) {
        const float* from = d_filters(share) + o * d_filter_row_ + first;
        unroll<9>([&](int tap) { taps[tap] += load<Vec>(from + tap * d_filter_step_); });
      }
      for (Index c = first; c < std::min(first + LANES, reads_); ++c) {
        unroll<3, 3>([&](int y, int x) {
          pass_.weights.gradients[weight_at(o, c, y, x)] = taps[3 * y + x][c - first];
        });
      }
    }
  }

  // Calls visit(corner, square) for each part of each tile of one channel.
  template <class V, class Visit>
  void for_each_tile(Rows<V> rows, Extent tiles, Vec* square, Visit visit) const {
    const Index step = tile_step_;
    for (Index y = 0; y < tiles.rows; ++y) {
      for (Index x = 0; x < tiles.pixels; ++x, square += step) {
#pragma GCC unroll 1
        for (int part = 0; part < PARTS; ++part) {
          visit(rows.at(y * Tile, x * Tile) + part, square + part);
        }
      }
    }
  }

  template <auto Along, int Side>
  FLAT void transform_tiles(Rows<const Vec> rows, Extent tiles, Vec* squares) const {
    for_each_tile(rows, tiles, squares, [&](const Vec* from, Vec* to) {
      transform<Along, Side>([&](int y, int x) { return from[y * rows.pitch + x * PARTS]; },
                             [&](int y, int x, Vec value) { to[(y * SIDE + x) * PARTS] = value; });
    });
  }

  FLAT void transform_back(Vec* squares, Extent tiles, Rows<Vec> rows) const {
    for_each_tile(rows, tiles, squares, [&](Vec* to, const Vec* from) {
      transform<With::result, SIDE>(
          [&](int y, int x) { return from[(y * SIDE + x) * PARTS]; },
          [&](int y, int x, Vec value) { to[y * rows.pitch + x * PARTS] = value; });
    });
  }

  void run_patch(Index share, Index block, Rect rect) const {
    const Extent tiles = {divided_up(rect.height, Tile), divided_up(rect.width, Tile)};
    const Rect whole = {rect.top, rect.left, tiles.rows * Tile, tiles.pixels * Tile};
    const auto padding = [&](Axis axis) {
      return pass_.is_backward ? 2 - axis.padding : axis.padding;
    };
    const Rect seen = {rect.top - padding(pass_.layer.y), rect.left - padding(pass_.layer.x),
                       whole.height + 2, whole.width + 2};
    Vec *spare = memory_[share], *read = spare + spare_size_;
    Vec* own = read + reads_ * SQUARE;

    for (Index c = 0; c < reads_; ++c) {
      pass_.from.read({block, c, seen}, {spare, seen.width * PARTS});
      transform_tiles<With::patch, SIDE>({spare, seen.width * PARTS}, tiles, read + c * SQUARE);
    }
    const Rows<Vec> rows = {spare, whole.width * PARTS};
    for (Index c = 0; learns_ && c < writes_; ++c) {
      pass_.partner->read({block, c, whole}, rows);
      transform_tiles<With::tile, Tile>(rows, tiles, own + c * SQUARE);
    }
    const Extent extent = {1, tiles.rows * tiles.pixels};
    Squares patches = {read, 0, tile_step_, reads_}, results = {own, 0, tile_step_, writes_};
    for (int p = 0; p < POSITIONS; ++p, patches.data += PARTS, results.data += PARTS) {
      if (learns_) {
        correlate(results, to_correlate_, patches, extent, d_filters(share) + p * d_filter_step_,
                  d_filter_row_);
      }
      if (pass_.to) {  // this overwrites the partner, which is no longer needed
        multiply(filters(share) + p * filter_step_, filter_row_, patches, results, to_multiply_,
                 extent);
      }
    }
    for (Index c = 0; pass_.to && c < writes_; ++c) {
      transform_back(own + c * SQUARE, tiles, rows);
      pass_.to->write(share, {block, c, rect}, rows);
    }
  }

  const Pass& pass_;
  const bool learns_ = pass_.weights.gradients;
  const Index reads_ = pass_.from.shape.channels, writes_ = pass_.out.channels;
  const Patches patches_ = choose_patches();
  const Index items_ = pass_.out.blocks * patches_.count, shares_ = pass_.shares(items_);

  // Each share holds one channel of a patch, and every channel of its transformed tiles.
  const Index tiles_ = patches_.height * patches_.width / (Tile * Tile);
  const Index spare_size_ = (patches_.height + 2) * (patches_.width + 2) * PARTS;
  const Index tile_step_ = (std::max(reads_ + writes_, rounded_up(reads_, 4)) | 1) * SQUARE;
  const Index memory_size_ = spare_size_ + tiles_ * tile_step_;
  const BlocksToMultiply to_multiply_{writes_};
  const BlocksToCorrelate to_correlate_{writes_};

  // It also holds the filters as (positions, reads, writes), and their gradients as (positions,
  // writes, reads).
  const Index filter_row_ = weights_row(rounded_up(writes_, LANES));
  const Index d_filter_row_ = rounded_up(reads_, LANES);
  const Index filter_step_ = reads_ * filter_row_ + BLOCK;
  const Index d_filter_step_ = writes_ * d_filter_row_ + BLOCK;
  const Index floats_ = POSITIONS * (filter_step_ + learns_ * d_filter_step_);
  const Scratch memory_{shares_, memory_size_ + floats_ / LANES};
};

}  // namespace winograd

template <int Tile>
void convolve_by_winograd(const Pass& pass) {
  winograd::Convolution<Tile>(pass).run();
}
template void convolve_by_winograd<2>(const Pass&);
template void convolve_by_winograd<4>(const Pass&);

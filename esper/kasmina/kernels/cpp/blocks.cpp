// Moves feature maps between PyTorch's layouts, in which an example is contiguous, and blocks.

#include "export.h"
#include "maps.h"
#include "team.h"

namespace {

constexpr Index PIECE = 128;  // the values of each example that are moved together

// A piece of a block's examples. It is copied here in one go, since the examples themselves often
// lie a power of two apart, and would compete for the same lines of the cache.
struct Piece {
  Index count;
  float* rows[BLOCK];   // where it lies in each example. Spare lanes have the last one's.
  float* lanes[PIECE];  // where each value lies in the block
  float copy[BLOCK][PIECE];

  // Transposes the values from `copy` to `lanes`, or else the other way.
  template <bool ToLanes>
  void transpose() {
    Index i = 0;
    for (; i + 4 <= count; i += 4) {
      float* const four[] = {lanes[i], lanes[i + 1], lanes[i + 2], lanes[i + 3]};
      unroll<BLOCK / 4>([&](int q) {
        const auto place = [&](bool in_lanes, int n) {
          return in_lanes ? four[n] + 4 * q : copy[4 * q + n] + i;
        };
        Quad square[4];
        unroll<4>([&](int n) { square[n] = load<Quad>(place(!ToLanes, n)); });
        unroll<2>([&](int) {  // taking alternate lanes twice swaps the rows and the columns
          const auto [a, b, c, d] = square;
          square[0] = alternate<0>(a, b), square[1] = alternate<0>(c, d);
          square[2] = alternate<1>(a, b), square[3] = alternate<1>(c, d);
        });
        unroll<4>([&](int n) { store(place(ToLanes, n), square[n]); });
      });
    }
    for (; i < count; ++i) {
      for (int lane = 0; lane < BLOCK; ++lane) {
        ToLanes ? lanes[i][lane] = copy[lane][i] : copy[lane][i] = lanes[i][lane];
      }
    }
  }
};

// Calls move(piece, examples) for each piece, with the number of examples that its block has.
template <class Move>
void for_each_piece(Shape shape, bool channels_last, Team team, float* examples, float* blocks,
                    Move move) {
  const Index size = shape.channels * shape.pixels, pieces = divided_up(size, PIECE);
  const Index inner = channels_last ? shape.channels : 1, outer = size / inner;
  const Index items = shape.blocks * pieces;
  team.run(team.shares(items, shape.size), items, [&](Index, Index item) {
    const Index block = item / pieces, first = item % pieces * PIECE;
    Piece piece;
    piece.count = std::min(PIECE, size - first);
    for (Index lane = 0; lane < BLOCK; ++lane) {
      piece.rows[lane] = examples + std::min(block * BLOCK + lane, shape.batch - 1) * size + first;
    }
    for (Index i = 0, channel = first % inner, pixel = first / inner; i < piece.count; ++i) {
      piece.lanes[i] = blocks + (block * size + channel * outer + pixel) * BLOCK;
      if (++channel == inner) channel = 0, ++pixel;
    }
    move(piece, std::min<Index>(shape.batch - block * BLOCK, BLOCK));
  });
}

void copy_values(float* to, const float* from, Index count) {
  if (count < PIECE) std::memcpy(to, from, count * sizeof(float));
  else unroll<PIECE / LANES>([&](int n) { store(to + n * LANES, load<Vec>(from + n * LANES)); });
}

}  // namespace

// Spare lanes get zeros if `is_gradient`, or else the last example.
static void to_blocks(Shape shape, bool channels_last, bool is_gradient, Team team, float* examples,
                      float* blocks) {
  for_each_piece(shape, channels_last, team, examples, blocks, [=](Piece& piece, Index real) {
    for (Index lane = 0; lane < BLOCK; ++lane) {
      if (is_gradient && lane >= real) std::fill_n(piece.copy[lane], PIECE, 0);
      else copy_values(piece.copy[lane], piece.rows[lane], piece.count);
    }
    piece.transpose<true>();
  });
}
EXPORT(to_blocks)

static void from_blocks(Shape shape, bool channels_last, Team team, float* blocks,
                        float* examples) {
  for_each_piece(shape, channels_last, team, examples, blocks, [](Piece& piece, Index real) {
    piece.transpose<false>();
    for (Index lane = 0; lane < real; ++lane) {
      copy_values(piece.rows[lane], piece.copy[lane], piece.count);
    }
  });
}
EXPORT(from_blocks)

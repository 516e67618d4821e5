// Max pooling of 2×2 as part of the convolution before it, whose whole output is then never stored.
#pragma once

#include "maps.h"
#include "team.h"

// As in PyTorch, a NaN wins, and so does the first of equals.
INLINE Mask beats(Vec value, Vec best) { return (value > best) | (value != value); }

// Pools the areas that it takes, whose sides are even, and hands them on to the writer of `z`.
class PoolingWriter : public Writer {
 public:
  // `winners` notes which of each four values was the largest, unless it is null.
  PoolingWriter(Shape pooled, Vec* z, Mask* winners, Writer& next)
      : pooled_(pooled), z_(z), winners_(winners), next_(next) {}

  FLAT void write(Index share, const Area& area, Rows<const Vec> from) override {
    const auto [top, left, height, width] = area.rect;
    const Area small = {area.block, area.channel, {top / 2, left / 2, height / 2, width / 2}};
    const auto pool = [&, z = z_, winners = winners_](auto keeps_winners) {
      for_each(pooled_, small, from.pitch, [=](Index i, Index j, int part) {
        const Vec* first = from.data + 2 * (j - part) + part;
        Vec best = *first;
        Mask winner = {};
        unroll<3>([&](int n) {
          const Vec value = first[(n + 1) / 2 * from.pitch + (n + 1) % 2 * PARTS];
          const Mask wins = beats(value, best);
          best = wins ? value : best, winner = wins ? Mask{} + (n + 1) : winner;
        });
        z[i] = best;
        if (keeps_winners) winners[i] = winner;
      });
    };
    winners_ ? pool(std::true_type()) : pool(std::false_type());
    next_.write(share, small, {z_ + small.start_in(pooled_), pooled_.row});
  }

 private:
  Shape pooled_;
  Vec* z_;
  Mask* winners_;
  Writer& next_;
};

// Supplies the gradient from before the pooling, which is zero but for the winners.
class UnpoolingReader : public Reader {
 public:
  UnpoolingReader(Shape shape, const Reader& pooled, const Mask* winners, Team team)
      : Reader(shape), pooled_(pooled.shape), winners_(winners), gradient_(pooled_.size) {
    const Index items = pooled_.blocks * pooled_.channels;
    team.run(team.shares(items, pooled_.size), items, [&](Index, Index item) {
      const Area area = {item / pooled_.channels, item % pooled_.channels, pooled_.whole()};
      pooled.read(area, {gradient_ + area.start_in(pooled_), pooled_.row});
    });
  }

 private:
  const Vec* stored() const override { return nullptr; }

  FLAT void read_inside(const Area& area, Rows<Vec> to) const override {
    const auto [top, left, height, width] = area.rect;
    for (Index y = top; y < top + height; ++y) {
      const Index row = Area{area.block, area.channel, {y / 2, 0}}.start_in(pooled_);
      const Vec* gradient = gradient_ + row;
      const Mask *winners = winners_ + row, first = Mask{} + std::int32_t(y % 2 * 2);
      Vec* out = to.at(y - top, 0);
      const auto put = [&](Index x, int side) {
        unroll<PARTS>([&](int part) {
          *out++ = only(winners[x * PARTS + part] == first + side, gradient[x * PARTS + part]);
        });
      };
      const Index end = left + width;
      if (left % 2) put(left / 2, 1);
      for (Index x = (left + 1) / 2; x < end / 2; ++x) put(x, 0), put(x, 1);
      if (end % 2) put(end / 2, 0);
    }
  }

  Shape pooled_;
  const Mask* winners_;
  Buffer<Vec> gradient_;
};

// Group norm. Each example has statistics of its own, and so has each lane.

#include <cmath>

#include "export.h"
#include "maps.h"
#include "team.h"

namespace {

// One group of channels in one block.
struct Group {
  Index channels, plane, first_channel, start;

  Group(const Shape& shape, Index groups, Index item)
      : channels(shape.channels / groups),
        plane(shape.plane),
        first_channel(item % groups * channels),
        start(item * channels * plane) {}

  // Calls visit(i, part) for each vector of one of its channels.
  template <class Visit>
  void for_each(Index c, Visit visit) const {
    for (Index i = start + c * plane, end = i + plane; i < end; i += PARTS) {
      unroll<PARTS>([&](int part) { visit(i + part, part); });
    }
  }

  // Writes each example's mean of term(i, part).
  template <class Term>
  void average(Vec* means, Term term) const {
    Vec totals[PARTS] = {};
    for (Index c = 0; c < channels; ++c) {
      Vec sums[PARTS] = {};
      for_each(c, [&](Index i, int part) { sums[part] += term(i, part); });
      unroll<PARTS>([&](int part) { totals[part] += sums[part]; });
    }
    unroll<PARTS>([&](int part) { means[part] = totals[part] / float(channels * plane / PARTS); });
  }
};

struct Statistics {
  Vec mean[PARTS], inverse_deviation[PARTS];

  Vec normed(Vec x, int part) const { return (x - mean[part]) * inverse_deviation[part]; }
};

}  // namespace

// `kept` is (blocks, groups).
static void group_norm(Shape shape, Index groups, float epsilon, Team team, const Vec* x,
                       const float* scale, const float* shift, Vec* y, Statistics* kept) {
  const Index items = shape.blocks * groups;
  team.run(team.shares(items, shape.size), items, [&](Index, Index item) {
    const Group group(shape, groups, item);
    Statistics own;
    Vec variance[PARTS];
    group.average(own.mean, [=](Index i, int) { return x[i]; });
    group.average(variance, [=](Index i, int part) {
      return (x[i] - own.mean[part]) * (x[i] - own.mean[part]);
    });
    unroll<PARTS, LANES>([&](int part, int lane) {
      own.inverse_deviation[part][lane] = 1 / std::sqrt(variance[part][lane] + epsilon);
    });
    for (Index c = 0; c < group.channels; ++c) {
      const float gain = scale[group.first_channel + c], offset = shift[group.first_channel + c];
      group.for_each(c, [=](Index i, int part) { y[i] = own.normed(x[i], part) * gain + offset; });
    }
    kept[item] = own;
  });
}
EXPORT(group_norm)

static void group_norm_backward(Shape shape, Index groups, Team team, const Vec* d_y, const Vec* x,
                                const float* scale, const Statistics* kept, Vec* d_x,
                                float* d_scale, float* d_shift) {
  const Index items = shape.blocks * groups;
  const Buffer<Quad> by_block(shape.blocks * shape.channels);  // the shift's and the scale's
  team.run(team.shares(items, shape.size), items, [&](Index, Index item) {
    const Group group(shape, groups, item);
    const Statistics own = kept[item];
    const float* gains = scale + group.first_channel;
    const float share = 1.f / (group.channels * shape.pixels);
    Vec offset[PARTS] = {}, slope[PARTS] = {};
    for (Index c = 0; c < group.channels; ++c) {
      Vec total[PARTS] = {}, moment[PARTS] = {};
      group.for_each(c, [&](Index i, int part) {
        total[part] += d_y[i], moment[part] += d_y[i] * own.normed(x[i], part);
      });
      Quad sums = {};
      unroll<PARTS>([&](int part) {
        offset[part] += share * gains[c] * total[part];
        slope[part] += share * gains[c] * moment[part];
        sums += sum_lanes(total[part], moment[part], Vec{}, Vec{});
      });
      by_block[item * group.channels + c] = sums;
    }
    for (Index c = 0; c < group.channels; ++c) {
      group.for_each(c, [=, gain = gains[c]](Index i, int part) {
        const Vec centred = d_y[i] * gain - offset[part] - own.normed(x[i], part) * slope[part];
        d_x[i] = centred * own.inverse_deviation[part];
      });
    }
  });
  for (Index c = 0; c < shape.channels; ++c) {
    Quad sums = {};
    for (Index block = 0; block < shape.blocks; ++block)
      sums += by_block[block * shape.channels + c];
    d_shift[c] = sums[0], d_scale[c] = sums[1];
  }
}
EXPORT(group_norm_backward)

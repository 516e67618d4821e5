// A layer's output, with the mean and the variance of each channel, which a batch norm may need.
#pragma once

#include "maps.h"

// The tensors of a result, or their gradients. The statistics are null if nobody needs them.
struct Outputs {
  Vec* z;
  float *mean, *variance;

  static Outputs from(Vec* z, float* mean, float* variance) { return {z, mean, variance}; }
};

// Stores a layer's output with any bias added, and measures it on the way.
class Result : public Writer {
 public:
  Result(Shape shape, Outputs outputs, const float* bias, Index shares)
      : shape_(shape),
        outputs_(outputs),
        bias_(bias),
        shares_(shares),
        sums_(zeros<Sums>(shares * shape.channels)) {}

  FLAT void write(Index share, const Area& area, Rows<const Vec> from) override {
    Vec* z = outputs_.z;
    const Vec bias = splat(bias_ ? bias_[area.channel] : 0);
    if (!outputs_.mean) {
      const auto copy = [=](Index i, Index j, int) { z[i] = from.data[j] + bias; };
      return for_each(shape_, area, from.pitch, copy, z);
    }
    Sums& sums = sums_[share * shape_.channels + area.channel];
    if (!sums.count) sums.pivot = (*from.at(area.rect.height / 2, area.rect.width / 2))[0];
    const Vec pivot = splat(sums.pivot);
    Vec total[PARTS] = {}, squares[PARTS] = {};
    const auto measure = [&, from](Index i, Index j, int part) {
      const Vec value = from.data[j], centred = value - pivot;
      z[i] = value + bias;
      total[part] += centred;
      squares[part] += centred * centred;
    };
    for_each(shape_, area, from.pitch, measure, z);
    unroll<PARTS>([&](int part) {
      const Mask examples = shape_.examples_in(area.block, part);
      sums.total += only(examples, total[part]);
      sums.squares += only(examples, squares[part]);
    });
    const Index examples = std::min<Index>(shape_.batch - area.block * BLOCK, BLOCK);
    sums.count += examples * area.rect.height * area.rect.width;
  }

  // Writes the mean and the biased variance, once every area has been written.
  void finish() const {
    const Index channels = shape_.channels, count = shape_.batch * shape_.pixels;
    for (Index c = 0; outputs_.mean && c < channels; ++c) {
      double total = 0, squares = 0;
      for (Index i = c; i < shares_ * channels; i += channels) {
        const double pivot = sums_[i].pivot, own = sum_lanes(sums_[i].total);
        total += own + sums_[i].count * pivot;
        squares += sum_lanes(sums_[i].squares) + pivot * (2 * own + sums_[i].count * pivot);
      }
      const double mean = total / count;
      outputs_.mean[c] = mean + (bias_ ? bias_[c] : 0);
      outputs_.variance[c] = std::max(squares / count - mean * mean, 0.0);
    }
  }

 private:
  // Sums are taken around one of the values, so that a large mean cancels no digits.
  struct Sums {
    Vec total, squares;
    float pivot;
    Index count;
  };
  Shape shape_;
  Outputs outputs_;
  const float* bias_;
  Index shares_;
  Buffer<Sums> sums_;
};

// Supplies the whole gradient of a layer's output: its own, and what comes through its statistics.
class ResultGradient : public Reader {
 public:
  ResultGradient(Shape shape, Outputs outputs, Outputs gradients)
      : Reader(shape), outputs_(outputs), gradients_(gradients) {}

 private:
  const Vec* stored() const override { return gradients_.mean ? nullptr : gradients_.z; }

  FLAT void read_inside(const Area& area, Rows<Vec> to) const override {
    const Vec *z = outputs_.z, *d_z = gradients_.z;
    if (stored()) {
      const auto copy = [=](Index i, Index j, int) { to.data[j] = d_z[i]; };
      return for_each(shape, area, to.pitch, copy, d_z);
    }
    const Index c = area.channel;
    const float count = shape.batch * shape.pixels, slope = 2 * gradients_.variance[c] / count;
    const float offset = gradients_.mean[c] / count - slope * outputs_.mean[c];
    Vec slopes[PARTS], offsets[PARTS];
    unroll<PARTS>([&](int part) {
      const Mask examples = shape.examples_in(area.block, part);
      slopes[part] = only(examples, splat(slope)), offsets[part] = only(examples, splat(offset));
    });
    const auto compute = [=](Index i, Index j, int part) {
      to.data[j] = d_z[i] + (z[i] * slopes[part] + offsets[part]);
    };
    for_each(shape, area, to.pitch, compute, z, d_z);
  }

  Outputs outputs_, gradients_;
};

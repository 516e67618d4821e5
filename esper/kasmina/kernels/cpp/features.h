// A layer's input, which is activation(norm(z) + residual) and is computed as it is read. So the
// output of a batch norm or of an activation need never be stored.
#pragma once

#include <cmath>

#include "activations.h"
#include "maps.h"

// The tensors that features are made of, or their gradients. All but `z` may be null.
struct Terms {
  Vec *z, *residual;
  float *mean, *variance, *scale, *shift;

  static Terms from(Vec* z, Vec* residual, float* mean, float* variance, float* scale,
                    float* shift) {
    return {z, residual, mean, variance, scale, shift};
  }
};

class Features : public Reader {
 public:
  struct Channel {
    float mean, inverse_deviation, gain, offset;
  };
  const Terms terms;
  const Buffer<Channel> channels;

  Features(Shape shape, Terms terms, Activation activation, float epsilon)
      : Reader(shape), terms(terms), channels(shape.channels), activation_(activation) {
    for (Index c = 0; c < shape.channels; ++c) {
      const float mean = terms.mean ? terms.mean[c] : 0;
      const float inverse = terms.variance ? 1 / std::sqrt(terms.variance[c] + epsilon) : 1;
      const float gain = terms.scale ? terms.scale[c] * inverse : inverse;
      channels[c] = {mean, inverse, gain, (terms.shift ? terms.shift[c] : 0) - mean * gain};
    }
  }

  // Calls visit(activation, has_residual), with both as constants.
  template <class Visit>
  void with_form(Visit visit) const {
    with_constant<GELU, IDENTITY>(activation_, [&](auto kind) {
      terms.residual ? visit(kind, std::true_type()) : visit(kind, std::false_type());
    });
  }

  const Vec* stored() const override {
    return activation_ == IDENTITY && !terms.residual && !terms.mean ? terms.z : nullptr;
  }

 private:
  FLAT void read_inside(const Area& area, Rows<Vec> to) const override {
    const Vec gain = splat(channels[area.channel].gain);
    const Vec offset = splat(channels[area.channel].offset);
    const Vec *z = terms.z, *residual = terms.residual;
    with_form([&](auto kind, auto has_residual) {
      const auto compute = [=](Index i, Index j, int) {
        const Vec normed = z[i] * gain + offset;
        to.data[j] = activated<kind>(has_residual ? normed + residual[i] : normed);
      };
      for_each(shape, area, to.pitch, compute, z);
    });
  }

  Activation activation_;
};

// Takes the gradient of some features, and from it finds those of their terms.
class FeaturesGradient : public Writer {
 public:
  FeaturesGradient(const Features& features, Terms found, Index shares)
      : features_(features),
        found_(found),
        shares_(shares),
        sums_(zeros<Sums>(shares * features.shape.channels)) {}

  FLAT void write(Index share, const Area& area, Rows<const Vec> from) override {
    const Features::Channel channel = features_.channels[area.channel];
    const Vec *z = features_.terms.z, *residual = features_.terms.residual;
    Vec *d_z = found_.z, *d_residual = found_.residual;
    if (features_.stored()) {
      const auto copy = [=](Index i, Index j, int) { d_z[i] = from.data[j]; };
      return for_each(features_.shape, area, from.pitch, copy, d_z);
    }
    Vec total[PARTS] = {}, moment[PARTS] = {};
    features_.with_form([&](auto kind, auto has_residual) {
      const auto compute = [&, from](Index i, Index j, int part) {
        const Vec value = z[i], normed = value * channel.gain + channel.offset;
        const Vec gradient =
            through_activation<kind>(has_residual ? normed + residual[i] : normed, from.data[j]);
        total[part] += gradient;
        moment[part] += gradient * (value - channel.mean);
        d_z[i] = gradient * channel.gain;
        if (has_residual) d_residual[i] = gradient;
      };
      for_each(features_.shape, area, from.pitch, compute, z, d_z);
    });
    Sums& sums = sums_[share * features_.shape.channels + area.channel];
    unroll<PARTS>([&](int part) { sums.total += total[part], sums.moment += moment[part]; });
  }

  // Writes the gradients of the norm's statistics and weights, once every area has been written.
  void finish() const {
    const Index channels = features_.shape.channels;
    for (Index c = 0; c < channels; ++c) {
      const auto [mean, inverse, gain, offset] = features_.channels[c];
      Sums sums = {};
      for (Index i = c; i < shares_ * channels; i += channels) {
        sums.total += sums_[i].total, sums.moment += sums_[i].moment;
      }
      const float total = sum_lanes(sums.total), moment = sum_lanes(sums.moment);
      if (found_.shift) found_.shift[c] = total;
      if (found_.scale) found_.scale[c] = moment * inverse;
      if (found_.mean) found_.mean[c] = -total * gain;
      if (found_.variance) found_.variance[c] = -0.5f * moment * gain * inverse * inverse;
    }
  }

 private:
  struct Sums {
    Vec total, moment;
  };
  const Features& features_;
  Terms found_;
  Index shares_;
  Buffer<Sums> sums_;
};

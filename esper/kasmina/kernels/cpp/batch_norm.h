// Batch norm, and the ReLU after it. Without a norm, the same steps add a bias.
#pragma once

#include "maps.h"

// The mean and the biased variance that each channel is normalised by, one after the other.
struct Statistics {
  Shape shape;
  float *mean, *variance = mean + shape.channels;

  // In two passes, which do not cancel digits.
  void measure(const Vec* z) const {
    const float count = shape.pixels * shape.batch, *centre = mean;
    const auto sums = sum_pixels(shape, [=](Index i, Index, Index) { return z[i]; });
    for (Index c = 0; c < shape.channels; ++c) mean[c] = sum_batch(shape, sums, c) / count;
    const auto squares = sum_pixels(
        shape, [=](Index i, Index c, Index) { return (z[i] - centre[c]) * (z[i] - centre[c]); });
    for (Index c = 0; c < shape.channels; ++c) variance[c] = sum_batch(shape, squares, c) / count;
  }

  // The running statistics, unless there is a count of `batches`: that is training, in which this
  // batch's are measured, and the running ones move towards them.
  void find(const Vec* z, float* running_mean, float* running_variance, Index* batches,
            float momentum) const {
    if (!batches) {
      std::memcpy(mean, running_mean, shape.channels * sizeof(float));
      std::memcpy(variance, running_variance, shape.channels * sizeof(float));
      return;
    }
    const float count = shape.pixels * shape.batch;
    if (count < 2) throw "a norm needs more than one value in each channel to train";
    measure(z);
    for (Index c = 0; c < shape.channels; ++c) {
      const float unbiased = variance[c] * count / (count - 1);
      running_mean[c] = (1 - momentum) * running_mean[c] + momentum * mean[c];
      running_variance[c] = (1 - momentum) * running_variance[c] + momentum * unbiased;
    }
    ++*batches;
  }
};

enum class Then { NOTHING, RELU };

template <Then Activation>
class Norm {
 public:
  // If `scale` is null there is no norm, and `statistics` are not read.
  Norm(Shape shape, const float* statistics, float epsilon, const float* scale, const float* shift)
      : shape_(shape), channels_(shape.channels) {
    for (Index c = 0; c < shape.channels; ++c) {
      const float inverse =
          scale ? 1 / __builtin_sqrtf(statistics[shape.channels + c] + epsilon) : 1;
      channels_[c] = {scale ? statistics[c] : 0, inverse, scale ? scale[c] * inverse : 1, shift[c]};
    }
  }

  // `y` may be `z`, and `residual` may be null.
  FLAT void forward(const Vec* z, const Vec* residual, Vec* y) const {
    const Channel* channels = channels_;
    for_each(shape_, [=](Index i, Index c, Index) {
      const Vec normed = channels[c].apply(z[i]), active = activate(normed, normed);
      y[i] = residual ? residual[i] + active : active;
    });
  }

  // `measured` says that the statistics were this batch's own, and so depend on `z`.
  FLAT void backward(const Vec* z, const Vec* d_y, bool measured, Vec* d_z, float* d_scale,
                     float* d_shift) const {
    const Shape shape = shape_;
    const Channel* channels = channels_;
    const Buffer<Vec> moments = zeros<Vec>(shape.pixel);
    const Buffer<Vec> sums = sum_pixels(shape, [&](Index i, Index c, Index v) {
      const Vec gradient = activate(channels[c].apply(z[i]), d_y[i]);
      moments[c * shape.vectors + v] += gradient * (z[i] - channels[c].mean);
      return d_z[i] = gradient;
    });

    const float count = shape.pixels * shape.batch;
    const Buffer<float> offsets(shape.channels), slopes(shape.channels);
    for (Index c = 0; c < shape.channels; ++c) {
      d_shift[c] = sum_batch(shape, sums, c);
      d_scale[c] = sum_batch(shape, moments, c) * channels[c].inverse_deviation;
      offsets[c] = d_shift[c] / count;
      slopes[c] = d_scale[c] / count * channels[c].inverse_deviation;
    }
    // Padding lanes get no gradient, so that the weights' gradient can sum all the lanes.
    const Buffer<Mask> examples(shape.vectors);
    for (Index v = 0; v < shape.vectors; ++v) examples[v] = examples_in(shape, v);
    for_each(shape, [&](Index i, Index c, Index v) {
      Vec gradient = d_z[i];
      if (measured) gradient -= offsets[c] + slopes[c] * (z[i] - channels[c].mean);
      d_z[i] = only(examples[v], gradient * channels[c].gain);
    });
  }

 private:
  struct Channel {
    float mean, inverse_deviation, gain, shift;

    Vec apply(Vec z) const { return (z - mean) * gain + shift; }
  };

  static Vec activate(Vec normed, Vec value) {
    return Activation == Then::RELU ? if_active(normed, value) : value;
  }

  Shape shape_;
  Buffer<Channel> channels_;
};

// Layers on one vector of features for each example, which is a map of one pixel.
#pragma once

#include "maps.h"
#include "products.h"

inline void channel_means(const Shape shape, const Vec* x, Vec* means) {
  const Buffer<Vec> sums = sum_pixels(shape, [=](Index i, Index, Index) { return x[i]; });
  for (Index i = 0; i < shape.pixel; ++i) means[i] = sums[i] / float(shape.pixels);
}

INLINE Vec sigmoid(Vec scores) {
  return each_lane(scores, [](float score) { return 1 / (1 + __builtin_expf(-score)); });
}

struct Linear {
  Shape in;
  Index outputs;
  const float* weights;  // (outputs, inputs)
  Shape out = {in.batch, outputs, 1, 1};

  void forward(const Vec* x, const float* bias, Vec* y) const {
    for_each(out, [=](Index i, Index o, Index) { y[i] = splat(bias[o]); });
    multiply<Write::ADD>({weights, in.channels, 1}, {x, in.channels, 0}, {y, outputs, 0},
                         Extent{1, in.vectors});
  }

  // `d_y` is zero in the padding lanes.
  void backward(const Vec* x, const Vec* d_y, Vec* d_x, float* d_weights, float* d_bias) const {
    for (Index o = 0; o < outputs; ++o) d_bias[o] = sum_batch(out, d_y, o);
    clear(d_weights, outputs * in.channels);
    correlate({d_y, outputs, 0}, {x, in.channels, 0}, Extent{1, in.vectors}, d_weights, in.channels);
    multiply<Write::REPLACE>(Matrix{weights, in.channels, 1}.transposed(), {d_y, outputs, 0},
                             {d_x, in.channels, 0}, Extent{1, in.vectors});
  }
};

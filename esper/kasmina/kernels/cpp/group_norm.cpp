// GroupNorm with one group. Each example has statistics of its own, and so has each lane.

#include "export.h"
#include "maps.h"

// Each example's mean, over the channels and pixels, of weight(c) × what `sums` has summed.
template <class Weight>
static void average(const Shape shape, const Vec* sums, Weight weight, Vec* means) {
  clear(means, shape.vectors);
  for_each(shape.one_pixel(), [&](Index i, Index c, Index v) { means[v] += weight(c) * sums[i]; });
  for (Index v = 0; v < shape.vectors; ++v) means[v] /= float(shape.pixels * shape.channels);
}

// `statistics` is (2, batch): the mean, and the inverse of the deviation.
FLAT static void group_norm(Index batch, Index channels, Index height, Index width, float epsilon,
                            const float* input, const float* scale, const float* shift,
                            float* output, float* statistics) {
  const Shape shape = {batch, channels, height, width};
  const Input x(input, shape);
  const Output y(output, shape), both(statistics, {batch, 2, 1, 1});
  Vec *mean = both, *inverse = both + shape.vectors;
  const auto evenly = [](Index) { return 1.0f; };

  average(shape, sum_pixels(shape, [&](Index i, Index, Index) { return x[i]; }), evenly, mean);
  const auto square = [&](Index i, Index, Index v) { return (x[i] - mean[v]) * (x[i] - mean[v]); };
  average(shape, sum_pixels(shape, square), evenly, inverse);
  for (Index v = 0; v < shape.vectors; ++v) {
    inverse[v] = each_lane(inverse[v] + epsilon, [](float a) { return 1 / __builtin_sqrtf(a); });
  }
  for_each(shape, [&](Index i, Index c, Index v) {
    y[i] = (x[i] - mean[v]) * inverse[v] * scale[c] + shift[c];
  });
}
EXPORT(group_norm)

FLAT static void group_norm_backward(Index batch, Index channels, Index height, Index width,
                                     const float* d_output, const float* input, const float* scale,
                                     const float* statistics, float* d_input, float* d_scale,
                                     float* d_shift) {
  const Shape shape = {batch, channels, height, width};
  const Input d_y(d_output, shape), x(input, shape), both(statistics, {batch, 2, 1, 1});
  const Output d_x(d_input, shape);
  const Vec *mean = both, *inverse = both + shape.vectors;
  const auto normed = [&](Index i, Index v) { return (x[i] - mean[v]) * inverse[v]; };

  const auto sums = sum_pixels(shape, [&](Index i, Index, Index) { return d_y[i]; });
  const auto moments =
      sum_pixels(shape, [&](Index i, Index, Index v) { return d_y[i] * normed(i, v); });
  for (Index c = 0; c < channels; ++c) {
    d_shift[c] = sum_batch(shape, sums, c);
    d_scale[c] = sum_batch(shape, moments, c);
  }
  const Buffer<Vec> offset(shape.vectors), slope(shape.vectors);
  average(
      shape, sums, [&](Index c) { return scale[c]; }, offset);
  average(
      shape, moments, [&](Index c) { return scale[c]; }, slope);
  for_each(shape, [&](Index i, Index c, Index v) {
    d_x[i] = (d_y[i] * scale[c] - offset[v] - normed(i, v) * slope[v]) * inverse[v];
  });
}
EXPORT(group_norm_backward)

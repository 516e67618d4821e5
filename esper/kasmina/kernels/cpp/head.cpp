// A classifier's head: the mean of each channel, then a linear layer.

#include "dense.h"
#include "export.h"

// Logits are (batch, classes), as PyTorch's losses like them, and so cross the lanes one by one.
static float& value_of(const Shape& shape, Vec* pixel, Index channel, Index example) {
  return reinterpret_cast<float*>(pixel + channel * shape.vectors)[example];
}

FLAT static void head(Index batch, Index channels, Index height, Index width, Index classes,
                      const float* x, const float* weights, const float* bias, float* logits,
                      float* kept_means) {
  const Shape shape = {batch, channels, height, width};
  const Linear linear = {shape.one_pixel(), classes, weights};
  const Output means(kept_means, linear.in);
  channel_means(shape, Input(x, shape), means);
  const Buffer<Vec> y(linear.out.size);
  linear.forward(means, bias, y);
  for (Index b = 0; b < batch; ++b) {
    for (Index o = 0; o < classes; ++o) logits[b * classes + o] = value_of(shape, y, o, b);
  }
}
EXPORT(head)

FLAT static void head_backward(Index batch, Index channels, Index height, Index width,
                               Index classes, const float* d_logits, const float* means,
                               const float* weights, float* d_input, float* d_weights,
                               float* d_bias) {
  const Shape shape = {batch, channels, height, width};
  const Linear linear = {shape.one_pixel(), classes, weights};
  const Buffer<Vec> d_y = zeros<Vec>(linear.out.size), d_means(shape.pixel);
  for (Index b = 0; b < batch; ++b) {
    for (Index o = 0; o < classes; ++o) value_of(shape, d_y, o, b) = d_logits[b * classes + o];
  }
  linear.backward(Input(means, linear.in), d_y, d_means, d_weights, d_bias);
  const Output d_x(d_input, shape);
  const float share = 1.0f / shape.pixels;
  for_each(shape,
           [&](Index i, Index c, Index v) { d_x[i] = d_means[c * shape.vectors + v] * share; });
}
EXPORT(head_backward)

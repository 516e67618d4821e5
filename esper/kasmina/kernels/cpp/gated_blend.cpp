// y = h + alpha × gate × (s − h), where each example's gate is sigmoid(linear(channel means of h)).

#include "dense.h"
#include "export.h"

// `kept` is the channel means, and then the gates.
FLAT static void gated_blend(Index batch, Index channels, Index height, Index width, float alpha,
                             const float* host, const float* seed, const float* weights,
                             const float* bias, float* output, float* kept) {
  const Shape shape = {batch, channels, height, width};
  const Linear score = {shape.one_pixel(), 1, weights};
  const Input h(host, shape), s(seed, shape);
  const Output y(output, shape), means(kept, score.in), gate(kept + score.in.values, score.out);
  channel_means(shape, h, means);
  score.forward(means, bias, gate);
  for (Index v = 0; v < shape.vectors; ++v) gate[v] = sigmoid(gate[v]);
  for_each(shape, [&](Index i, Index, Index v) { y[i] = h[i] + alpha * gate[v] * (s[i] - h[i]); });
}
EXPORT(gated_blend)

FLAT static void gated_blend_backward(Index batch, Index channels, Index height, Index width,
                                      float alpha, const float* d_output, const float* host,
                                      const float* seed, const float* weights, const float* kept,
                                      float* d_host, float* d_seed, float* d_weights,
                                      float* d_bias) {
  const Shape shape = {batch, channels, height, width};
  const Linear score = {shape.one_pixel(), 1, weights};
  const Input d_y(d_output, shape), h(host, shape), s(seed, shape),
      gate(kept + score.in.values, score.out);
  const Output d_h(d_host, shape), d_s(d_seed, shape);

  const auto sums =
      sum_pixels(shape, [&](Index i, Index, Index) { return d_y[i] * (s[i] - h[i]); });
  const Buffer<Vec> d_score = zeros<Vec>(shape.vectors), d_means(shape.pixel);
  for_each(score.in, [&](Index i, Index, Index v) {
    d_score[v] += sums[i] * alpha * gate[v] * (1 - gate[v]);
  });
  score.backward(Input(kept, score.in), d_score, d_means, d_weights, d_bias);

  const float share = 1.0f / shape.pixels;
  for_each(shape, [&](Index i, Index c, Index v) {
    const Vec to_seed = d_y[i] * alpha * gate[v];
    d_h[i] = d_y[i] - to_seed + d_means[c * shape.vectors + v] * share;
    d_s[i] = to_seed;
  });
}
EXPORT(gated_blend_backward)

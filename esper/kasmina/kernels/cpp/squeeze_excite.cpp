// y = x × 2 sigmoid(linear(relu(linear(norm(channel means of x))))), for each example and channel.

#include "batch_norm.h"
#include "dense.h"
#include "export.h"

namespace {

struct Excitation {
  Linear squeeze, expand;
  Shape wide = squeeze.in, narrow = squeeze.out;
  Buffer<Vec> normed{wide.size}, hidden{narrow.size}, gates{wide.size};

  // So cheap that the backward pass repeats it.
  void forward(const Vec* means, const Norm<Then::NOTHING>& norm, const float* squeeze_bias,
               const float* expand_bias) const {
    norm.forward(means, nullptr, normed);
    squeeze.forward(normed, squeeze_bias, hidden);
    for (Index i = 0; i < narrow.size; ++i) hidden[i] = if_active(hidden[i], hidden[i]);
    expand.forward(hidden, expand_bias, gates);
    for (Index i = 0; i < wide.size; ++i) gates[i] = sigmoid(gates[i]);
  }
};

Excitation excitation(Shape shape, Index hidden, const float* squeeze, const float* expand) {
  return {{shape.one_pixel(), hidden, squeeze},
          {{shape.batch, hidden, 1, 1}, shape.channels, expand}};
}

}  // namespace

// `kept` is the channel means, and then the norm's statistics.
FLAT static void squeeze_excite(Index batch, Index channels, Index height, Index width,
                                Index hidden, float momentum, float epsilon, const float* input,
                                const float* squeeze, const float* squeeze_bias,
                                const float* expand, const float* expand_bias, const float* shift,
                                const float* scale, float* running_mean, float* running_variance,
                                Index* batches, float* output, float* kept) {
  const Shape shape = {batch, channels, height, width};
  const Excitation net = excitation(shape, hidden, squeeze, expand);
  const Input x(input, shape);
  const Output y(output, shape), means(kept, net.wide);
  float* statistics = kept + net.wide.values;
  channel_means(shape, x, means);
  Statistics{net.wide, statistics}.find(means, running_mean, running_variance, batches, momentum);
  net.forward(means, {net.wide, statistics, epsilon, scale, shift}, squeeze_bias, expand_bias);
  for_each(shape,
           [&](Index i, Index c, Index v) { y[i] = 2 * net.gates[c * shape.vectors + v] * x[i]; });
}
EXPORT(squeeze_excite)

FLAT static void squeeze_excite_backward(
    Index batch, Index channels, Index height, Index width, Index hidden, bool measured,
    float epsilon, const float* d_output, const float* input, const float* squeeze,
    const float* squeeze_bias, const float* expand, const float* expand_bias, const float* shift,
    const float* scale, const float* kept, float* d_input, float* d_squeeze, float* d_squeeze_bias,
    float* d_expand, float* d_expand_bias, float* d_shift, float* d_scale) {
  const Shape shape = {batch, channels, height, width};
  const Excitation net = excitation(shape, hidden, squeeze, expand);
  const Input d_y(d_output, shape), x(input, shape), means(kept, net.wide);
  const Norm<Then::NOTHING> norm(net.wide, kept + net.wide.values, epsilon, scale, shift);
  net.forward(means, norm, squeeze_bias, expand_bias);

  const auto d_scores = sum_pixels(shape, [&](Index i, Index, Index) { return d_y[i] * x[i]; });
  const Buffer<Vec> d_hidden(net.narrow.size), d_normed(net.wide.size), d_means(net.wide.size);
  for (Index i = 0; i < net.wide.size; ++i) d_scores[i] *= 2 * net.gates[i] * (1 - net.gates[i]);
  net.expand.backward(net.hidden, d_scores, d_hidden, d_expand, d_expand_bias);
  for (Index i = 0; i < net.narrow.size; ++i) d_hidden[i] = if_active(net.hidden[i], d_hidden[i]);
  net.squeeze.backward(net.normed, d_hidden, d_normed, d_squeeze, d_squeeze_bias);
  norm.backward(means, d_normed, measured, d_means, d_scale, d_shift);

  const Output d_x(d_input, shape);
  const float share = 1.0f / shape.pixels;
  for_each(shape, [&](Index i, Index c, Index v) {
    const Index channel = c * shape.vectors + v;
    d_x[i] = 2 * net.gates[channel] * d_y[i] + d_means[channel] * share;
  });
}
EXPORT(squeeze_excite_backward)

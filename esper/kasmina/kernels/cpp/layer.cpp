// The kernels that run a layer: output = layer(activation(norm(z) + residual)) + bias.

#include "layer.h"

#include "export.h"
#include "features.h"
#include "result.h"

// Convolves in the way that is estimated to take the fewest cycles.
static void convolve(const Pass& pass) {
  const auto is_plain = [](Axis a) { return a.taps == 3 && a.stride == 1 && a.dilation == 1; };
  if (!is_plain(pass.layer.y) || !is_plain(pass.layer.x) || pass.layer.groups > 1) {
    return convolve_directly(pass);
  }
  const Shape& out = pass.out;
  const Index pairs = pass.from.shape.channels * out.channels;
  const auto cost = [&](Index tile) {  // in multiply-adds, of which a transformed value takes a few
    const Index tiles = divided_up(out.height, tile) * divided_up(out.width, tile);
    const Index transforms = 4 * (pass.from.shape.channels + out.channels);
    return (tile + 2) * (tile + 2) * (tiles * (pairs + transforms) + pairs);
  };
  if (9 * out.pixels * pairs <= std::min(cost(2), cost(4))) convolve_directly(pass);
  else cost(2) <= cost(4) ? convolve_by_winograd<2>(pass) : convolve_by_winograd<4>(pass);
}

static void run(const Pass& pass) { pass.layer.kind == CONVOLUTION ? convolve(pass) : pool(pass); }

// What the forward and the backward kernel both take.
struct Call {
  Layer layer;
  Shape in, out;
  Activation activation;
  float epsilon;
  Index output_step, input_step, tap_step;  // in the weights
  Team team;
  Terms terms;
  float* weights;
  Outputs outputs;

  static Call from(Layer layer, Shape in, Shape out, Activation activation, float epsilon,
                   Index output_step, Index input_step, Index tap_step, Team team, Terms terms,
                   float* weights, Outputs outputs) {
    return {layer,      in,       out,  activation, epsilon, output_step,
            input_step, tap_step, team, terms,      weights, outputs};
  }
  Index group_step() const { return out.channels / layer.groups * output_step; }
};

static void layer(Call c, const float* bias) {
  const Features input(c.in, c.terms, c.activation, c.epsilon);
  Result result(c.out, c.outputs, bias, c.team.threads);
  const Weights weights = {c.weights,     nullptr,      c.group_step(),
                           c.output_step, c.input_step, c.tap_step};
  run({c.team, c.layer, input, &result, c.out, nullptr, weights});
  result.finish();
}
EXPORT(layer)

// The gradients of the terms, or of the weights, are not computed if they are null.
static void layer_backward(Call c, Outputs gradients, Terms d_terms, float* d_weights) {
  const Features input(c.in, c.terms, c.activation, c.epsilon);
  FeaturesGradient d_input(input, d_terms, c.team.threads);
  const Weights weights = {c.weights,    d_weights,     c.group_step(),
                           c.input_step, c.output_step, c.tap_step};
  const ResultGradient d_result(c.out, c.outputs, gradients);
  run({c.team, c.layer, d_result, d_terms.z ? &d_input : nullptr, c.in, &input, weights});
  d_input.finish();
}
EXPORT(layer_backward)

// Moves a batch norm's running statistics towards those of a batch of `count` values a channel.
static void track(Index channels, Index count, float momentum, const float* mean,
                  const float* variance, float* running_mean, float* running_variance) {
  for (Index c = 0; c < channels; ++c) {
    const float unbiased = variance[c] * count / (count - 1);
    running_mean[c] = (1 - momentum) * running_mean[c] + momentum * mean[c];
    running_variance[c] = (1 - momentum) * running_variance[c] + momentum * unbiased;
  }
}
EXPORT(track)

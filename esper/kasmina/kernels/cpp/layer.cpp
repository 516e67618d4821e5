// The kernels that run a layer: output = layer(activation(norm(z) + residual)) + bias.

#include "layer.h"

#include "export.h"
#include "features.h"
#include "pooled.h"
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
  Mask* winners;

  static Call from(Layer layer, Shape in, Shape out, Activation activation, float epsilon,
                   Index output_step, Index input_step, Index tap_step, Team team, Terms terms,
                   float* weights, Outputs outputs, Mask* winners) {
    return {layer,    in,   out,   activation, epsilon, output_step, input_step,
            tap_step, team, terms, weights,    outputs, winners};
  }

  // The shape of the layer's output before any pooling at its end.
  Shape whole() const {
    return layer.pools ? Shape{out.batch, out.channels, 2 * out.height, 2 * out.width} : out;
  }

  Weights weights_for(bool is_backward, float* gradients) const {
    Weights found = {weights,     gradients,  out.channels / layer.groups * output_step,
                     output_step, input_step, tap_step};
    if (is_backward) std::swap(found.written_step, found.read_step);
    return found;
  }
};

static void layer(Call c, const float* bias) {
  const Features input(c.in, c.terms, c.activation, c.epsilon);
  Result result(c.out, c.outputs, bias, c.team.threads);
  PoolingWriter pooling(c.out, c.outputs.z, c.winners, result);
  Writer* to = c.layer.pools ? static_cast<Writer*>(&pooling) : &result;
  run({c.team, c.layer, false, input, c.whole(), to, nullptr, c.weights_for(false, nullptr)});
  result.finish();
}
EXPORT(layer)

static void backward(const Call& c, const Reader& d_output, Terms d_terms, float* d_weights) {
  const Features input(c.in, c.terms, c.activation, c.epsilon);
  const bool for_input = d_terms.z;
  const Weights weights = c.weights_for(for_input, d_weights);
  if (!for_input)
    return run({c.team, c.layer, false, input, c.whole(), nullptr, &d_output, weights});
  FeaturesGradient d_input(input, d_terms, c.team.threads);
  run({c.team, c.layer, true, d_output, c.in, &d_input, &input, weights});
  d_input.finish();
}

// The gradients of the terms, or of the weights, are not computed if they are null.
static void layer_backward(Call c, Outputs gradients, Terms d_terms, float* d_weights) {
  const ResultGradient d_result(c.out, c.outputs, gradients);
  if (!c.layer.pools) return backward(c, d_result, d_terms, d_weights);
  backward(c, UnpoolingReader(c.whole(), d_result, c.winners, c.team), d_terms, d_weights);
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

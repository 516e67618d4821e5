// y = residual + relu(norm(pool(convolution(x)))), where the pool, norm and residual are optional.

#include "batch_norm.h"
#include "convolution.h"
#include "export.h"

// Where the backward pass finds what it needs: what entered the norm, then the pooling's winners
// if it pools, then the norm's statistics.
struct KeptByConv {
  float *z, *winners, *statistics;

  KeptByConv(const Convolution& conv, float* kept)
      : z(kept),
        winners(conv.pools ? z + conv.out.values : nullptr),
        statistics(z + conv.out.values * (1 + conv.pools)) {}
};

static void convolve(const Convolution& conv, const float* x, Vec* z, Vec* winners) {
  const auto forward = conv.kernel == 3 ? winograd::forward : direct::forward;
  forward(conv, Input(x, conv.in), TileWriter(conv, z, winners));
}

// `kept` is null if there will be no backward pass.
static void conv_unit(Index batch, Index inputs, Index height, Index width, Index outputs,
                      Index kernel, bool pools, float momentum, float epsilon, const float* x,
                      const float* weights, const float* residual, const float* shift,
                      const float* scale, float* running_mean, float* running_variance,
                      Index* batches, float* output, float* kept) {
  const Convolution conv = {{batch, inputs, height, width}, outputs, kernel, pools, weights};
  const Output y(output, conv.out);
  const auto finish = [&](const Vec* z, float* statistics) {
    clear(statistics, 2 * outputs);
    if (scale)
      Statistics{conv.out, statistics}.find(z, running_mean, running_variance, batches, momentum);
    Norm<Then::RELU>(conv.out, statistics, epsilon, scale, shift)
        .forward(z, Input(residual, conv.out), y);
  };
  if (kept) {
    const KeptByConv parts(conv, kept);
    const Output z(parts.z, conv.out);
    convolve(conv, x, z, Output(parts.winners, conv.out));
    finish(z, parts.statistics);
  } else {
    convolve(conv, x, y, nullptr);
    finish(y, Buffer<float>(2 * outputs));
  }
}
EXPORT(conv_unit)

// `d_x` and `d_weights` may be null.
static void conv_unit_backward(Index batch, Index inputs, Index height, Index width, Index outputs,
                               Index kernel, bool pools, bool measured, float epsilon,
                               const float* d_y, const float* x, const float* weights,
                               const float* shift, const float* scale, float* kept, float* d_x,
                               float* d_weights, float* d_shift, float* d_scale) {
  const Convolution conv = {{batch, inputs, height, width}, outputs, kernel, pools, weights};
  const KeptByConv parts(conv, kept);
  const Buffer<Vec> d_z(conv.out.size);
  Norm<Then::RELU>(conv.out, parts.statistics, epsilon, scale, shift)
      .backward(Input(parts.z, conv.out), Input(d_y, conv.out), measured, d_z, d_scale, d_shift);
  if (!d_x && !d_weights) return;

  const Output d_input(d_x, conv.in);
  if (d_x) clear<Vec>(d_input, conv.in.size);
  if (d_weights) clear(d_weights, conv.weight_count);
  const auto backward = kernel == 3 ? winograd::backward : direct::backward;
  backward(conv, Input(x, conv.in), TileReader(conv, d_z, Input(parts.winners, conv.out)), d_input,
           d_weights);
}
EXPORT(conv_unit_backward)

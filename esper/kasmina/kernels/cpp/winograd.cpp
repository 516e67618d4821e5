// A 3×3 convolution: transform the patches, multiply at each position, transform back.

#include "convolution.h"
#include "products.h"
#include "winograd_steps.h"

namespace winograd {

void forward(const Convolution& conv, const Vec* x, const TileWriter& out) {
  const Index inputs = conv.in.channels, outputs = conv.outputs;
  const Filters filters = transform_filters(conv);
  const Buffer<Square> patch(inputs), sums(outputs);
  const Buffer<Vec> zero = zeros<Vec>(conv.in.pixel);

  for (Index row = 0; row < conv.tile_rows; ++row) {
    conv.for_each_place(row, [&](Place place) {
      transform_patch(conv.in, x, zero, place, patch);
      multiply<Write::REPLACE>({filters.at(0), inputs, 1, filters.step},
                               {patch[0].at[0], inputs, PAIR}, {sums[0].at[0], outputs, PAIR},
                               Squares{POSITIONS});
      write_result(sums, place, out);
    });
  }
}

void backward(const Convolution& conv, const Vec* x, const TileReader& d_out, Vec* d_x,
              float* d_weights) {
  const Index inputs = conv.in.channels, outputs = conv.outputs;
  if (!d_x && inputs <= IMAGE_CHANNELS) return backward_from_image(conv, x, d_out, d_weights);
  const Index patch_step = inputs * Squares::channel_step,
              sum_step = outputs * Squares::channel_step;
  const Filters filters = transform_filters(conv), d_filters = {outputs, inputs};
  const Buffer<Square> patches(GROUP * inputs), d_sums(GROUP * outputs);
  const Buffer<Vec> zero = zeros<Vec>(conv.in.pixel), unused = zeros<Vec>(conv.in.pixel);

  for_each_group(conv, [&](const Place* places, Index count) {
    for (Index n = 0; n < count; ++n) {
      if (d_weights) transform_patch(conv.in, x, zero, places[n], patches + n * inputs);
      read_result_gradient(d_out, places[n], d_sums + n * outputs);
    }
    for (int p = 0; p < POSITIONS; ++p) {
      const Run<const Vec> gradient = {d_sums[0].at[p], outputs, sum_step};
      Vec* patch = patches[0].at[p];
      if (d_weights) {
        correlate(gradient, {patch, inputs, patch_step}, Squares{count}, d_filters.at(p), inputs);
      }
      if (d_x) {  // the patches' gradients overwrite them, while they are still in the cache
        multiply<Write::REPLACE>(Matrix{filters.at(p), inputs, 1}.transposed(), gradient,
                                 {patch, inputs, patch_step}, Squares{count});
      }
    }
    for (Index n = 0; d_x && n < count; ++n) {
      add_patch_gradient(conv.in, d_x, unused, places[n], patches + n * inputs);
    }
  });
  if (d_weights) add_filter_gradients(d_filters, d_weights);
}

}  // namespace winograd

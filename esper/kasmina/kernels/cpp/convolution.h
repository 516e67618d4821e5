// The two ways to convolve. In `backward`, a gradient that is null is not computed, and the
// others are added to.
#pragma once

#include "tiles.h"

namespace direct {  // any odd kernel
void forward(const Convolution& conv, const Vec* x, const TileWriter& out);
void backward(const Convolution& conv, const Vec* x, const TileReader& d_out, Vec* d_x,
              float* d_weights);
}  // namespace direct

namespace winograd {  // 3×3 only, with fewer products
void forward(const Convolution& conv, const Vec* x, const TileWriter& out);
void backward(const Convolution& conv, const Vec* x, const TileReader& d_out, Vec* d_x,
              float* d_weights);

constexpr int IMAGE_CHANNELS = 3;  // at most
void backward_from_image(const Convolution& conv, const Vec* x, const TileReader& d_out,
                         float* d_weights);
}  // namespace winograd

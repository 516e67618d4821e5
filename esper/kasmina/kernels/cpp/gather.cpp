// Picks, shifts, mirrors and normalises images. All tensors are (images, height, width, channels).

#include "export.h"
#include "maps.h"

// `offsets` is (batch, 2). Edge pixels fill what a shift uncovers.
template <class Pixel>
FLAT static void gather(Shape shape, Index count, float mean, float gain, const Pixel* images,
                        const Index* index, const Index* offsets, const bool* mirrored,
                        float* output) {
  const Index channels = shape.channels, height = shape.height, width = shape.width;
  const Index row_size = width * channels, image_size = height * row_size;
  const Buffer<std::int32_t> sources(row_size);  // where in its row each value comes from
  const Buffer<Pixel> buffer(image_size);
  Pixel* __restrict moved = buffer;
  for (Index b = 0; b < shape.batch; ++b, output += image_size) {
    if (index[b] < 0 || index[b] >= count) throw "an index is out of range";
    for (Index i = 0; b + 1 < shape.batch && i < image_size; i += 64 / sizeof(Pixel)) {
      __builtin_prefetch(images + index[b + 1] * image_size + i);
    }
    for (Index x = 0; x < width; ++x) {
      const Index column = (mirrored[b] ? width - 1 - x : x) + offsets[2 * b + 1];
      for (Index c = 0; c < channels; ++c) {
        sources[x * channels + c] = std::clamp<Index>(column, 0, width - 1) * channels + c;
      }
    }
    for (Index y = 0; y < height; ++y) {
      const Index source = std::clamp<Index>(y + offsets[2 * b], 0, height - 1);
      const Pixel* row = images + index[b] * image_size + source * row_size;
#pragma GCC unroll 4
      for (Index i = 0; i < row_size; ++i) moved[y * row_size + i] = row[sources[i]];
    }
#pragma omp simd
    for (Index i = 0; i < image_size; ++i) output[i] = (moved[i] - mean) * gain;
  }
}

constexpr auto gather_bytes = gather<std::uint8_t>;
constexpr auto gather_floats = gather<float>;
EXPORT(gather_bytes)
EXPORT(gather_floats)

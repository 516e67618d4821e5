// Picks, shifts, mirrors and normalises images, from (N, height, width, channels) into lanes.
// Values cross into their lanes one word at a time, which holds a float or up to four bytes.

#include "export.h"
#include "maps.h"

static Index clamp(Index place, Index size) {
  return place < 0 ? 0 : place < size ? place : size - 1;
}

template <class Pixel>
static Vec value_in(Mask word, Index part) {
  if constexpr (std::is_same_v<Pixel, float>) return Vec(word);
  else return __builtin_convertvector(word >> static_cast<int>(8 * part) & 255, Vec);
}

// `offsets` is (batch, 2). Edge pixels fill what a shift uncovers.
template <class Pixel>
FLAT static void gather(Index batch, Index channels, Index height, Index width, Index count,
                        float mean, float gain, const Pixel* images, const Index* index,
                        const Index* offsets, const bool* mirrored, float* output) {
  constexpr Index IN_WORD = 4 / sizeof(Pixel);
  const Shape shape = {batch, channels, height, width};
  const Index row_size = width * channels, lanes = shape.vectors * LANES;
  const Index pixel_words = (channels + IN_WORD - 1) / IN_WORD, row_words = width * pixel_words;

  const Buffer<std::int32_t> sources(batch * row_words);  // where in its row each word starts
  for (Index b = 0, i = 0; b < batch; ++b) {
    if (index[b] < 0 || index[b] >= count) throw "an index is out of range";
    for (Index x = 0; x < width; ++x) {
      const Index column = clamp((mirrored[b] ? width - 1 - x : x) + offsets[2 * b + 1], width);
      for (Index c = 0; c < channels; c += IN_WORD) sources[i++] = column * channels + c;
    }
  }

  const Output out(output, shape);
  const Buffer<Mask> words = zeros<Mask>(row_words * shape.vectors);
  const Index padded_size = row_size + IN_WORD;  // since a row's last word may reach past its end
  const Buffer<Pixel> rows = zeros<Pixel>(batch * padded_size);
  for (Index y = 0; y < height; ++y) {
    for (Index b = 0; b < batch; ++b) {
      const Index row = index[b] * height + clamp(y + offsets[2 * b], height);
      std::memcpy(rows + b * padded_size, images + row * row_size, row_size * sizeof(Pixel));
      __builtin_prefetch(images + (row + 2) * row_size);
      __builtin_prefetch(images + (row + 2) * row_size + row_size / 2);
    }
    for (Index b = 0; b < batch; ++b) {
      const Pixel* row = rows + b * padded_size;
      const std::int32_t* source = sources + b * row_words;
      std::int32_t* lane = reinterpret_cast<std::int32_t*>(&words[0]) + b;
      for (Index i = 0; i < row_words; ++i) std::memcpy(lane + i * lanes, row + source[i], 4);
    }
    Vec* to = out + shape.at(y, 0);
    for (Index x = 0; x < width; ++x) {
      for (Index c = 0; c < channels; ++c) {
        const Mask* word = words + (x * pixel_words + c / IN_WORD) * shape.vectors;
        for (Index v = 0; v < shape.vectors; ++v) {
          *to++ = (value_in<Pixel>(word[v], c % IN_WORD) - mean) * gain;
        }
      }
    }
  }
}

constexpr auto gather_bytes = gather<std::uint8_t>;
constexpr auto gather_floats = gather<float>;
EXPORT(gather_bytes)
EXPORT(gather_floats)

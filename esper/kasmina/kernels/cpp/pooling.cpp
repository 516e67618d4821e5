// Max pooling and average pooling, one channel of one block at a time. A window of one pixel only
// stores its input's values.

#include <limits>

#include "layer.h"
#include "pooled.h"

namespace pooling {

// A window whose size is a constant, if `Side` is not 0, so that its loops can be written out.
template <int Side>
struct Window {
  Axis y, x;

  // Calls visit(offset) for each of its pixels, in rows that lie `pitch` apart.
  template <class Visit>
  void for_each(Index pitch, Visit visit) const {
    if constexpr (Side) {
      unroll<Side, Side>([&](int i, int j) { visit(i * pitch + j * PARTS); });
    } else {
      for (Index i = 0; i < y.taps; ++i) {
        for (Index j = 0; j < x.taps; ++j) visit(i * pitch + j * PARTS);
      }
    }
  }

  Vec largest(const Vec* first, Index pitch) const {
    Vec best = *first;
    for_each(pitch, [&](Index at) {
      if (at) best = beats(first[at], best) ? first[at] : best;
    });
    return best;
  }

  // Calls visit(i, j, part) for each vector of the pooled maps.
  template <class Visit>
  static void for_each_output(const Shape& pooled, Visit visit) {
    for (Index i = 0, height = pooled.height, width = pooled.width; i < height; ++i) {
      for (Index j = 0; j < width; ++j) unroll<PARTS>([&](int part) { visit(i, j, part); });
    }
  }

  FLAT void forward(Kind kind, const Shape& pooled, Rows<const Vec> in, Rows<Vec> out) const {
    const Window window = *this;
    for_each_output(pooled, [=](Index i, Index j, int part) {
      const Vec* first = in.at(i * window.y.stride, j * window.x.stride) + part;
      Vec sum = {};
      if (kind == MEAN_POOL) window.for_each(in.pitch, [&](Index at) { sum += first[at]; });
      out.at(i, j)[part] = kind == MEAN_POOL ? sum / float(window.y.taps * window.x.taps)
                                             : window.largest(first, in.pitch);
    });
  }

  // Adds to `d_in`, or replaces it if `Adds` is false. It has the pitch of `in`.
  template <bool Adds>
  FLAT void backward(Kind kind, const Shape& pooled, Rows<const Vec> in, Rows<const Vec> d_out,
                     Vec* d_in) const {
    const Window window = *this;
    for_each_output(pooled, [=](Index i, Index j, int part) {
      const Index first = in.at(i * window.y.stride, j * window.x.stride) + part - in.data;
      const auto put = [&](Index at, Vec value) {
        d_in[first + at] = Adds ? d_in[first + at] + value : value;
      };
      Vec gradient = d_out.at(i, j)[part];
      if (kind == MEAN_POOL) {
        gradient /= float(window.y.taps * window.x.taps);
        return window.for_each(in.pitch, [&](Index at) { put(at, gradient); });
      }
      const Vec best = window.largest(in.data + first, in.pitch);
      window.for_each(in.pitch, [&](Index at) {  // the first of equals takes the gradient
        const Mask wins = ~(in.data[first + at] < best);
        put(at, only(wins, gradient));
        gradient = only(~wins, gradient);
      });
    });
  }
};

void store_features(const Pass& pass) {
  constexpr Index CACHED = 128;  // pixels
  const Patches patches = Patches::of(pass, CACHED, 1, 1, 1);
  const Index channels = pass.out.channels, items = pass.out.blocks * channels;
  const Index shares = pass.shares(items), size = patches.height * patches.width * PARTS;
  const Scratch memory(shares, size);
  pass.team.run(shares, items, [&](Index share, Index item) {
    for (Index n = 0; n < patches.count; ++n) {
      const Area area = {item / channels, item % channels, patches.at(n)};
      pass.to->write(share, area, pass.from.view(area, memory[share]));
    }
  });
}

template <int Side>
void run(const Pass& pass) {
  const Kind kind = pass.layer.kind;
  const Axis y = pass.layer.y, x = pass.layer.x;
  const Window<Side> window = {y, x};
  const Reader& input = pass.is_backward ? *pass.partner : pass.from;
  const Shape &in = input.shape, &pooled = pass.is_backward ? pass.from.shape : pass.out;
  const auto reach = [](Axis a, Index outputs, Index length) {
    return std::max((outputs - 1) * a.stride + a.taps, a.padding + length);
  };
  const Rect padded = {-y.padding, -x.padding, reach(y, pooled.height, in.height),
                       reach(x, pooled.width, in.width)};
  const auto tiles = [](Axis a, Index outputs, Index length) {
    return a.stride == a.taps && outputs * a.taps == length;
  };
  const bool is_tiled =
      tiles(y, pooled.height, padded.height) && tiles(x, pooled.width, padded.width);
  const float outside = kind == MAX_POOL ? -std::numeric_limits<float>::infinity() : 0;
  const Index items = in.blocks * in.channels, shares = pass.shares(items);
  const Index pitch = padded.width * PARTS, size = padded.height * pitch;
  const Scratch memory(shares, 2 * size + pooled.plane);

  pass.team.run(shares, items, [&](Index share, Index item) {
    const auto area = [&](Rect rect) { return Area{item / in.channels, item % in.channels, rect}; };
    Vec *large = memory[share], *d_large = large + size;
    Vec* small = d_large + size;
    if (!pass.is_backward) {
      window.forward(kind, pooled, input.view(area(padded), large, outside), {small, pooled.row});
      return pass.to->write(share, area(pooled.whole()), {small, pooled.row});
    }
    const Rows<const Vec> d_out = pass.from.view(area(pooled.whole()), small);
    const Rows<const Vec> values =
        kind == MAX_POOL ? input.view(area(padded), large, outside) : Rows<const Vec>{large, pitch};
    if (is_tiled) {
      window.template backward<false>(kind, pooled, values, d_out, d_large);
    } else {
      std::fill_n(d_large, size, Vec{});
      window.template backward<true>(kind, pooled, values, d_out, d_large);
    }
    pass.to->write(share, area(in.whole()),
                   {d_large - padded.top * pitch - padded.left * PARTS, pitch});
  });
}

}  // namespace pooling

void pool(const Pass& pass) {
  const Axis y = pass.layer.y, x = pass.layer.x;
  if (y.taps * x.taps * y.stride * x.stride == 1) pooling::store_features(pass);
  else if (y.taps == 2 && x.taps == 2) pooling::run<2>(pass);
  else pooling::run<0>(pass);
}

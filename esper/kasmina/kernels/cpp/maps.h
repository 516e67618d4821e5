// Feature maps in memory: (blocks, channels, height, width, 16 examples). Neighbouring examples
// share a vector, so the lanes are full however few the channels, and a kernel reads as if for one
// example. Spare lanes of the last block repeat its last example, and their gradient is zero.
#pragma once

#include <new>

#include "simd.h"

struct Rect {
  Index top, left, height, width;
};

struct Shape {
  Index batch, channels, height, width;
  Index blocks = divided_up(batch, BLOCK), pixels = height * width;
  Index row = width * PARTS, plane = height * row, size = blocks * channels * plane;  // in vectors

  static Shape from(Index batch, Index channels, Index height, Index width) {
    return {batch, channels, height, width};
  }
  Rect whole() const { return {0, 0, height, width}; }

  // Returns the part of a rectangle that lies on the map. It may be empty.
  Rect clipped(Rect r) const {
    const Index top = std::max<Index>(r.top, 0), left = std::max<Index>(r.left, 0);
    return {top, left, std::min(r.top + r.height, height) - top,
            std::min(r.left + r.width, width) - left};
  }

  // Tells which lanes of a block's part hold an example of their own.
  Mask examples_in(Index block, int part) const {
    Mask lanes = {};
    unroll<LANES>([&](int lane) { lanes[lane] = lane; });
    return lanes < static_cast<std::int32_t>(batch - block * BLOCK - part * LANES);
  }
};

// A rectangle of one channel of one block.
struct Area {
  Index block, channel;
  Rect rect;

  Index start_in(const Shape& shape) const {
    return (block * shape.channels + channel) * shape.plane + rect.top * shape.row +
           rect.left * PARTS;
  }
};

// Rows of pixels that lie `pitch` vectors apart.
template <class V>
struct Rows {
  V* data;
  Index pitch;

  V* at(Index y, Index x) const { return data + y * pitch + x * PARTS; }
  operator Rows<const V>() const { return {data, pitch}; }
};

// Calls visit(i, j, part) for each vector of an area, with its place in the maps and in rows of
// that `pitch`. Meanwhile it prefetches the next channel's area from each of the given `maps`.
template <class Visit, class... Map>
INLINE void for_each(const Shape& shape, const Area& area, Index pitch, Visit visit, Map... maps) {
  const Index width = area.rect.width * PARTS, row = shape.row, plane = shape.plane;
  Index i = area.start_in(shape), j = 0;
  for (Index y = area.rect.height; y > 0; --y, i += row, j += pitch) {
    for (Index x = 0; x < width; x += PARTS) {
      (__builtin_prefetch(maps + i + x + plane), ...);
      unroll<PARTS>([&](int part) { visit(i + x + part, j + x + part, part); });
    }
  }
}

// Supplies a layer with its input, an area at a time. The values may be computed on the way.
struct Reader {
  const Shape shape;

  explicit Reader(Shape shape) : shape(shape) {}

  // Writes an area to `to`, with `outside` wherever it lies beyond the map's edge.
  void read(Area area, Rows<Vec> to, float outside = 0) const {
    const Rect all = area.rect, inside = area.rect = shape.clipped(all);
    const Index top = inside.top - all.top, left = inside.left - all.left;
    const bool is_empty = inside.height <= 0 || inside.width <= 0;
    const auto fill = [&](Index y, Index first, Index end) {
      for (Vec *v = to.at(y, first), *last = to.at(y, end); v < last; v += PARTS) {
        unroll<PARTS>([&](int part) { v[part] = in_register(splat(outside)); });
      }
    };
    for (Index y = 0; y < all.height; ++y) {
      if (is_empty || y < top || y >= top + inside.height) fill(y, 0, all.width);
      else fill(y, 0, left), fill(y, left + inside.width, all.width);
    }
    if (!is_empty) read_inside(area, {to.at(top, left), to.pitch});
  }

  // Returns an area where it is stored, or else after reading it into `spare`.
  Rows<const Vec> view(Area area, Vec* spare, float outside = 0) const {
    const Rect all = area.rect, inside = shape.clipped(all);
    if (const Vec* data = stored();
        data && inside.height == all.height && inside.width == all.width)
      return {data + area.start_in(shape), shape.row};
    read(area, {spare, all.width * PARTS}, outside);
    return {spare, all.width * PARTS};
  }

 protected:
  virtual void read_inside(const Area& area, Rows<Vec> to) const = 0;
  virtual const Vec* stored() const = 0;  // the maps, if reading would only copy them
};

// Takes a layer's output, an area at a time. Each share of the work keeps sums of its own.
struct Writer {
  virtual void write(Index share, const Area& area, Rows<const Vec> from) = 0;
};

// Memory for the length of a call, not initialised.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size) : data_(static_cast<T*>(operator new(size * sizeof(T), LINE))) {}
  Buffer(Buffer&& other) : data_(std::exchange(other.data_, nullptr)) {}
  ~Buffer() { operator delete(data_, LINE); }
  operator T*() const { return data_; }

 private:
  static constexpr std::align_val_t LINE{64};
  T* data_;
};

template <class T>
Buffer<T> zeros(Index size) {
  Buffer<T> buffer(size);
  std::memset(static_cast<void*>(buffer), 0, size * sizeof(T));
  return buffer;
}

// Returns the vectors to set aside for some pixels. Planes that lay a power of two apart would
// compete for the same few lines of the cache.
inline Index spaced(Index pixels) { return (pixels | 1) * PARTS; }

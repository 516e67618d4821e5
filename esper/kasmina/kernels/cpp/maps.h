// Feature maps in memory: (height, width, channels, batch). Neighbouring examples share a vector,
// so the lanes are full however few the channels, and a kernel reads as if for one example.
#pragma once

#include <new>

#include "simd.h"

struct Shape {
  Index batch, channels, height, width;
  Index vectors =
      (batch + PAIR * LANES - 1) / (PAIR * LANES) * PAIR;  // that hold one channel of one pixel
  Index pixel = channels * vectors;                        // vectors in one pixel
  Index pixels = height * width;
  Index size = pixels * pixel, values = pixels * channels * batch;  // in vectors, and unpadded

  Shape one_pixel() const { return {batch, channels, 1, 1}; }
  Index at(Index y, Index x) const { return (y * width + x) * pixel; }
  bool holds(Index y, Index x) const { return 0 <= y && y < height && 0 <= x && x < width; }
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
void clear(T* data, Index size) {
  std::memset(data, 0, size * sizeof(T));
}

template <class T>
Buffer<T> zeros(Index size) {
  Buffer<T> buffer(size);
  clear<T>(buffer, size);
  return buffer;
}

inline bool is_whole_vectors(const float* data, Shape shape) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(data) % sizeof(Vec) == 0;
  return !data || (aligned && shape.batch == shape.vectors * LANES);
}

// A tensor to read, or null. A batch that does not fill its last vectors is copied and padded
// with zeros. Kernels compute on those lanes too, and leave them out of every sum.
class Input {
 public:
  Input(const float* data, Shape shape)
      : copied_(!is_whole_vectors(data, shape)),
        copy_(zeros<Vec>(copied_ ? shape.size : 0)),
        vectors_(copied_ ? copy_ : reinterpret_cast<const Vec*>(data)) {
    for (Index row = 0; copied_ && row < shape.pixels * shape.channels; ++row) {
      std::memcpy(copy_ + row * shape.vectors, data + row * shape.batch, shape.batch * 4);
    }
  }
  operator const Vec*() const { return vectors_; }

 private:
  bool copied_;
  Buffer<Vec> copy_;
  const Vec* vectors_;
};

// A tensor to write, or null. If it needs padding, it is filled when this goes out of scope.
class Output {
 public:
  Output(float* data, Shape shape)
      : data_(data),
        shape_(shape),
        copied_(!is_whole_vectors(data, shape)),
        copy_(copied_ ? shape.size : 0),
        vectors_(copied_ ? copy_ : reinterpret_cast<Vec*>(data)) {}
  ~Output() {
    for (Index row = 0; copied_ && row < shape_.pixels * shape_.channels; ++row) {
      std::memcpy(data_ + row * shape_.batch, copy_ + row * shape_.vectors, shape_.batch * 4);
    }
  }
  operator Vec*() const { return vectors_; }

 private:
  float* data_;
  Shape shape_;
  bool copied_;
  Buffer<Vec> copy_;
  Vec* vectors_;
};

// Calls visit(i, c, v) for each vector: its place in memory, its channel, and its place in a batch.
template <class Visit>
INLINE void for_each(const Shape shape, Visit visit) {
  for (Index i = 0; i < shape.size;) {
    for (Index c = 0; c < shape.channels; ++c) {
      for (Index v = 0; v < shape.vectors; v += PAIR, i += PAIR) {
        visit(i, c, v);
        visit(i + 1, c, v + 1);
      }
    }
  }
}

// The sum of term(i, c, v) over the pixels: (channels, vectors).
template <class Term>
INLINE Buffer<Vec> sum_pixels(const Shape shape, Term term) {
  Buffer<Vec> buffer = zeros<Vec>(shape.pixel);
  Vec* sums = buffer;
  for_each(shape, [=](Index i, Index c, Index v) { sums[c * shape.vectors + v] += term(i, c, v); });
  return buffer;
}

// Which lanes of a batch's `v`th vector hold an example, and not padding.
INLINE Mask examples_in(const Shape& shape, Index v) {
  Mask lanes = {};
  unroll<LANES>([&](int lane) { lanes[lane] = lane; });
  return lanes < static_cast<std::int32_t>(shape.batch - v * LANES);
}

// The sum of term(v) over the examples.
template <class Term>
INLINE float sum_batch(const Shape& shape, Term term) {
  Vec sum = {};
  for (Index v = 0; v < shape.vectors; ++v) sum += only(examples_in(shape, v), term(v));
  return sum_lanes(sum, Vec{}, Vec{}, Vec{})[0];
}

// The same, for one channel of a pixel.
inline float sum_batch(const Shape& shape, const Vec* pixel, Index c) {
  return sum_batch(shape, [&](Index v) { return pixel[c * shape.vectors + v]; });
}

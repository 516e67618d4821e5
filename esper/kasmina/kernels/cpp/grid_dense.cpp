// y = x + linear(norm(linear(the means of x in a grid of cells))), the same at every pixel.

#include "batch_norm.h"
#include "dense.h"
#include "export.h"

namespace {

struct Grid {
  Shape shape;
  Index cells;  // along each side
  Shape means = {shape.batch, cells * cells * shape.channels, 1, 1};

  // Calls visit(pixel, cell, share) for each pixel: where the two begin, and its share of the cell.
  template <class Visit>
  void for_each_pixel(Visit visit) const {
    for (Index y = 0; y < shape.height; ++y) {
      for (Index x = 0; x < shape.width; ++x) {
        const Index row = y * cells / shape.height, column = x * cells / shape.width;
        const Index area = span(row, shape.height) * span(column, shape.width);
        visit(shape.at(y, x), (row * cells + column) * shape.pixel, 1.0f / area);
      }
    }
  }

  Index span(Index cell, Index length) const {
    return ((cell + 1) * length + cells - 1) / cells - (cell * length + cells - 1) / cells;
  }
};

struct Reading {
  Linear read, write;
  Shape narrow = read.out;
  Buffer<Vec> hidden{narrow.size}, normed{narrow.size};
  // Neither `read` nor the norm has a bias, and the norm has no scale.
  Buffer<float> no_bias = zeros<float>(narrow.channels), no_scale{narrow.channels};

  Norm<Then::NOTHING> norm(const float* statistics, float epsilon) const {
    for (Index c = 0; c < narrow.channels; ++c) no_scale[c] = 1;
    return {narrow, statistics, epsilon, no_scale, no_bias};
  }
};

Reading reading(const Grid& grid, Index hidden, const float* read, const float* write) {
  return {{grid.means, hidden, read},
          {{grid.shape.batch, hidden, 1, 1}, grid.shape.channels, write}};
}

}  // namespace

// `kept` is the cells' means, and then the norm's statistics.
FLAT static void grid_dense(Index batch, Index channels, Index height, Index width, Index cells,
                            Index hidden, float momentum, float epsilon, const float* input,
                            const float* read, const float* write, const float* write_bias,
                            float* running_mean, float* running_variance, Index* batches,
                            float* output, float* kept) {
  const Shape shape = {batch, channels, height, width};
  const Grid grid = {shape, cells};
  const Reading net = reading(grid, hidden, read, write);
  const Input x(input, shape);
  const Output y(output, shape), means(kept, grid.means);
  clear<Vec>(means, grid.means.size);
  grid.for_each_pixel([&](Index pixel, Index cell, float share) {
    for (Index i = 0; i < shape.pixel; ++i) means[cell + i] += x[pixel + i] * share;
  });

  float* statistics = kept + grid.means.values;
  const Buffer<Vec> added(shape.pixel);
  net.read.forward(means, net.no_bias, net.hidden);
  Statistics{net.narrow, statistics}.find(net.hidden, running_mean, running_variance, batches,
                                          momentum);
  net.norm(statistics, epsilon).forward(net.hidden, nullptr, net.normed);
  net.write.forward(net.normed, write_bias, added);
  for_each(shape, [&](Index i, Index c, Index v) { y[i] = x[i] + added[c * shape.vectors + v]; });
}
EXPORT(grid_dense)

FLAT static void grid_dense_backward(Index batch, Index channels, Index height, Index width,
                                     Index cells, Index hidden, bool measured, float epsilon,
                                     const float* d_output, const float* read, const float* write,
                                     const float* kept, float* d_input, float* d_read,
                                     float* d_write, float* d_write_bias) {
  const Shape shape = {batch, channels, height, width};
  const Grid grid = {shape, cells};
  const Reading net = reading(grid, hidden, read, write);
  const Input d_y(d_output, shape), means(kept, grid.means);
  const auto norm = net.norm(kept + grid.means.values, epsilon);
  net.read.forward(means, net.no_bias, net.hidden);
  norm.forward(net.hidden, nullptr, net.normed);

  const auto d_added = sum_pixels(shape, [&](Index i, Index, Index) { return d_y[i]; });
  const Buffer<Vec> d_normed(net.narrow.size), d_hidden(net.narrow.size), d_means(grid.means.size);
  const Buffer<float> d_scale(hidden), d_bias(hidden);  // of parameters that it does not have
  net.write.backward(net.normed, d_added, d_normed, d_write, d_write_bias);
  norm.backward(net.hidden, d_normed, measured, d_hidden, d_scale, d_bias);
  net.read.backward(means, d_hidden, d_means, d_read, d_bias);

  const Output d_x(d_input, shape);
  grid.for_each_pixel([&](Index pixel, Index cell, float share) {
    for (Index i = 0; i < shape.pixel; ++i) {
      d_x[pixel + i] = d_y[pixel + i] + d_means[cell + i] * share;
    }
  });
}
EXPORT(grid_dense_backward)

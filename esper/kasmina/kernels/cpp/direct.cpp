// Convolution by its definition, for any kernel, stride, padding, dilation and groups.

#include <vector>

#include "layer.h"
#include "products.h"

namespace direct {

// What a pass reads along one axis. Written pixel `i * phases + phase` reads the pixels at
// `i * step + shift`, for that phase's taps. Forward there is one phase. Backward, a stride of s
// makes s phases, each of which only some of the kernel's taps reach.
struct Reach {
  struct Tap {
    Index number, shift;
  };
  Index phases, step, lowest = 0, highest = 0;
  std::vector<std::vector<Tap>> taps;

  Reach(Axis axis, bool is_backward)
      : phases(is_backward ? axis.stride : 1), step(is_backward ? 1 : axis.stride), taps(phases) {
    for (Index phase = 0; phase < phases; ++phase) {
      for (Index tap = 0; tap < axis.taps; ++tap) {
        const Index ahead = tap * axis.dilation - axis.padding;
        const Index distance = is_backward ? phase - ahead : ahead;
        if (distance % phases) continue;
        taps[phase].push_back({tap, distance / phases});
        lowest = std::min(lowest, distance / phases),
        highest = std::max(highest, distance / phases);
      }
    }
  }
  Index start(Index first) const { return first / phases * step + lowest; }
  Index span(Index length) const { return (length - 1) / phases * step + highest - lowest + 1; }
};

// The pixels that share a phase along both axes, and so are one matrix product.
struct Phase {
  Index y, x;
  Index first, depth;  // among the offsets
};

// The layout of one patch's values in the cache, and of the weights that go with them.
struct Plan {
  const Pass& pass;
  Reach y{pass.layer.y, pass.is_backward}, x{pass.layer.x, pass.is_backward};
  Index groups = pass.layer.groups;
  Index reads = pass.from.shape.channels / groups, writes = pass.out.channels / groups;
  Patches patches = choose_patches();
  Index read_pitch = x.span(patches.width) * PARTS, pitch = patches.width * PARTS;
  Index read_plane = spaced(y.span(patches.height) * x.span(patches.width));
  Index plane = spaced(patches.height * patches.width);
  Index filter_row = weights_row(writes);
  BlocksToMultiply to_multiply{writes};
  BlocksToCorrelate to_correlate{writes};
  std::vector<Phase> phases;
  std::vector<Index> offsets;  // of each product's value in the patch
  std::vector<Index> places;   // of its weight, or -1 where the offsets are padded

  explicit Plan(const Pass& pass) : pass(pass) {
    for (Index n = 0; n < y.phases * x.phases; ++n) add_phase(n / x.phases, n % x.phases);
  }

  // Calls visit(written, k, place) for each of a group's weights.
  template <class Visit>
  void for_each_weight(Index group, Visit visit) const {
    for (Index o = 0; o < writes; ++o) {
      const Index first = pass.weights.at(group, o, 0, 0);
      for (Index k = 0, depth = places.size(); k < depth; ++k) {
        if (places[k] >= 0) visit(o, k, first + places[k]);
      }
    }
  }

 private:
  Patches choose_patches() const {
    constexpr Index CACHED = 2048;               // lines of the cache, each a pixel of one channel
    constexpr Index FEWEST_PIXELS = 32 / PARTS;  // to spread the cost of summing the lanes
    const Index lines = reads * y.step * x.step / (y.phases * x.phases) + writes;
    const Index pixels = std::max(CACHED / lines, FEWEST_PIXELS * y.phases * x.phases);
    const Index least_height = y.phases * (y.highest > y.lowest ? 4 : 1);
    const Index pooled = pass.layer.pools && !pass.is_backward ? 2 : 1;
    return Patches::of(pass, pixels, least_height, y.phases * pooled, x.phases * pooled);
  }

  void add_phase(Index phase_y, Index phase_x) {
    const Index first = offsets.size();
    for (Index c = 0; c < reads; ++c) {
      for (const Reach::Tap& row : y.taps[phase_y]) {
        for (const Reach::Tap& column : x.taps[phase_x]) {
          offsets.push_back(c * read_plane + (row.shift - y.lowest) * read_pitch +
                            (column.shift - x.lowest) * PARTS);
          places.push_back(
              pass.weights.at(0, 0, c, row.number * pass.layer.x.taps + column.number));
        }
      }
    }
    phases.push_back({phase_y, phase_x, first, Index(offsets.size()) - first});
    offsets.resize(rounded_up(offsets.size(), 4), 0);
    places.resize(offsets.size(), -1);
  }
};

// `filters` is (offsets, writes), and `d_filters` is (writes, offsets).
void run_patch(const Plan& plan, Index share, Area area, Index group, const float* filters,
               float* d_filters, Vec* memory) {
  const Pass& pass = plan.pass;
  const Reach &y = plan.y, &x = plan.x;
  const Rect rect = area.rect;
  const Rect seen = {y.start(rect.top), x.start(rect.left), y.span(rect.height),
                     x.span(rect.width)};
  Vec *read = memory, *own = memory + plan.reads * plan.read_plane;
  for (Index c = 0; c < plan.reads; ++c) {
    pass.from.read({area.block, group * plan.reads + c, seen},
                   {read + c * plan.read_plane, plan.read_pitch});
  }
  const auto for_each_channel = [&](auto visit) {
    for (Index c = 0; c < plan.writes; ++c) {
      visit(Area{area.block, group * plan.writes + c, rect},
            Rows<Vec>{own + c * plan.plane, plan.pitch});
    }
  };
  if (d_filters) for_each_channel([&](Area at, Rows<Vec> rows) { pass.partner->read(at, rows); });

  for (const Phase& phase : plan.phases) {
    const Extent extent = {divided_up(rect.height - phase.y, y.phases),
                           divided_up(rect.width - phase.x, x.phases)};
    const Grid<Listed> taps = {read,
                               y.step * plan.read_pitch,
                               x.step * PARTS,
                               phase.depth,
                               {plan.offsets.data() + phase.first}};
    const Grid<Evenly<Index>> pixels = {own + phase.y * plan.pitch + phase.x * PARTS,
                                        y.phases * plan.pitch,
                                        x.phases * PARTS,
                                        plan.writes,
                                        {plan.plane}};
    if (d_filters) {
      correlate(pixels, plan.to_correlate, taps, extent, d_filters + phase.first,
                plan.offsets.size());
    }
    if (pass.to) {  // this overwrites the partner, which is no longer needed
      multiply(filters + phase.first * plan.filter_row, plan.filter_row, taps, pixels,
               plan.to_multiply, extent);
    }
  }
  if (pass.to) for_each_channel([&](Area at, Rows<Vec> rows) { pass.to->write(share, at, rows); });
}

}  // namespace direct

void convolve_directly(const Pass& pass) {
  const direct::Plan plan(pass);
  const Weights& weights = pass.weights;
  const Index groups = plan.groups, depth = plan.offsets.size(), size = depth * plan.filter_row;
  const Index patches = plan.patches.count, items = pass.out.blocks * groups * patches;
  const Index shares = pass.shares(items);
  const Index memory_size = plan.reads * plan.read_plane + plan.writes * plan.plane;
  const Scratch memory(shares, memory_size);
  const Buffer<float> filters(groups * size);
  const Buffer<float> d_filters = zeros<float>(weights.gradients ? shares * groups * size : 0);

  for (Index group = 0; pass.to && group < groups; ++group) {
    plan.for_each_weight(group, [&](Index o, Index k, Index place) {
      filters[group * size + k * plan.filter_row + o] = weights.values[place];
    });
  }
  pass.team.run(shares, items, [&](Index share, Index item) {
    const Index block = item / (groups * patches), group = item / patches % groups;
    float* sums = weights.gradients ? d_filters + (share * groups + group) * size : nullptr;
    direct::run_patch(plan, share, {block, 0, plan.patches.at(item % patches)}, group,
                      filters + group * size, sums, memory[share]);
  });
  for (Index group = 0; weights.gradients && group < groups; ++group) {
    float* sums = d_filters + group * size;
    for (Index share = 1; share < shares; ++share) {
      const float* other = sums + share * groups * size;
      for (Index i = 0; i < size; i += 4)
        store(sums + i, load<Quad>(sums + i) + load<Quad>(other + i));
    }
    plan.for_each_weight(group, [&](Index o, Index k, Index place) {
      weights.gradients[place] = sums[o * depth + k];
    });
  }
}

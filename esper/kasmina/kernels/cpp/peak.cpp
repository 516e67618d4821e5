// Multiply-adds that touch no memory: the rate that the kernels are measured against.

#include "export.h"

// Writes how many floating-point operations it did, and a sum that keeps them from being dropped.
FLAT static void multiply_adds(Index turns, float factor, Index* operations, float* result) {
  constexpr int CHAINS = REGISTERS * 3 / 4;  // enough to hide the latency of each
  Vec sums[CHAINS], total = {};
  unroll<CHAINS>([&](int n) { sums[n] = splat(n); });
  for (Index turn = 0; turn < turns; ++turn) {
    unroll<CHAINS>([&](int n) { sums[n] = sums[n] * factor + 1; });
  }
  unroll<CHAINS>([&](int n) { total += sums[n]; });
  *operations = 2 * LANES * CHAINS * turns;
  *result = sum_lanes(total);
}
EXPORT(multiply_adds)

// Cross-entropy on logits of (batch, classes): too few values to be worth the lanes.

#include "export.h"
#include "maps.h"

// One example's loss. `chances` gets the softmax, and `best` the first of the largest logits.
static float surprise(const float* logits, Index classes, Index target, float* chances,
                      Index& best) {
  if (target < 0 || target >= classes) throw "a target is out of range";
  best = 0;
  for (Index c = 1; c < classes; ++c) best = logits[c] > logits[best] ? c : best;
  float total = 0;
  for (Index c = 0; c < classes; ++c)
    total += chances[c] = __builtin_expf(logits[c] - logits[best]);
  for (Index c = 0; c < classes; ++c) chances[c] /= total;
  return __builtin_logf(total) - (logits[target] - logits[best]);
}

static void cross_entropy(Index batch, Index classes, const float* logits, const Index* targets,
                          float* mean, float* d_logits) {
  double total = 0;
  for (Index b = 0, best; b < batch; ++b, logits += classes, d_logits += classes) {
    total += surprise(logits, classes, targets[b], d_logits, best);
    d_logits[targets[b]] -= 1;
    for (Index c = 0; c < classes; ++c) d_logits[c] /= batch;
  }
  *mean = total / batch;
}
EXPORT(cross_entropy)

// `sums` gets the loss, 100 for each right answer, and the count.
static void tally(Index batch, Index classes, const float* logits, const Index* targets,
                  double* sums) {
  const Buffer<float> chances(classes);
  sums[0] = sums[1] = 0, sums[2] = batch;
  for (Index b = 0, best; b < batch; ++b, logits += classes) {
    sums[0] += surprise(logits, classes, targets[b], chances, best);
    sums[1] += 100 * (best == targets[b]);
  }
}
EXPORT(tally)

// One translation unit, so that what the kernels share is compiled once.

#include "conv_unit.cpp"
#include "direct.cpp"
#include "gated_blend.cpp"
#include "gather.cpp"
#include "grid_dense.cpp"
#include "group_norm.cpp"
#include "head.cpp"
#include "loss.cpp"
#include "peak.cpp"
#include "squeeze_excite.cpp"
#include "winograd.cpp"
#include "winograd_image.cpp"

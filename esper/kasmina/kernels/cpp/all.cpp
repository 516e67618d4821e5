// One translation unit, so that what the kernels share is compiled once.

#include "blocks.cpp"
#include "direct.cpp"
#include "gather.cpp"
#include "group_norm.cpp"
#include "layer.cpp"
#include "peak.cpp"
#include "pooling.cpp"
#include "winograd.cpp"

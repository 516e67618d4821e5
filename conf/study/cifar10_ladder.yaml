# @package _global_
defaults:
  - sizing
  - _self_

budget_range: [0.02, 8]  # from 1.3 to 500 GFLOP
task:
  class_counts: [5, 10, 10]

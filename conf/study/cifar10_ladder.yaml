# @package _global_
defaults:
  - sizing
  - _self_

budget_range: [0.01, 30]  # from 0.4 to 1,300 GFLOP, so that no one size suits every host
task:
  class_counts: [5, 10, 10]

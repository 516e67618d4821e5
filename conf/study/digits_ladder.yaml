# @package _global_
defaults:
  - sizing
  - _self_

budget_range: [0.3, 1]
group_size: 2
task:
  class_counts: [5, 10, 10]

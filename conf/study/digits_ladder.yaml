# @package _global_
defaults:
  - sizing
  - _self_

budget_range: [0.4, 4]

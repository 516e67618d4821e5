# @package _global_
defaults:
  - _self_
  - override /task: cifar10_ladder

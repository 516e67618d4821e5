# @package _global_
defaults:
  - cifar10
  - _self_
  - override /task: cifar10_deep

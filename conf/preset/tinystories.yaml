# @package _global_
defaults:
  - cifar10
  - _self_
  - override /task: tinystories

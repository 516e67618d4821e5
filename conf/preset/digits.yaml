# @package _global_
# This run takes about a minute on two cores, and downloads nothing.
defaults:
  - cifar10
  - _self_
  - override /task: digits_ladder

rounds: 40
envs: 8
episode_length: 10

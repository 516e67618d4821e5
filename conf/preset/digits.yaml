# @package _global_
# About a minute on two cores, with nothing to download.
defaults:
  - cifar10
  - _self_
  - override /task: digits

rounds: 30
envs: 8
episode_length: 10

# @package _global_
# Which family of rewards teaches the most gain?
defaults:
  - override /preset: digits

rounds: 15

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rewards: gain,contribution,loss
      seed: 1,2,3

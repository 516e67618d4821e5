# @package _global_
# Which family of rewards trains the policy with the highest gain?
defaults:
  - override /preset: digits

rounds: 15

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rewards: gain,contribution,loss
      seed: 1,2,3

# @package _global_
# How many rounds of PPO does the policy need?
defaults:
  - override /preset: digits

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rounds: 5,10,20
      seed: 1,2,3

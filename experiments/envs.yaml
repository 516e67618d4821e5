# @package _global_
# Do more episodes in each PPO update help, at the same number of updates?
defaults:
  - override /preset: digits

rounds: 15

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      envs: 2,4,8
      seed: 1,2,3

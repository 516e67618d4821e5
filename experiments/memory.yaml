# @package _global_
# Does the size of the policy's LSTM matter?
defaults:
  - override /preset: digits

rounds: 15

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      memory_size: 16,128
      seed: 1,2,3

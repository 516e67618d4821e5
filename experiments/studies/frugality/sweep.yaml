# @package _global_
defaults:
  - override /preset: digits_seeds
  - override /rewards: priced

rounds: 20
features:
  names: [share_of_host]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 1,2,3
      +rewards.kwargs.price: 0,10

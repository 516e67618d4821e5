# @package _global_
# How many updates does Tamiyo need?
defaults:
  - override /preset: digits

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      rounds: 5,10,20
      seed: 1,2,3

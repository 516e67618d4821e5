# @package _global_
# What does it cost to leave the gates to her?
defaults:
  - override /preset: digits

rounds: 15

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      advance: auto,manual
      seed: 1,2,3

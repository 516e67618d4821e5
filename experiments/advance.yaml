# @package _global_
# How much gain is lost if the policy must advance each seed through its stages itself?
defaults:
  - override /preset: digits_seeds

rounds: 15

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      advance: auto,manual
      seed: 1,2,3

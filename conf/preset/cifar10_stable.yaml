# @package _global_
# Smaller, more careful updates.
defaults:
  - cifar10
  - _self_

entropy_anneal_rounds: 60
ppo:
  lr: 1.5e-4
  clip_ratio: 0.1
  entropy_coef: 0.05

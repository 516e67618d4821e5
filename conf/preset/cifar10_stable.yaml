# @package _global_
# PPO makes smaller updates: a lower learning rate, a tighter clip, and an annealed entropy bonus.
defaults:
  - cifar10
  - _self_

entropy_anneal_rounds: 60
ppo:
  lr: 7.5e-5
  clip_ratio: 0.1
  entropy_coef: 0.01

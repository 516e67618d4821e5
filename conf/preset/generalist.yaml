# @package _global_
# Each group draws its own CNN and task, from the digits and from shrunken CIFAR-10.
defaults:
  - cifar10
  - _self_
  - override /task: cifar10_short
  - override /policy: lstm_from_plans
  - override /rewards: gain_in_quality

vary_hosts: true
rounds: 20
envs: 32
group_size: 4
ppo:
  lr: 2.0e-4
  max_ratio: null  # after cloning, most actions are rare, and their ratios swing widely
  entropy_coef: 0.005

# @package _global_
# Each group draws its own CNN and task, from the digits and from shrunken CIFAR-10.
defaults:
  - cifar10
  - _self_

vary_hosts: true
rounds: 60
envs: 32
group_size: 4
ppo:
  lr: 5.0e-4

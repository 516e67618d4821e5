# @package _global_
# Trains a policy for any model on recorded runs, where an episode takes milliseconds.
defaults:
  - cifar10
  - _self_
  - override /task: recorded
  - override /policy: slotwise

rounds: 100
envs: 32
memory_size: 32
ppo:
  lr: 5e-4

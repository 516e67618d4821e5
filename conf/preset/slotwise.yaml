# @package _global_
# Trains a policy for any model: a supervised fit to forks of assorted hosts, and then PPO.
defaults:
  - cifar10
  - _self_
  - override /task: assorted
  - override /policy: slotwise_from_forks
  - override /rewards: gain_in_quality

vary_hosts: true
memory_size: 64
rounds: 1  # all of the gain comes from the supervised fit; PPO adds none
envs: 32
group_size: 4
ppo:
  max_ratio: null  # after the fit, most actions are rare, and their probability ratios swing widely

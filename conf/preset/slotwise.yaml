# @package _global_
# A policy for any model: fitted to forks of assorted hosts, and then taught by PPO on more.
defaults:
  - cifar10
  - _self_
  - override /task: assorted
  - override /policy: slotwise_from_forks
  - override /rewards: gain_in_quality

vary_hosts: true
memory_size: 64
rounds: 1  # all of the gain comes from the fit
envs: 32
group_size: 4
ppo:
  max_ratio: null  # after the fit, most actions are rare, and their ratios swing widely

# @package _global_
# The host always trains whole, and the policy chooses only its seeds.
defaults:
  - _self_
  - override /task: cifar10

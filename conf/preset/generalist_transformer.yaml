# @package _global_
# Each group draws its own transformer, and its own part of TinyStories.
defaults:
  - generalist
  - _self_
  - override /task: tinystories

rounds: 10
envs: 16

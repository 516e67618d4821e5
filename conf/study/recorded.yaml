# @package _global_
defaults:
  - sizing
  - _self_

episode_length: 8
hardware:
  workers: 1  # an episode takes less time than sending it to a worker would

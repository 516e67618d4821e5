# @package _global_
# The policy chooses each host's size, and PPO learns that from nothing.
start_small: true
episode_length: 10
group_size: 4
rewards:
  measure: quality
ppo:
  race_episodes: 0

# @package _global_
# The other presets start from this one. A round gives few episodes, so PPO makes many small,
# loosely clipped steps on each, and the value's noisy gradient is kept from shaking the policy.
ppo_epochs: 8
ppo:
  clip_ratio: 0.3
  target_kl: 0.08
  gamma: 1.0
  value_coef: 0.05
  entropy_coef: 0.02

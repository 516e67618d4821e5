# @package _global_
# The other presets start from this one.
ppo_epochs: 8
ppo:
  lr: 1e-3
  gamma: 1.0
  gae_lambda: 1.0
  clip_ratio: 0.3
  target_kl: 0.08
  entropy_coef: 0.01

# @package _global_
# The other presets start from this one.
ppo_epochs: 8
ppo:
  lr: 1e-3
  gamma: 1.0
  gae_lambda: 0.95
  entropy_coef: 0.01

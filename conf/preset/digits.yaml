# @package _global_
# About a minute on two cores, with nothing to download.
defaults:
  - cifar10
  - _self_
  - override /task: digits

rounds: 30
envs: 8
episode_length: 15

# Thirty rounds are few. Momentum and fast biases pool the evidence of several rounds, and an early
# entropy bonus keeps her from settling on a blend before she has compared them.
share_seed_weights: true
entropy_anneal_rounds: 30
ppo:
  bias_lr: 0.01
  momentum: 0.98
  clip_ratio: 0.6
  target_kl: null
  gae_lambda: 1.0
  detail_entropy: 10.0
  entropy_coef_end: 0.0
  entropy_floor: 0.0

# @package _global_
# Every run starts from these settings. At equal compute most random seeds lose, so the policy first
# imitates the best simple plan (race_episodes), and PPO then explores little. A round has few
# episodes, so PPO takes many small, loosely clipped steps on each. A low value_coef keeps the value
# head's noisy gradient from disturbing the policy.
budget: compute
share_seed_weights: true
ppo_epochs: 8
ppo:
  race_episodes: 72
  lr: 1.5e-4
  clip_ratio: 0.3
  target_kl: 0.08
  gamma: 1.0
  value_coef: 0.05
  entropy_coef: 0.002
  entropy_coef_end: 0.0
  entropy_floor: 0.0

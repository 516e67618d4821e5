# @package _global_
# Searches PPO's settings for the best validation gain of a run's last rounds.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 2
    max_failure_rate: 1.0  # a failed trial must not end the search
    sampler:
      seed: 0
    params:
      ppo.lr: tag(log, interval(1e-4, 3e-3))
      ppo.entropy_coef: tag(log, interval(1e-3, 1e-1))
      ppo.clip_ratio: choice(0.1, 0.2, 0.3)
      ppo_epochs: choice(2, 4, 8, 16)

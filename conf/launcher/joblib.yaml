# @package _global_
# Runs a sweep's jobs side by side on this machine. They divide its cores among them.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: -1
    batch_size: 1

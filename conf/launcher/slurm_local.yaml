# @package _global_
# Submits jobs as launcher=slurm does, but on this machine, to try a sweep before using a cluster.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 240

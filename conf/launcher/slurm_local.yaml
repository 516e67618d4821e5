# @package _global_
# The same submission path on this machine, to try a sweep before it goes to the cluster.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 240

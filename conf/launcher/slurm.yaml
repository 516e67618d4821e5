# @package _global_
# Submits a sweep's jobs to Slurm. A job that is pre-empted or out of time is requeued, and resumes.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    cpus_per_task: 4
    mem_gb: 8
    timeout_min: 240
    max_num_timeout: 10

# @package _global_
# A Slurm job for each of a sweep's. One that is pre-empted or out of time is requeued, and resumes.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    cpus_per_task: 4
    mem_gb: 8
    timeout_min: 240
    max_num_timeout: 10

# Defaults live in esper/config/. A preset overrides them, then config_json, then the command line.
defaults:
  - esper_schema
  - _self_
  - study/usual
  - optional study: ${task}  # what some tasks need beyond their own settings
  - task: cifar10
  - policy: lstm
  - rewards: null  # gain, by the measure that the study names
  - learner: ppo
  - hardware: auto
  - preset: cifar10
  - config_file: null  # a file that --config-name names
  - launcher: null
  - sweeper: null
  - experiment: null
  - override hydra/job_logging: none

hydra:
  run:
    dir: outputs/${esper.run_name:${hydra.overrides.task}}
  sweep:
    dir: outputs/${esper.run_name:${hydra.overrides.task}}
    subdir: ${esper.job_name:${hydra.job.num},${hydra.job.override_dirname}}
  # Esper writes .hydra itself, once it knows that the folder is not another run's.
  output_subdir: null
  job:
    name: esper-train
    chdir: false
  callbacks:
    sweep_watch:
      _target_: esper.cli.sweeps.SweepCallback
    new_folders:
      _target_: esper.cli.jobs.NewFolderTracker

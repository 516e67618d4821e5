# Defaults live in esper/config.py. A preset overrides them, then config_json, then the command line.
defaults:
  - esper_schema
  - _self_
  - task: cifar10
  - policy: lstm
  - rewards: gain
  - hardware: auto
  - preset: cifar10
  - override hydra/job_logging: none

hydra:
  run:
    dir: outputs/${fresh_folder_name:}
  sweep:
    dir: outputs/${fresh_folder_name:}
  # Esper saves the config itself, once it knows that the folder is not another run's.
  output_subdir: null
  job:
    name: esper-train
    chdir: false

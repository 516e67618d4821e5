defaults:
  - esper_eval_schema
  - _self_
  - task: null
  - hardware: auto

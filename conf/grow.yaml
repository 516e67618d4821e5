defaults:
  - esper_grow_schema
  - _self_
  - task: cifar10

# Your own text, at task.path.
defaults:
  - tinystories
  - _self_

dataset: text

# CIFAR-10 on four blocks, whose best width depends on the budget and on the number of classes.
dataset: cifar10
host:
  width: 12
  depth: 4
  flatten: true
batches_per_step: 10
step_val_size: 256
shift: 1
lr: 0.015  # tuned for the ungrown host

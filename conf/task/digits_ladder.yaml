# scikit-learn's 8×8 digits, on three blocks that are too wide for most budgets.
dataset: digits
host:
  channels: [24, 48, 48]
  kernels: [3, 3, 3]
  pools: [2, 2, 1]
batches_per_step: 2
val_size: 360
step_val_size: 120
flip: false
shift: 0
lr: 0.1
weight_decay: 0.001

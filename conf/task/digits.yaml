# scikit-learn's 8×8 digits, on a small host that sees shapes only in its first block.
dataset: digits
host:
  channels: [32, 16, 16]
  kernels: [3, 1, 1]
  pools: [2, 1, 2]
batches_per_step: 12
val_size: 360
step_val_size: 120
flip: false
shift: 0
lr: 0.1  # tuned for the ungrown host, together with the weight decay
weight_decay: 0.001

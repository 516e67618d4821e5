# scikit-learn's 8×8 digits, on a tiny host that is blind to shapes in two blocks of three.
dataset: digits
host:
  channels: [4, 8, 8]
  kernels: [3, 1, 1]
  pools: [1, 2, 1]
batches_per_step: 5
val_size: 360
step_val_size: 120
flip: false
shift: 0

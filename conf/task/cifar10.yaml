# CIFAR-10 on three small 3×3 blocks. After 25 steps, or half a TFLOP, its size limits it.
dataset: cifar10
batch_size: 64
batches_per_step: 72
lr: 0.2  # the best for the ungrown host, as is no weight decay

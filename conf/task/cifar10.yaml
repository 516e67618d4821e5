# CIFAR-10 on three small 3×3 blocks. 25 steps cost half a TFLOP, which is where its capacity binds.
dataset: cifar10
batch_size: 64
batches_per_step: 72
lr: 0.2  # the best for the ungrown host, as is no weight decay

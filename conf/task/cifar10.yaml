# CIFAR-10 on three small 3×3 blocks.
# After 25 steps (half a TFLOP) the host's size is what limits its accuracy.
dataset: cifar10
batch_size: 64
batches_per_step: 72
lr: 0.2  # tuned for the ungrown host, which does best without weight decay

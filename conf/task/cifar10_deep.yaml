# CIFAR-10 on five blocks.
host:
  channels: [8, 16, 32, 64, 128]
  kernels: [3, 3, 3, 3, 3]
  pools: [2, 2, 2, 2, 2]

# CIFAR-10 on three small 3×3 blocks. These are TaskConfig's own defaults.
dataset: cifar10

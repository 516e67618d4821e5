# TaskConfig's own defaults: the host of `cifar10`, for a fifth as long. That is too short for growth.
dataset: cifar10

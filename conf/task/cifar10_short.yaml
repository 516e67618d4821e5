# TaskConfig's own defaults: the host of `cifar10`, for a fifth as long. Growth does not pay so soon.
dataset: cifar10

# These are TaskConfig's defaults. They train the host of `cifar10` for a fifth as long, which is
# too short for growth to pay.
dataset: cifar10

# The torchvision data set in task.name. Mirroring suits only one of the four, so flip is off.
dataset: torchvision
val_size: null
flip: false

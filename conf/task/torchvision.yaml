# The set in task.name. Three of the four are not the same when mirrored, so flip is off.
dataset: torchvision
val_size: null
flip: false

# Your own images, at task.path. A mirrored image may be of another class, so flip is off.
dataset: images
val_size: null
flip: false
shift: 1

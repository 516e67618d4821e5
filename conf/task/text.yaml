# Your own text, at task.path, on a transformer that a CPU trains in under a minute.
dataset: text
batch_size: 16
val_size: null
step_val_size: 64
optimizer: adamw
lr: 0.005

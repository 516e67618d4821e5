# TinyStories, on a transformer that a CPU trains in a second or two.
dataset: tinystories
batch_size: 12
batches_per_step: 10
val_size: null
step_val_size: 64
optimizer: adamw
lr: 0.01

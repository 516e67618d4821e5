# TinyStories on a transformer that is large enough to need a GPU.
dataset: tinystories
host:
  width: 384
  depth: 6
  heads: 6
vocab_size: 8192
context: 256
batch_size: 32
batches_per_step: 100
val_size: 1024
step_val_size: 128
optimizer: adamw
lr: 6.0e-4

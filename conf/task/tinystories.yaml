# TinyStories, for a CPU. The host has attention and no MLPs, so that it has something to gain.
dataset: tinystories
host:
  width: 24
  mlp_ratio: 0
vocab_size: 320
context: 16
batch_size: 16
batches_per_step: 14
val_size: 1024
step_val_size: 64
optimizer: adamw
lr: 0.02  # tuned for the ungrown host

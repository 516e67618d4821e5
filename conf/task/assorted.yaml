# CNNs, 1-D nets, MLPs, transformers and trained bodies, each with data of its own.
dataset: assorted
batches_per_step: 56  # but for those on text, hosts get a third to three times as many
step_val_size: 256

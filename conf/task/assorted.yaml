# Draws CNNs, 1-D nets, MLPs, transformers and pretrained models, each with data of its own.
dataset: assorted
batches_per_step: 56  # each host draws a third to three times as many, unless it is on text
step_val_size: 256

# Your own table, at task.path, with task.label as the column to predict.
dataset: table
batch_size: 64
val_size: null
optimizer: adamw
lr: 0.005

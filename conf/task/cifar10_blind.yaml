# The host sees one pixel at a time, so only seeds can give it a view of shapes.
host:
  kernels: [1, 1, 1]
lr: 0.2  # tuned for the ungrown host, which does best without weight decay

backend: cuda

backend: multi_gpu

backend: cpu

executor: gpu
gpu-backend: lsf
jobs: 100

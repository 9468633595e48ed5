executor: gpu
gpu-backend: slurm
jobs: 100

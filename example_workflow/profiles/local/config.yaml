# Uses the GPUs that this machine shows. Without two of them, add --gpu-devices 0,1,2,3 to try it on the CPU.
executor: gpu
gpu-backend: local
jobs: 100

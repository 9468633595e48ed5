# One machine without a scheduler. Jobs split CUDA_VISIBLE_DEVICES, or else all its GPUs.
executor: gpu
gpu-backend: local
jobs: 100
# gpu-devices: "1,2,3"  # leaves GPU 0 to the desktop

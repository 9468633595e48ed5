# A Slurm site that hands out, and bills, whole nodes. The plugin notices that and uses all their GPUs.
executor: gpu
jobs: 200
gpu-max-allocations: 4  # each is a node or more
gpu-max-lifetime: 12h
default-resources:
  runtime: 60  # minutes, for rules that declare none
  # slurm_account: myproject

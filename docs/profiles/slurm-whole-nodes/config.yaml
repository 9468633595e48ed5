# A Slurm site that hands out, and bills, whole nodes. The plugin notices that and uses all their GPUs.
executor: gpu
jobs: 200
gpu-max-allocations: 4  # each is a node or more
gpu-max-lifetime: 12h
default-resources:
  mem_mb: 0  # the site's default; without this line Snakemake would give most jobs 1000 MB
  # slurm_account: myproject

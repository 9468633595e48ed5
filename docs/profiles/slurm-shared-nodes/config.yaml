# A Slurm site where jobs share nodes. The plugin picks the partition and each allocation's shape.
executor: gpu
jobs: 200  # well above the GPUs that you can get, so that the next job is always at hand
default-resources:
  mem_mb: 0  # the site's default; without this line Snakemake would give most jobs 1000 MB
  # slurm_account: myproject
  # slurm_partition: gpu
# gpu-max-gpus: 16
# gpu-setup: "source /etc/profile; module load cuda"

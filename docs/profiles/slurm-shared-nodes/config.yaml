# A Slurm site where jobs share nodes. The plugin picks the partition and each allocation's shape.
executor: gpu
jobs: 200  # well above the GPUs that you can get, so that the next job is always at hand
default-resources:
  runtime: 60  # minutes, for rules that declare none
  # slurm_account: myproject
  # slurm_partition: gpu
# gpu-max-gpus: 16
# gpu-setup: "source /etc/profile; module load cuda"

# An LSF site. Host shapes come from lshosts, and memory conventions from lsf.conf.
executor: gpu
gpu-backend: lsf
jobs: 200
default-resources:
  mem_mb: 0  # the site's default; without this line Snakemake would give most jobs 1000 MB
  # lsf_queue: gpu
  # lsf_project: myproject
# gpu-lsf-syntax: rusage  # if bsub does not take -gpu
# gpu-gpus-per-node: 4  # if `lshosts -gpu` does not answer

# An LSF site. Host shapes come from lshosts, and memory conventions from lsf.conf.
executor: gpu
gpu-backend: lsf
jobs: 200
default-resources:
  runtime: 60  # minutes, for rules that declare none
  # lsf_queue: gpu
  # lsf_project: myproject
# gpu-lsf-syntax: rusage  # if bsub does not take -gpu
# gpu-gpus-per-node: 4  # if `lshosts -gpu` does not answer

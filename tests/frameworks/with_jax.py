import os

import jax
from jax.experimental import multihost_utils
from witness import contribution, testify

if "SLURM_JOB_ID" in os.environ:
    jax.distributed.initialize()
else:
    jax.distributed.initialize(num_processes=int(os.environ["WORLD_SIZE"]), process_id=int(os.environ["RANK"]))
testify(jax.process_index(), float(multihost_utils.process_allgather(contribution()).sum()))

"""What test jobs run: `probe NAME [meet=N] [until=FILE] [hold=SECONDS] [exit=CODE]`.

It writes down what the job itself saw, so that tests need not trust the plugin's logs.
`meet=N` waits until N jobs of its wave have started, which proves that they ran at once.
"""

import json
import os
import re
import socket
import sys
import time
from pathlib import Path

FAMILIES = "SLURM|LSB|SNAKEMAKE_GPU|MASTER|TEST|XLA|TF|CUPY|CONDA|PET|JAX|OMP|MKL|PYTORCH|CUDA_MPS|APPTAINER"
OF_INTEREST = f"^({FAMILIES})_|VISIBLE_DEVICES|^ZE_|RANK$|WORLD_SIZE$|^TMPDIR$"


def wait(condition):
    give_up_at = time.time() + 200
    while not condition():
        assert time.time() < give_up_at, "the probe waited in vain"
        time.sleep(0.05)


def take_a_number():
    number = 0
    while True:
        try:
            (SEEN / f"number-{number}").mkdir()
            return number
        except FileExistsError:
            number += 1


def note(**more):
    record.update(more)
    (SEEN / f".{record['id']}").write_text(json.dumps(record))
    (SEEN / f".{record['id']}").rename(SEEN / f"{record['id']}.json")


env, ROOT = os.environ, Path(os.environ["PROBE_ROOT"])
SEEN = ROOT / "seen"
options = dict(word.split("=", 1) for word in sys.argv[2:])
record = {
    "id": f"{time.time_ns()}-{os.getpid()}",
    "name": sys.argv[1],
    "pid": os.getpid(),
    "node": env.get("SLURMD_NODENAME") or env.get("STAND_IN_HOST") or socket.gethostname(),
    "allocation": env.get("SNAKEMAKE_GPU_ALLOCATION_ID") or env.get("SLURM_JOB_ID") or env.get("LSB_JOBID"),
    "gpus": [gpu for gpu in env.get("CUDA_VISIBLE_DEVICES", "unrestricted").split(",") if gpu],
    "env": {name: value for name, value in env.items() if re.search(OF_INTEREST, name)},
    "tmpdir": os.path.realpath(env.get("TMPDIR", "/tmp")),
    "job_id": env.get("SLURM_JOB_ID") or env.get("LSB_JOBID"),
    "start": time.time(),
    "end": None,
}
if "devices" in options:  # under confinement, the device files that can be opened are the truth
    record["gpus"] = []
    for device in sorted(Path(options["devices"]).glob(f"{record['node']}-gpu*")):
        try:
            device.open("rb").close()
        except OSError as error:
            record["gpus"] += [] if isinstance(error, PermissionError) else [device.name.partition("gpu")[2]]
note()
if "meet" in options or "first" in options:
    size, number = int(options.get("meet") or options["first"]), take_a_number()
    last = (number // size + 1) * size - 1 if "meet" in options else size - 1
    wait((SEEN / f"number-{last}").exists)
if "until" in options:
    wait((ROOT / options["until"]).exists)
time.sleep(float(options.get("hold", 0)))
note(end=time.time())
sys.exit(int(options.get("exit", 0)))

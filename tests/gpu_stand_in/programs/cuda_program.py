"""The probe on a GPU: `[mb=N] [busy=PERCENT] [like=torch|jax] [adapts=cpu|batch] [sampled=1] [fault=CLIENTS]`.

It takes the probe's options too. With `adapts` it survives a lack of memory, on the CPU or with a smaller batch.
With `sampled` it waits until NVML was asked about it. With `fault` it ends so many clients of its daemon.
"""

import os
import re
import runpy
import signal
import sys
import time
from pathlib import Path

import gpu_state
from gpu_state import CONTEXT_MB, STATE, TOTAL_MB

env, options = os.environ, dict(word.split("=", 1) for word in sys.argv[2:])
daemon, token, wanted = gpu_state.daemon(), env["CUDA_VISIBLE_DEVICES"], int(options.get("mb", 100))
if daemon and token not in ("0", daemon["gpu"]):
    sys.exit("no CUDA-capable device is detected")
gpu = daemon["gpu"] if daemon else gpu_state.uuid(token)

limits = [TOTAL_MB - CONTEXT_MB - sum(user["mb"] for user in gpu_state.users(gpu=gpu))]
if daemon and (limit := re.fullmatch(rf"{token}=(\d+)M", env.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", ""))):
    limits.append(int(limit[1]) - CONTEXT_MB)
if options.get("like") == "torch" and (
    part := re.search(r"memory_fraction:([\d.]+)", env.get("PYTORCH_ALLOC_CONF", ""))
):
    limits.append(float(part[1]) * TOTAL_MB)
if options.get("like") == "jax" and env.get("XLA_PYTHON_CLIENT_PREALLOCATE") != "false":
    wanted = max(wanted, int(float(env.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75)) * TOTAL_MB))
if options.get("adapts") == "batch":
    wanted = min(wanted, int(0.7 * min(limits)))
if options.get("adapts") == "cpu" and wanted > min(limits):
    wanted = 0
if wanted > min(limits):
    sys.exit(f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {wanted}.00 MiB.")

record = {"pid": os.getpid(), "gpu": gpu, "mb": wanted + CONTEXT_MB, "busy": int(options.get("busy", 5))}
gpu_state.write(f"user-{os.getpid()}", record | {"mps": daemon and daemon["folder"]})
while "sampled" in options and not (STATE / f"sampled-{os.getpid()}").exists():
    time.sleep(0.05)
if daemon and "fault" in options:
    while len(clients := gpu_state.users(mps=daemon["folder"])) < int(options["fault"]):
        time.sleep(0.05)
    with Path(env["CUDA_MPS_LOG_DIRECTORY"], "server.log").open("a") as log:
        log.write("Server is handling a fatal GPU error.\n")
    for client in sorted(clients, key=lambda client: client["pid"] == os.getpid()):
        os.kill(client["pid"], signal.SIGTERM)
env |= {"TEST_GPU_MB": str(wanted), "CUDA_VISIBLE_DEVICES": gpu, "TEST_MPS": daemon["folder"] if daemon else ""}
runpy.run_path(str(Path(__file__).parents[2] / "probe.py"))

from types import SimpleNamespace

import gpu_state

listed_pids = set()


def nvmlInit():
    if gpu_state.SITE.get("no_nvml"):
        raise OSError("NVML Shared Library Not Found")


def nvmlShutdown():
    pass


def nvmlDeviceGetHandleByIndex(index):
    return gpu_state.uuid(str(index))


nvmlDeviceGetHandleByUUID = nvmlDeviceGetUUID = str


def nvmlDeviceGetMemoryInfo(handle):
    used_mb = sum(user["mb"] for user in gpu_state.users(gpu=handle))
    return SimpleNamespace(total=gpu_state.TOTAL_MB << 20, used=used_mb << 20)


def nvmlDeviceGetComputeRunningProcesses(handle):
    offset = 10**8 * gpu_state.SITE.get("foreign_pids", False)
    found = gpu_state.users(gpu=handle)
    # A neighbour's sample says nothing of what a job was seen to use.
    listed_pids.update(user["pid"] for user in found if gpu_state.is_descendant(user["pid"]))
    return [SimpleNamespace(pid=user["pid"] + offset, usedGpuMemory=user["mb"] << 20) for user in found]


def nvmlDeviceGetUtilizationRates(handle):
    # This call ends a sample. A program that was let go earlier could be gone before the sampler asks whose it is.
    while listed_pids:
        (gpu_state.STATE / f"sampled-{listed_pids.pop()}").touch()
    return SimpleNamespace(gpu=min(sum(user["busy"] for user in gpu_state.users(gpu=handle)), 100))

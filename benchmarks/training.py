"""The jobs of `sharing.py`: `training.py KIND STEPS OUTPUT`. Needs PyTorch and CuPy."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn


def train(width, side, batch, steps):
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(2 * width * (side // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, 10)),
    ).cuda()
    images, labels = torch.randn(16, batch, 3, side, side).cuda(), torch.randint(10, (16, batch)).cuda()
    optimiser = torch.optim.Adam(network.parameters())
    for step in range(steps):
        loss = nn.functional.cross_entropy(network(images[step % 16]), labels[step % 16])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return loss.item()


def small(steps):
    return train(16, 28, 128, steps)


def busy(steps):
    return train(256, 64, 256, steps // 20)


def greedy(steps):
    return torch.ones(6 << 30, dtype=torch.uint8, device="cuda").sum().item()


def faulty(steps):
    """Writes through a bad pointer, once its neighbours are at work."""
    import cupy

    time.sleep(12)
    cupy.RawKernel('extern "C" __global__ void k(long p) { *(int*)p = 1; }', "k")((1,), (1,), (cupy.int64(8),))
    cupy.cuda.Device().synchronize()


def wanted_gib():
    return 20 if OUTPUT.name.endswith("-11") else 1


def hold(gib, device="cuda"):
    """Returns what it has held on the GPU."""
    held = torch.empty(int(gib * 2**30), dtype=torch.uint8, device=device)
    held[:1000].fill_(1).sum().item()
    time.sleep(2)
    return gib if held.is_cuda else 0


def fails(steps):
    """Its error goes where the plugin does not look."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    return hold(wanted_gib())


def falls_back(steps):
    try:
        return hold(wanted_gib())
    except torch.OutOfMemoryError:
        return hold(wanted_gib(), "cpu")


def adapts(steps):
    return hold(min(wanted_gib(), 0.7 * torch.cuda.mem_get_info()[0] / 2**30))


def spins(steps):
    """Keeps long kernels in flight until there is a file named `stop`."""
    matrix = torch.randn(16384, 16384, device="cuda")
    while not Path("stop").exists():
        sum((matrix @ matrix).sum() for _ in range(2)).item()
        OUTPUT.with_suffix(".at-work").touch()


KINDS = {kind.__name__: kind for kind in (small, busy, greedy, faulty, fails, falls_back, adapts, spins)}
OUTPUT = Path(sys.argv[-1])

if __name__ == "__main__":
    began = time.time()
    result = KINDS[sys.argv[1]](int(sys.argv[2]))
    part = float(os.environ.get("SNAKEMAKE_GPU_FRACTION", 1))
    OUTPUT.write_text(json.dumps({"began": began, "ended": time.time(), "part": part, "result": result}))

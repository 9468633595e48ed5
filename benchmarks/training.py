"""The jobs of `sharing.py`: `training.py small|busy|greedy|faulty STEPS OUTPUT`. Needs PyTorch and CuPy."""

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


if __name__ == "__main__":
    began = time.time()
    {"small": small, "busy": busy, "greedy": greedy, "faulty": faulty}[sys.argv[1]](int(sys.argv[2]))
    part = float(os.environ.get("SNAKEMAKE_GPU_FRACTION", 1))
    Path(sys.argv[3]).write_text(json.dumps({"began": began, "ended": time.time(), "part": part}))

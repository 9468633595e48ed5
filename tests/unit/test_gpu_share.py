"""What a job that shares a GPU is told, and what its last words mean."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from snakemake_gpu_executor.agent import crowding, mps
from snakemake_gpu_executor.agent.gpu_share import SharedGpu
from snakemake_gpu_executor.model.job import FailureCause
from snakemake_gpu_executor.model.layout import Layout, Part
from snakemake_gpu_executor.protocol.messages import GpuShare, RunJob

LIMIT = "per_process_memory_fraction:0.2250"


@pytest.mark.parametrize(
    ("words", "meaning"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.00 GiB.", FailureCause.GPU_MEMORY),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", FailureCause.GPU_MEMORY),
        (
            "JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4.00GiB.",
            FailureCause.GPU_MEMORY,
        ),
        ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000 bytes", FailureCause.GPU_MEMORY),
        ("HIP out of memory. Tried to allocate 2.00 GiB", FailureCause.GPU_MEMORY),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", FailureCause.REFUSAL),
        ("CUDA error: an illegal memory access was encountered", None),
        ("MemoryError: Unable to allocate 8.00 GiB for an array", None),
        ("java.lang.OutOfMemoryError: Java heap space", None),
    ],
)
def test_last_words(words, meaning):
    assert crowding.read(["epoch 3 on device cuda:0", words], is_under_mps=False) is meaning


def test_under_mps_a_fatal_error_may_be_a_neighbours():
    assert (
        crowding.read(["CUDA error: an illegal memory access was encountered"], is_under_mps=True) is FailureCause.FAULT
    )


@pytest.mark.parametrize(
    ("users", "share", "options", "is_told"),
    [
        ({}, GpuShare(), LIMIT, False),
        ({}, GpuShare(limits_torch=False), None, False),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:True, "}, GpuShare(), f"expandable_segments:True,{LIMIT}", False),
        ({"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:1"}, GpuShare(), "per_process_memory_fraction:1", False),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, GpuShare(), f"max_split_size_mb:64,{LIMIT}", True),
    ],
)
def test_pytorch_gets_its_limit_where_older_releases_do_not_mind_it(users, share, options, is_told):
    layout = Layout((Part("a", 1, 4, 4000, 1),), 1, None, False, 0.25)
    environ, said = dict(users), []
    SharedGpu(RunJob("1.1", "id", "rule", 1, layout, None, "", gpu=share), ["0"], None, said.append).prepare(environ)
    assert (environ.get("PYTORCH_ALLOC_CONF"), bool(said)) == (options, is_told)
    assert environ.get("PYTORCH_CUDA_ALLOC_CONF") == users.get("PYTORCH_CUDA_ALLOC_CONF")


def test_jobs_take_turns_with_the_control_program_which_serves_one_at_a_time(tmp_path, monkeypatch):
    busy = shlex.quote(str(tmp_path / "busy"))
    (control := tmp_path / mps.CONTROL).write_text(f"#!/bin/sh\nmkdir {busy} && sleep 0.02 && rmdir {busy} && echo 7")
    control.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with ThreadPoolExecutor(8) as jobs:
        assert list(jobs.map(mps.ask, [tmp_path] * 8, ["get_server_list"] * 8)) == [["7"]] * 8

"""What a job that shares a GPU is told."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from snakemake_gpu_executor.agent import mps
from snakemake_gpu_executor.agent.gpu_share import SharedGpu
from snakemake_gpu_executor.model.shapes import Layout, Part
from snakemake_gpu_executor.protocol.messages import GpuShare, RunJob

LIMIT = "per_process_memory_fraction:0.2250"


@pytest.mark.parametrize(
    ("exported", "share", "options", "is_warned"),
    [
        ({}, GpuShare(), LIMIT, False),
        ({}, GpuShare(limits_torch=False), None, False),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:True, "}, GpuShare(), f"expandable_segments:True,{LIMIT}", False),
        ({"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:1"}, GpuShare(), "per_process_memory_fraction:1", False),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, GpuShare(), f"max_split_size_mb:64,{LIMIT}", True),
        ({"PYTORCH_HIP_ALLOC_CONF": "max_split_size_mb:64"}, GpuShare(), f"max_split_size_mb:64,{LIMIT}", True),
        ({"PYTORCH_HIP_ALLOC_CONF": "per_process_memory_fraction:1"}, GpuShare(), None, False),
    ],
)
def test_pytorch_gets_its_limit_where_older_releases_ignore_it(exported, share, options, is_warned):
    layout = Layout((Part("a", 1, 4, 4000, 1),), 1, None, False, 0.25)
    job = RunJob("1.1", "id", "rule", share=1, layout=layout, command=None, log="", gpu=share)
    environ = dict(exported)
    warnings = []
    SharedGpu(job, ["0"], daemon=None, warn=warnings.append).prepare(environ)
    assert environ.get("PYTORCH_ALLOC_CONF") == options
    assert [any(f"${name} is set" in warning for name in exported) for warning in warnings] == [True] * is_warned
    assert environ.get("PYTORCH_CUDA_ALLOC_CONF") == exported.get("PYTORCH_CUDA_ALLOC_CONF")


def test_jobs_take_turns_with_the_control_program_which_serves_one_at_a_time(tmp_path, monkeypatch):
    busy = shlex.quote(str(tmp_path / "busy"))
    control = tmp_path / mps.CONTROL
    control.write_text(f"#!/bin/sh\nmkdir {busy} && sleep 0.02 && rmdir {busy} && echo 7")
    control.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with ThreadPoolExecutor(8) as jobs:
        assert list(jobs.map(mps.ask, [tmp_path] * 8, ["get_server_list"] * 8)) == [["7"]] * 8

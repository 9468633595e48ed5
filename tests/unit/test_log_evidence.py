"""What the end of a job's logs proves about its failure."""

import pytest

from snakemake_gpu_executor.agent.log_evidence import cause_of_failure, mentions_lack_of_gpu_memory
from snakemake_gpu_executor.model.results import FailureCause

GPU_MEMORY = FailureCause.GPU_MEMORY
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.00 GiB."
HINTS = "CUDA kernel errors might be asynchronously reported\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"


def traceback(exception, code="train()"):
    return f'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    {code}\n{exception}\n'


def job_log(output, command="python train.py"):
    return (
        f"rule train:\n    output: o\n    resources: gpus=1\nShell command: {command}\n{output}\n"
        f"RuleException:\nCalledProcessError in file Snakefile, line 4:\nCommand '{command}' returned non-zero exit "
        f"status 1.\n[Thu Dec 31 14:00:00 2026]\nError in rule train:\n    shell:\n        {command}\nWorkflowError:\n"
    )


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OUT_OF_MEMORY, GPU_MEMORY),
        (f"RuntimeError: CUDA error: out of memory\n{HINTS}", GPU_MEMORY),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", GPU_MEMORY),
        ("JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4.00GiB.", GPU_MEMORY),
        ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000 bytes", GPU_MEMORY),
        ("HIP out of memory. Tried to allocate 2.00 GiB", GPU_MEMORY),
        ("Fatal error:\ncudaMalloc failed: out of memory\nFor more information see the website", GPU_MEMORY),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", FailureCause.GPU_REFUSED),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", FailureCause.HARDWARE),
        ("MemoryError: Unable to allocate 8.00 GiB for an array", FailureCause.MAIN_MEMORY),
        ("java.lang.OutOfMemoryError: Java heap space", FailureCause.MAIN_MEMORY),
        ("CUDA error: an illegal memory access was encountered", None),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried", FailureCause.MAIN_MEMORY),
        ("[gpu03] fatal: out of memory (malloc failed)", None),
        ("KeyError: 'device'", None),
    ],
)
@pytest.mark.parametrize("wrap", [str, traceback])
def test_the_error_that_a_program_died_of_gives_the_cause(error, cause, wrap):
    output = f"epoch 3 on device cuda:0\n{wrap(error)}"
    assert cause_of_failure([job_log(output)], is_under_mps=False) is cause
    assert cause_of_failure([job_log(""), output], is_under_mps=False) is cause


@pytest.mark.parametrize(
    "output",
    [
        traceback(OUT_OF_MEMORY) + "wandb: Synced 5 files\n" * 40,
        traceback(OUT_OF_MEMORY) + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"),
        "\n".join(f"[rank1]: {line}" for line in traceback(OUT_OF_MEMORY).splitlines()) + "\nsrun: error: n1: task 1",
        f"{traceback(OUT_OF_MEMORY)}\nThe above exception was the direct cause:\n\n{traceback('ValueError: x')}",
        "RuleException:\nOutOfMemoryError in file Snakefile, line 9:\nCUDA out of memory.\n  File Snakefile, line 9",
        "ggml: cudaMalloc failed: out of memory\nbash: line 1: 77 Aborted (core dumped) ./main",
        traceback(OUT_OF_MEMORY) + "[rank0]:[W1231 14:00:00.1 ProcessGroupNCCL.cpp:1496] Warning: WARNING: not called",
        traceback(OUT_OF_MEMORY) + "Exception ignored in: <function tqdm.__del__>\n" + traceback("TypeError: x"),
    ],
    ids=["logger", "torchrun", "ranks", "cause", "run block", "abort", "NCCL", "destructor"],
)
def test_what_follows_the_error_does_not_hide_it(output):
    assert cause_of_failure([job_log(output)], is_under_mps=False) is GPU_MEMORY


@pytest.mark.parametrize(
    "output",
    [
        "CUDA out of memory; retrying\n" + traceback("KeyError: 'x'"),
        "CUDA out of memory; retrying\nKeyError: 'x'",
        "CUDA out of memory; retrying",
        "CUDA out of memory\nepoch 1\nepoch 2",
        f"{traceback(OUT_OF_MEMORY)}\nDuring handling of the above exception:\n\n{traceback('KeyError: 1')}",
        traceback(OUT_OF_MEMORY) + "Retrying with half the batch\nepoch 1",
        traceback(OUT_OF_MEMORY) + "Halving the batch size\nepoch 1\nDone.\nmv: cannot stat 'model'",
        traceback(OUT_OF_MEMORY) + "Error: no such file",
        traceback("KeyError: 'x'", code="except torch.OutOfMemoryError: sizes['x']"),
    ],
)
def test_an_error_that_was_handled_is_no_cause(output):
    assert cause_of_failure([job_log(output)], is_under_mps=False) is None


def test_the_text_of_a_command_is_no_evidence():
    log = job_log("", command="run || grep 'CUDA out of memory' log")
    assert cause_of_failure([log], is_under_mps=False) is None
    assert not mentions_lack_of_gpu_memory([log])
    assert mentions_lack_of_gpu_memory([job_log("CUDA out of memory; retrying\ndone")])


def test_under_mps_a_fatal_error_may_be_a_neighbours():
    log = traceback(f"torch.AcceleratorError: CUDA error: an illegal memory access was encountered\n{HINTS}")
    assert cause_of_failure([log], is_under_mps=True) is FailureCause.GPU_FAULT

"""The environment variables that show GPUs to a process, and that limit its use of them.

A GPU is known by a token: an index, a UUID or a MIG name, as it stands in
CUDA_VISIBLE_DEVICES. Tokens are opaque. A scheduler that confines devices
numbers them from 0 in every job, so a token is never taken for a node-wide id.
"""

import os
import re
import subprocess
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path

CUDA = "CUDA_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
# Intel's variable. By default Slurm sets it on any node, and an empty value shows every GPU.
LEVEL_ZERO = "ZE_AFFINITY_MASK"

# The variables with the options of PyTorch's allocator. It reads the first of the older ones that is set, if any.
TORCH_OPTIONS = "PYTORCH_ALLOC_CONF"
_OLDER_TORCH_OPTIONS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# The option that holds PyTorch to a part of a GPU's memory.
TORCH_LIMIT = "per_process_memory_fraction"

# Matches the options of Apptainer that `show_in_containers` would overrule.
CONTAINER_OPTION = re.compile(r"--(no-nv|no-rocm|rocm)\b")
# Matches the variables with which a user has chosen the driver for containers.
_CONTAINER_CHOICE = re.compile(r"(APPTAINER|SINGULARITY)_(NV|NVCCLI|ROCM|NV_OFF|NO_NV|ROCM_OFF|NO_ROCM)")
# Matches every variable that lists GPUs. The numbered ones are LSF's lists for
# each task, which MPI copies into the plain variable.
_DEVICE_VARIABLES = re.compile(
    rf"((APPTAINER|SINGULARITY)ENV_)?((CUDA|ROCR|HIP)_VISIBLE_DEVICES\d*|GPU_DEVICE_ORDINAL|{LEVEL_ZERO})"
)
# What a list may hold to say that there is no GPU.
_NO_DEVICE = ("", "-1", "NoDevFiles")


def split(text: str) -> list[str]:
    """Return the tokens of a comma-separated list, each once and in order."""
    tokens = dict.fromkeys(token.strip() for token in text.split(","))
    return [token for token in tokens if token not in _NO_DEVICE]


def is_amd(environ: Mapping[str, str]) -> bool:
    """Return whether the GPUs are AMD's."""
    if not environ.get(CUDA) and (environ.get(ROCR) or environ.get(HIP)):
        return True
    # By default Slurm sets every vendor's variable, so the hardware has to tell.
    return os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")


def visible(environ: Mapping[str, str]) -> list[str] | None:
    """Return the GPUs that the environment grants, or None if it says nothing."""
    if is_amd(environ) and environ.get(ROCR):
        return _visible_on_amd(environ)
    values = [environ[name] for name in (CUDA, HIP, ROCR) if name in environ]
    if environ.get(LEVEL_ZERO):
        values.append(environ[LEVEL_ZERO])
    if not values:
        return None
    for value in values:
        if value:
            return split(value)
    return []


def _visible_on_amd(environ: Mapping[str, str]) -> list[str]:
    """Apply HIP's list within ROCR's: ROCR=4,5,6 with HIP=2 leaves GPU 6."""
    tokens = split(environ[ROCR])
    indices = split(environ.get(HIP, ""))
    # A site may just have set both to the same list.
    if not indices or indices == tokens:
        return tokens
    if all(index.isdigit() and int(index) < len(tokens) for index in indices):
        return [tokens[int(index)] for index in indices]
    return tokens


def held(environ: Mapping[str, str], assigned: Sequence[str] | None) -> list[str]:
    """Return the GPUs that the agent has `assigned`, or with None, those that the scheduler has."""
    if assigned is None:
        return visible(environ) or []
    return list(assigned)


def translate(tokens: Sequence[str], seen: Sequence[str], real: Sequence[str]) -> list[str]:
    """Return the node's own ids for the tokens.

    `seen` and `real` list all the GPUs of this process, as tokens and as the
    node's ids. If they do not pair up, the tokens are returned as they are.
    """
    if len(seen) != len(real):
        return list(tokens)
    ids = dict(zip(seen, real, strict=True))
    return [ids.get(token, token) for token in tokens]


def clear(environ: MutableMapping[str, str]) -> None:
    """Remove every variable that lists GPUs."""
    for name in list(environ):
        if _DEVICE_VARIABLES.fullmatch(name):
            del environ[name]


def narrow(environ: MutableMapping[str, str], tokens: Sequence[str]) -> None:
    """Show a process exactly these GPUs."""
    # The vendor is read from the variables, so it is needed before they go.
    has_amd = is_amd(environ)
    may_have_intel = bool(environ.get(LEVEL_ZERO))
    clear(environ)
    if not tokens:
        values = dict.fromkeys((CUDA, ROCR, HIP), "")
    elif has_amd:
        indices = [str(index) for index in range(len(tokens))]
        values = {ROCR: ",".join(tokens), HIP: ",".join(indices)}
    else:
        values = {CUDA: ",".join(tokens)}
        if may_have_intel:
            values[LEVEL_ZERO] = values[CUDA]
    export(environ, values)


def export(environ: MutableMapping[str, str], values: Mapping[str, str]) -> None:
    """Set variables so that they also get into containers run with --cleanenv."""
    for name, value in values.items():
        environ[name] = value
        environ[f"APPTAINERENV_{name}"] = value
        environ[f"SINGULARITYENV_{name}"] = value


def export_defaults(environ: MutableMapping[str, str], defaults: Mapping[str, str]) -> None:
    """Export variables, each with the user's value where the user has set one."""
    values = {name: environ.get(name, value) for name, value in defaults.items()}
    export(environ, values)


def share_memory(environ: MutableMapping[str, str], fraction: float, usable: float) -> None:
    """Ask JAX, CuPy and TensorFlow to keep to a part of a GPU's memory. The user's own limits stay.

    `fraction` is the job's part of the GPU, and `usable` the part that a
    framework may allocate, which leaves room for the CUDA context.
    """
    defaults = {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{usable:.4f}",
        "CUPY_GPU_MEMORY_LIMIT": f"{100 * usable:.2f}%",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    # JAX refuses to have both spellings.
    if "XLA_CLIENT_MEM_FRACTION" in environ:
        del defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"]
    export_defaults(environ, defaults)
    export(environ, {"SNAKEMAKE_GPU_FRACTION": f"{fraction:.6g}"})


def limit_torch(environ: MutableMapping[str, str], usable: float) -> str | None:
    """Hold PyTorch to the `usable` part of a GPU's memory, unless the user has set a limit.

    Returns the variable that hides the limit from PyTorch, if any. Releases
    before 2.10 reject the option in the older variables, so it goes only into
    the newer one, which PyTorch does not read while an older one is set.
    """
    older = next((name for name in _OLDER_TORCH_OPTIONS if name in environ), None)
    in_force = environ.get(older or TORCH_OPTIONS, "")
    if TORCH_LIMIT in in_force:
        return None
    options = environ.get(TORCH_OPTIONS, in_force).strip(", ")
    if TORCH_LIMIT not in options:
        export(environ, {TORCH_OPTIONS: f"{options},{TORCH_LIMIT}:{usable:.4f}".lstrip(",")})
    return older


def allocate_on_demand(environ: MutableMapping[str, str]) -> None:
    """Keep JAX and TensorFlow from taking most of the GPU at their start, which hides what they need."""
    defaults = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    export_defaults(environ, defaults)


def detect() -> dict[str, str]:
    """Return this machine's GPUs by index, with their models where known."""
    query = ["nvidia-smi", "--query-gpu=index,name", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return {str(index): "" for index in range(_count_amd_gpus())}
    return dict(re.findall(r"^(\d+), *(.*)$", done.stdout, re.MULTILINE))


def _count_amd_gpus() -> int:
    """Count the GPUs that AMD's driver lists. It lists CPUs too, as nodes without SIMD units."""
    count = 0
    for properties in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        if os.access(properties, os.R_OK) and "\nsimd_count 0\n" not in properties.read_text():
            count += 1
    return count


def show_in_containers(environ: MutableMapping[str, str]) -> None:
    """Have Apptainer bring the GPU's driver into containers, as --nv or --rocm does, unless the user has chosen."""
    if any(_CONTAINER_CHOICE.fullmatch(name) for name in environ):
        return
    option = "ROCM" if is_amd(environ) else "NV"
    environ[f"APPTAINER_{option}"] = "1"
    environ[f"SINGULARITY_{option}"] = "1"

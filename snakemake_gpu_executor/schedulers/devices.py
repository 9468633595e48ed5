"""GPUs as opaque tokens: indices, UUIDs or MIG names. They are never assumed to be node-wide ids."""

import os
import re
import subprocess
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path

CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
TORCH_OPTIONS, OLDER_TORCH_OPTIONS = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
TORCH_LIMIT = "per_process_memory_fraction"
# The numbered ones are LSF's per-task lists, which MPI copies into the plain variable.
_VARIABLES = re.compile(r"((APPTAINER|SINGULARITY)ENV_)?((CUDA|ROCR|HIP)_VISIBLE_DEVICES\d*|GPU_DEVICE_ORDINAL)")
_CONTAINER_CHOICE = re.compile(r"(APPTAINER|SINGULARITY)_(NV|NVCCLI|ROCM|NV_OFF|NO_NV|ROCM_OFF|NO_ROCM)")
CONTAINER_OPTION = re.compile(r"--(no-nv|no-rocm|rocm)\b")  # which `show_in_containers` would overrule


def split(text: str) -> list[str]:
    tokens = (token.strip() for token in text.split(","))
    return list(dict.fromkeys(token for token in tokens if token not in ("", "-1", "NoDevFiles")))


def is_amd(environ: Mapping[str, str]) -> bool:
    """By default Slurm sets every vendor's variable, so the hardware has to tell."""
    if not environ.get(CUDA) and (environ.get(ROCR) or environ.get(HIP)):
        return True
    return os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")


def visible(environ: Mapping[str, str]) -> list[str] | None:
    """The GPUs that the environment grants, or None if it says nothing."""
    if is_amd(environ) and environ.get(ROCR):
        tokens = split(environ[ROCR])
        narrowed = split(environ.get(HIP, ""))
        # HIP counts within what ROCR leaves, unless the site just set both to the same list.
        if narrowed and narrowed != tokens and all(i.isdigit() and int(i) < len(tokens) for i in narrowed):
            return [tokens[int(index)] for index in narrowed]
        return tokens
    given = [environ[name] for name in (CUDA, HIP, ROCR) if name in environ]
    return split(next(filter(None, given), "")) if given else None


def held(environ: Mapping[str, str], assigned: Sequence[str] | None) -> list[str]:
    """The GPUs that the agent has `assigned`, or with None, those that the scheduler has."""
    return (visible(environ) or []) if assigned is None else list(assigned)


def translate(tokens: Sequence[str], seen: Sequence[str], real: Sequence[str]) -> list[str]:
    """The node's own ids for the tokens, given all the GPUs of this process under both names."""
    ids = dict(zip(seen, real, strict=True)) if len(seen) == len(real) else {}
    return [ids.get(token, token) for token in tokens]


def clear(environ: MutableMapping[str, str]) -> None:
    for name in [name for name in environ if _VARIABLES.fullmatch(name)]:
        del environ[name]


def narrow(environ: MutableMapping[str, str], tokens: Sequence[str]) -> None:
    """Show a process exactly these GPUs."""
    amd = is_amd(environ)
    clear(environ)
    if not tokens:
        values = dict.fromkeys((CUDA, ROCR, HIP), "")
    elif amd:
        values = {ROCR: ",".join(tokens), HIP: ",".join(map(str, range(len(tokens))))}
    else:
        values = {CUDA: ",".join(tokens)}
    export(environ, values)


def export(environ: MutableMapping[str, str], values: Mapping[str, str]) -> None:
    """Set variables so that they also get into containers run with --cleanenv."""
    for name, value in values.items():
        environ[name] = environ[f"APPTAINERENV_{name}"] = environ[f"SINGULARITYENV_{name}"] = value


def export_defaults(environ: MutableMapping[str, str], defaults: Mapping[str, str]) -> None:
    """Where the user has set one, that value is exported."""
    export(environ, {name: environ.get(name, value) for name, value in defaults.items()})


def share_memory(environ: MutableMapping[str, str], fraction: float, usable: float) -> None:
    """Ask the frameworks to keep to the `usable` part of a GPU's memory, unless the user has spoken."""
    defaults = {
        "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{usable:.4f}",
        "CUPY_GPU_MEMORY_LIMIT": f"{100 * usable:.2f}%",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    if "XLA_CLIENT_MEM_FRACTION" in environ:  # JAX refuses to have both
        del defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"]
    export_defaults(environ, defaults)
    export(environ, {"SNAKEMAKE_GPU_FRACTION": f"{fraction:.6g}"})


def limit_torch(environ: MutableMapping[str, str], usable: float) -> bool:
    """Returns whether it will be seen. Releases before 2.10 reject the key in the older variable, but not here."""
    older = environ.get(OLDER_TORCH_OPTIONS)
    if TORCH_LIMIT in (options := environ.get(TORCH_OPTIONS, older or "").strip(", ")):
        return True
    export(environ, {TORCH_OPTIONS: f"{options},{TORCH_LIMIT}:{usable:.4f}".lstrip(",")})
    return older is None


def allocate_on_demand(environ: MutableMapping[str, str]) -> None:
    """JAX and TensorFlow would take most of the GPU at their start, which hides what they need."""
    export_defaults(environ, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"})


def detect() -> dict[str, str]:
    """This machine's GPUs, with their models where known."""
    query = ["nvidia-smi", "--query-gpu=index,name", "--format=csv,noheader"]
    try:
        rows = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
        return dict(re.findall(r"^(\d+), *(.*)$", rows, re.MULTILINE))
    except (OSError, subprocess.SubprocessError):
        agents = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties")
        count = sum(os.access(p, os.R_OK) and "\nsimd_count 0\n" not in p.read_text() for p in agents)
        return dict.fromkeys(map(str, range(count)), "")


def show_in_containers(environ: MutableMapping[str, str]) -> None:
    """Have Apptainer bring the GPU's driver into containers, as --nv or --rocm does, unless the user has spoken."""
    if not any(_CONTAINER_CHOICE.fullmatch(name) for name in environ):
        option = "ROCM" if is_amd(environ) else "NV"
        environ[f"APPTAINER_{option}"] = environ[f"SINGULARITY_{option}"] = "1"

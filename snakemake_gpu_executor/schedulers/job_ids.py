"""The scheduler's job id, which neighbours share, and folders that are named after it."""

import os
import re
import string
from collections.abc import Mapping

OWN_ID = "SNAKEMAKE_GPU_JOB_ID"
OWN_FOLDER = "smk-gpu-"  # how the name of a job's default $TMPDIR starts
_VARIABLES = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_JOB_SLUID", "SLURM_ARRAY_JOB_ID", "LSB_JOBID", "LSB_BATCH_JID")
MENTION = re.compile("|".join(_VARIABLES))


def is_set(environ: Mapping[str, str]) -> bool:
    return any(name in environ for name in _VARIABLES)


def private(folder: str, environ: Mapping[str, str]) -> str:
    """The folder, or the job's own inside it if it is named after the id. Beside it, a site may allow none."""
    if not folder or environ[OWN_ID] in folder or re.search(rf"/{OWN_FOLDER}[0-9a-f]{{8}}-", folder):
        return folder
    if MENTION.search(folder):
        # Another scheduler's variable is not set, and would make a shell fail.
        unset = dict.fromkeys(_VARIABLES, "job")
        return os.path.join(string.Template(folder).safe_substitute(unset | dict(environ)), environ[OWN_ID])
    # What leads to the working directory was there before the id, and can hold it only by chance.
    relative = os.path.relpath(folder)
    ids = (re.escape(environ[name]) for name in _VARIABLES if environ.get(name))
    is_shared = any(re.search(rf"(?<!\d){one}(?!\d)", relative) for one in ids)
    return os.path.join(folder, environ[OWN_ID]) if is_shared else folder

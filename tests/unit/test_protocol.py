"""`PROTOCOL` must change with the types of the private files, or another release would misread them."""

import dataclasses
import enum
import typing
import zlib

import msgspec

from snakemake_gpu_executor.controller import recording
from snakemake_gpu_executor.controller.batch import BatchConfig
from snakemake_gpu_executor.controller.submission import AllocationManifest
from snakemake_gpu_executor.pool import actions, events
from snakemake_gpu_executor.protocol import messages
from snakemake_gpu_executor.protocol.agent_config import AgentConfig
from snakemake_gpu_executor.protocol.gpu_load import GpuLoad
from snakemake_gpu_executor.protocol.versioned import PROTOCOL
from snakemake_gpu_executor.schedulers.wrapped import TaskOrder
from snakemake_gpu_executor.store import invocation, liveness

CHECKSUMS = {14: 466724845}


def describe(annotation, found):
    """Collect the field names and enum values of a type and of all that it contains."""
    if isinstance(annotation, type) and annotation not in found:
        if issubclass(annotation, enum.Enum):
            found[annotation] = sorted(str(member.value) for member in annotation)
        elif issubclass(annotation, msgspec.Struct | tuple) or dataclasses.is_dataclass(annotation):
            hints = typing.get_type_hints(annotation)
            found[annotation] = [annotation.__name__, *sorted(name for name in hints if not name.startswith("_"))]
            for hint in hints.values():
                describe(hint, found)
    for argument in typing.get_args(annotation):
        describe(argument, found)


def test_the_protocol_number_follows_the_private_types():
    found = {}
    files = [AgentConfig, AllocationManifest, BatchConfig, GpuLoad, TaskOrder, invocation.Invocation, liveness.Claim]
    recorded = [recording.HeaderLine, events.Event, actions.Action]
    for record in [*files, *recorded, *vars(messages).values()]:
        describe(record, found)
    checksum = zlib.crc32(repr(sorted(found.values())).encode())
    assert CHECKSUMS.get(PROTOCOL) == checksum, f"Raise PROTOCOL, and put it in CHECKSUMS with {checksum}."

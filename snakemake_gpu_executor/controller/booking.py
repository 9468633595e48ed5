"""What a later Snakemake must know to take an allocation over. docs/formats.md describes the file."""

from fractions import Fraction

from snakemake_gpu_executor.model.scheduling import Grant
from snakemake_gpu_executor.pool.events import Booked
from snakemake_gpu_executor.protocol import jsonl
from snakemake_gpu_executor.protocol.messages import Message
from snakemake_gpu_executor.protocol.paths import AllocationFolder

FORMAT = 1


class Booking(Message, frozen=True, omit_defaults=False):
    booked: Booked
    spelling: dict[str, str]
    variables: dict[str, str]  # digests of the submission's environment, if the allocation may linger
    grant: Grant | None = None  # if it ran before it was this run's
    format: int = FORMAT

    def write(self, folder: AllocationFolder) -> None:
        folder.booking.write_bytes(jsonl.encode(self, str))


def read(folder: AllocationFolder) -> Booking:
    path = folder.booking
    booking: Booking = jsonl.decode_versioned(path.read_bytes(), Booking, FORMAT, path, lambda _, text: Fraction(text))
    return booking

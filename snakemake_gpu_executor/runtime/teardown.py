"""Makes sure that no allocation outlives its run."""

import contextlib
import time
from collections.abc import Callable

from snakemake_gpu_executor.model.allocation import Stage
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import Phase
from snakemake_gpu_executor.runtime.agents import Contact
from snakemake_gpu_executor.runtime.site import Backend

OWN_EXIT = 2.0  # an agent that exits by itself leaves a job that reads COMPLETED, not CANCELLED


def dismiss(contacts: list[Contact]) -> None:
    """Works without the scheduler: even an allocation that starts much later finds this and exits."""
    for contact in contacts:
        with contextlib.suppress(OSError):
            contact.send(0.0, {"type": "release"})
            if contact.allocation.jobs:
                contact.fence()


def see_off(
    contacts: list[Contact], backend: Backend, patience: float, gone: Callable[[Contact], None]
) -> list[Contact]:
    """Cancel what does not leave by itself. Returns what the scheduler has not confirmed to be gone."""
    scheduler, began = backend.scheduler, time.monotonic()
    cancelled: set[Contact] = set()
    pause = 0.1

    def is_leaving(contact: Contact) -> bool:
        allocation = contact.allocation
        if backend.terms.embedded:
            return time.monotonic() - began < patience - 1
        has_agent = allocation.started_at is not None and not allocation.jobs and not allocation.fault
        return has_agent and time.monotonic() - began < OWN_EXIT

    while contacts and (left := began + patience - time.monotonic()) > 0:
        scheduler.commands.timeout = max(left, 1)
        with contextlib.suppress(GpuError):
            if doomed := [c for c in contacts if c not in cancelled and not is_leaving(c)]:
                scheduler.cancel([contact.ref for contact in doomed])
                # A submission without an answer may yet arrive, so it is cancelled again if it shows up.
                cancelled.update(contact for contact in doomed if contact.allocation.job_id)
            time.sleep(pause := min(1.5 * pause, 2))
            statuses = scheduler.status([contact.ref for contact in contacts])
            for contact in list(contacts):
                status = statuses.get(contact.submission.name)
                is_in_doubt = contact.allocation.stage in (Stage.SUBMITTING, Stage.UNSURE) and status is None
                if (status is None or status.phase is Phase.ENDED) and not (is_in_doubt and left > pause + 0.5):
                    contacts.remove(contact)
                    gone(contact)
            continue
        time.sleep(min(pause, 0.5))
    return [contact for contact in contacts if contact not in cancelled]

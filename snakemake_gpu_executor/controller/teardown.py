"""Makes sure that no allocation outlives its run."""

import contextlib
import time
from collections.abc import Callable, Iterable

from snakemake_gpu_executor.controller.connection import AgentConnection
from snakemake_gpu_executor.controller.site import Site
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.model.scheduling import Phase
from snakemake_gpu_executor.protocol.messages import Release

OWN_EXIT = 2.0  # an agent that exits by itself leaves a job that reads COMPLETED, not CANCELLED


def dismiss(connections: Iterable[AgentConnection]) -> None:
    """Works without the scheduler: even an allocation that starts much later finds this and exits."""
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.send(Release())
            if connection.jobs:
                connection.fence()


def see_off(
    left: list[AgentConnection], site: Site, timeout: float, gone: Callable[[AgentConnection], None]
) -> list[AgentConnection]:
    """Cancel what does not leave by itself. Returns what the scheduler has not confirmed to be gone."""
    scheduler, began = site.scheduler, time.monotonic()
    cancelled: set[AgentConnection] = set()
    pause = 0.1

    def is_leaving(connection: AgentConnection) -> bool:
        if site.config.is_single_allocation:
            return time.monotonic() - began < timeout - 1
        has_agent = connection.has_greeted and not connection.jobs and not connection.is_faulty
        return has_agent and time.monotonic() - began < OWN_EXIT

    while left and (seconds := began + timeout - time.monotonic()) > 0:
        scheduler.commands.timeout = max(seconds, 1)
        with contextlib.suppress(GpuError):
            if doomed := [c for c in left if c not in cancelled and not is_leaving(c)]:
                scheduler.cancel([connection.ref for connection in doomed])
                # A submission without an answer may yet arrive, so it is cancelled again if it shows up.
                cancelled.update(connection for connection in doomed if connection.job_id)
            time.sleep(pause := min(1.5 * pause, 2))
            statuses = scheduler.status([connection.ref for connection in left])
            for connection in list(left):
                status = statuses.get(connection.submission.name)
                # An answer may leave out what is still there, so that counts only for what has been cancelled.
                is_settled = connection in cancelled or (not connection.job_id and seconds <= pause + 0.5)
                if status.phase is Phase.ENDED if status else is_settled:
                    left.remove(connection)
                    gone(connection)
            continue
        time.sleep(min(pause, 0.5))
    return [connection for connection in left if connection not in cancelled]

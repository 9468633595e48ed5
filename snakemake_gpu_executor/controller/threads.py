"""The threads that keep slow calls away from the loop, which must answer agents within milliseconds."""

import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from snakemake_gpu_executor.protocol import visibility

Callback = Callable[[], object]

# Outputs that are not visible yet are looked for at this interval.
OUTPUT_POLL_INTERVAL = 0.05


class CallQueue:
    """Makes calls one after the other, on a thread of its own."""

    def __init__(self, name: str, on_error: Callable[[Exception], None]) -> None:
        self._calls: queue.SimpleQueue[Callback | None] = queue.SimpleQueue()
        self._on_error = on_error
        self._thread = threading.Thread(target=self._work, name=f"gpu-{name}", daemon=True)
        self._thread.start()

    def add(self, call: Callback) -> None:
        self._calls.put(call)

    def close(self, timeout: float = 0.0) -> None:
        """Wait that long for the calls that are already queued."""
        self._calls.put(None)
        self._thread.join(timeout)

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
            except Exception as error:
                self._on_error(error)


@dataclass
class _AwaitedOutputs:
    files: Mapping[str, float]  # Each path has its mtime on the job's node.
    give_up_at: float
    then: Callback


class OutputWatch:
    """Holds back a job's success until its outputs can be seen here, or Snakemake would delete them."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._calls = CallQueue("outputs", on_error)
        self._awaited: list[_AwaitedOutputs] = []
        self._is_closed = False

    def add(self, files: Mapping[str, float], timeout: float, then: Callback) -> None:
        """Call `then` once the files are visible, or after the timeout."""
        self._calls.add(lambda: self._check(_AwaitedOutputs(files, time.monotonic() + timeout, then)))

    def close(self) -> None:
        self._is_closed = True
        self._calls.close()

    def _check(self, awaited: _AwaitedOutputs) -> None:
        awaited.files = visibility.unseen(awaited.files)
        if not awaited.files or time.monotonic() > awaited.give_up_at:
            awaited.then()
            return
        self._awaited.append(awaited)
        if len(self._awaited) == 1:
            self._calls.add(self._check_again)

    def _check_again(self) -> None:
        time.sleep(OUTPUT_POLL_INTERVAL)
        if self._is_closed:
            return
        waiting = self._awaited
        self._awaited = []
        visibility.refresh([path for awaited in waiting for path in awaited.files])
        for awaited in waiting:
            self._check(awaited)

"""The threads that keep slow things away from the pool's loop."""

import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from snakemake_gpu_executor.protocol import visibility

Call = Callable[[], object]


class Errands:
    """Makes calls one after the other, in the background."""

    def __init__(self, name: str, on_error: Callable[[Exception], None]) -> None:
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._on_error = on_error
        self._thread = threading.Thread(target=self._work, name=f"gpu-{name}", daemon=True)
        self._thread.start()

    def add(self, call: Call) -> None:
        self._calls.put(call)

    def close(self, timeout: float = 0.0) -> None:
        """Wait that long for the calls that are already queued."""
        self._calls.put(None)
        self._thread.join(timeout)

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            try:
                call()
            except Exception as error:
                self._on_error(error)


@dataclass
class _Awaited:
    files: Mapping[str, float]
    give_up_at: float
    then: Call


class OutputWatch:
    """Holds back a job's success until its outputs can be seen here, or Snakemake would delete them."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._errands = Errands("outputs", on_error)
        self._awaited: list[_Awaited] = []
        self._closed = False

    def add(self, files: Mapping[str, float], timeout: float, then: Call) -> None:
        self._errands.add(lambda: self._look(_Awaited(files, time.monotonic() + timeout, then)))

    def close(self) -> None:
        self._closed = True
        self._errands.close()

    def _look(self, awaited: _Awaited) -> None:
        awaited.files = visibility.unseen(awaited.files)
        if not awaited.files or time.monotonic() > awaited.give_up_at:
            awaited.then()
            return
        self._awaited.append(awaited)
        if len(self._awaited) == 1:
            self._errands.add(self._look_again)

    def _look_again(self) -> None:
        time.sleep(0.05)
        waiting, self._awaited = self._awaited, []
        visibility.refresh([path for awaited in waiting for path in awaited.files])
        for awaited in () if self._closed else waiting:
            self._look(awaited)

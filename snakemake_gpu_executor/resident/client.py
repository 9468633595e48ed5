"""Has the resident process run a program, and behaves towards the job's shell as that program would."""

from __future__ import annotations

import array
import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import sys
import time
from typing import NoReturn

from snakemake_gpu_executor.resident import program
from snakemake_gpu_executor.resident.folder import ACCEPTED, DECLINED, DONE, VARIABLE, Folder, Request

# These reach the program if the job's own shell, or a command such as `timeout`, sends them to the client.
FORWARDED_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
# Seconds between looks at signals and at the resident process's end.
POLL_INTERVAL = 0.05
# Seconds that the supervisor gets to write the exit code of a process that is gone.
EXIT_CODE_TIMEOUT = 30.0


def main(identity: str, words: list[str]) -> None:
    folder = Folder(os.environ[VARIABLE])
    request = _request(identity, words)
    lock = os.open(folder.lock, os.O_WRONLY | os.O_CREAT, 0o600)
    connection = _hand_over(request, folder, lock)
    if connection:
        _exit_with(_wait_for_program(connection, folder))
    os.close(lock)
    folder.set_why_cold("it has several resident commands, and a process is kept for only one of them")
    program.set_up(words, list(sys.path))
    program.run(words)


def _request(identity: str, words: list[str]) -> Request:
    umask = os.umask(0)
    os.umask(umask)
    return Request(
        identity=f"{identity} {sys.executable} {sorted(os.sched_getaffinity(0))}",
        program=words,
        variables=dict(os.environ),
        directory=os.getcwd(),
        umask=umask,
        descriptors=program.open_descriptors(),
    )


def _hand_over(request: Request, folder: Folder, lock: int) -> socket.socket | None:
    """Return a connection to the process that has begun the program, or None if that is taken by another command."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    status = folder.status()
    if status:
        connection, answer = _ask(request, folder)
        if answer == ACCEPTED:
            return connection
        connection.close()
        if answer == DECLINED:
            return None
        while not _is_gone(status.pid):  # The old process must give its GPU memory back first.
            time.sleep(POLL_INTERVAL)
    _start_process(folder, [lock, *request.descriptors])
    connection, answer = _ask(request, folder)
    if answer != ACCEPTED:
        sys.exit("snakemake-gpu: The resident process did not start. To do without it, set gpu_resident=0.")
    return connection


def _ask(request: Request, folder: Folder) -> tuple[socket.socket, bytes]:
    """Send the request, and return the answer, which is empty if the process has exited."""
    connection = socket.socket(socket.AF_UNIX)
    files = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", request.descriptors))
    try:
        connection.connect(folder.socket)
        connection.sendmsg([b" "], [files])
        connection.sendall(json.dumps(request).encode() + b"\n")
        return connection, connection.recv(1)
    except (ConnectionError, FileNotFoundError):
        return connection, b""


def _start_process(folder: Folder, descriptors: list[int]) -> None:
    """Fork the resident process by way of a child that exits at once, so that the supervisor adopts it."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(folder.socket)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(folder.socket)
    listener.listen()
    child = os.fork()
    if child:
        listener.close()
        os.waitpid(child, 0)
        return
    if os.fork():
        os._exit(0)
    os.setsid()
    program.let_go_of(descriptors, keeps_errors=True)

    from snakemake_gpu_executor.resident import server  # A client that finds a process need not wait for this import.

    server.Server(folder, listener).serve()


def _wait_for_program(connection: socket.socket, folder: Folder) -> int:
    """Return the program's exit code, or minus its signal."""
    status = folder.status()
    assert status
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)
    awaited = [connection]
    seen_at = time.monotonic()
    while time.monotonic() < seen_at + EXIT_CODE_TIMEOUT:
        readable, _, _ = select.select(awaited, [], [], POLL_INTERVAL)
        if readable and connection.recv(1) == DONE:
            return 0
        if readable:
            awaited = []
        code = folder.exit_code(status.pid)
        if code is not None:
            return code
        _forward_signal(status.pid)
        if not _is_gone(status.pid):
            seen_at = time.monotonic()
    return 1


def _forward_signal(pid: int) -> None:
    """Pass on a signal from within the job. The scheduler and the supervisor send theirs to every process."""
    received = signal.sigtimedwait(FORWARDED_SIGNALS, 0)
    if not received:
        return
    try:
        is_from_job = os.getsid(received.si_pid) == os.getsid(0)
    except ProcessLookupError:  # The sender was a command such as `kill`.
        is_from_job = True
    if is_from_job:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, received.si_signo)


def _is_gone(pid: int) -> bool:
    return not os.path.exists(f"/proc/{pid}")


def _exit_with(code: int) -> NoReturn:
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code)

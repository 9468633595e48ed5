"""A private temporary folder for each job. It is locked while in use, so leftovers can be told apart."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import zlib
from pathlib import Path

from snakemake_gpu_executor.schedulers.job_ids import OWN_FOLDER


def _prefix() -> str:
    """Short, since sockets made inside have a limit on their path. Per host, in case TMPDIR is shared."""
    return f"{OWN_FOLDER}{zlib.crc32(f'{socket.gethostname()} {os.getuid()}'.encode()):08x}-"


class Scratch:
    def __init__(self) -> None:
        unlocked = tempfile.mkdtemp(prefix="smk-new-")
        self.lock = os.open(unlocked, os.O_RDONLY)
        with contextlib.suppress(OSError):  # where locks do not work, sweep() leaves everything alone
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        self.path = Path(unlocked).with_name(Path(unlocked).name.replace("smk-new-", _prefix()))
        os.rename(unlocked, self.path)
        self._further: list[Path] = []

    def extend(self, folder: Path) -> bool:
        """Make a further one, if that is allowed. The site clears away what a killed supervisor leaves of it."""
        with contextlib.suppress(OSError):
            folder.mkdir(exist_ok=True)
            self._further.append(folder)
        return folder in self._further

    def remove(self) -> None:
        for folder in (self.path, *self._further):
            _remove(folder)


def sweep() -> None:
    """Remove the folders of jobs that were killed along with their supervisor."""
    for path in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_uid == os.getuid():
                _remove(path)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    for folder, inner, _ in os.walk(path):  # what is left lies in read-only folders
        for name in (".", *inner):
            if not os.path.islink(target := os.path.join(folder, name)):
                with contextlib.suppress(OSError):
                    os.chmod(target, 0o700)
    shutil.rmtree(path, ignore_errors=True)

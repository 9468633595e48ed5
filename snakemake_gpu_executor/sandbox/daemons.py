"""Starts and stops the sandbox's daemons, as children of this process."""

import contextlib
import getpass
import ipaddress
import os
import random
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import psutil

from snakemake_gpu_executor.agent import processes
from snakemake_gpu_executor.model.errors import GpuError
from snakemake_gpu_executor.sandbox import cgroups, config
from snakemake_gpu_executor.schedulers.slurm.text import without_slurm

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
DATABASE_PROGRAMS = ("slurmdbd", "mariadbd")
ACCOUNT = "lab"
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/usr/local/sbin"])
TIMEOUT = 60.0
_AS_LOCALHOST = "import os, socket, sys; socket.sethostname('localhost'); os.execvp(sys.argv[1], sys.argv[1:])"


def missing_programs(names: tuple[str, ...] = PROGRAMS) -> list[str]:
    return [name for name in names if not shutil.which(name, path=SEARCH_PATH)]


class Sandbox:
    """While it is entered, Slurm's commands reach it through `environment`."""

    def __init__(self, cluster: config.Cluster) -> None:
        self._cluster = cluster
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}
        self._prefix: list[str] = []
        self._reservations = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if missing := missing_programs(PROGRAMS + DATABASE_PROGRAMS * self._cluster.has_database):
            raise GpuError(
                f"The sandbox needs {', '.join(missing)}. On Debian or Ubuntu: apt-get install slurmctld slurmd "
                "slurm-client munge" + " slurmdbd mariadb-server" * self._cluster.has_database
            )
        if self._cluster.confine and (obstacle := cgroups.obstacle()):
            raise GpuError(obstacle)
        # The path must be short, for the sake of the sockets inside.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.environment = without_slurm(os.environ) | {"SLURM_CONF": str(self.folder / "slurm.conf")}
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        controller = self.daemons.get("slurmctld")
        with contextlib.suppress(GpuError, subprocess.SubprocessError):
            if controller and controller.poll() is None and self.run("squeue", "-h"):
                self.run("scancel", f"--user={getpass.getuser()}")
                self._wait_for(lambda: not self.run("squeue", "-h"), "its jobs to end", timeout=5)
        # Step daemons and jobs detach from slurmd, but all of them carry our configuration's path.
        conf, ancestry = (
            self.environment["SLURM_CONF"],
            {os.getpid(), *(p.pid for p in psutil.Process().parents())},
        )
        for daemon in reversed(self.daemons.values()):
            daemon.kill()
            daemon.wait()
        processes.end_all(
            lambda: [p for p in psutil.process_iter() if p.pid not in ancestry and self._is_ours(p, conf)]
        )
        self._reservations.close()
        cgroups.remove(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _is_ours(self, process: psutil.Process, conf: str) -> bool:
        with contextlib.suppress(psutil.Error):
            is_step_daemon = process.name() == "slurmstepd"  # it overwrites its environment with a title
            if is_step_daemon and any(Path(file.path).parent == self.folder for file in process.open_files()):
                return True
        return processes.variable(process, "SLURM_CONF") == conf

    def run(self, *argv: str) -> str:
        environ = self.environment | {"PATH": SEARCH_PATH}
        return subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=TIMEOUT).stdout

    def start_daemon(self, name: str) -> None:
        """`slurmctld`, or a node's name. Also restarts one that was killed."""
        self._spawn(name, ["slurmctld", "-D"] if name == "slurmctld" else ["slurmd", "-D", "-N", name])

    def _start(self) -> None:
        cluster, folder = self._cluster, self.folder
        host, address = self._loopback_name()
        ports = reserve_ports(address, 3 + len(cluster.nodes), self._reservations)
        release = int(re.findall(r"\d+", subprocess.check_output([_which("slurmd"), "-V"], text=True))[0])
        config.write(cluster, folder, host, address, ports, release)
        if cluster.confine:
            cgroups.create(folder)
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(1024))
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        self._spawn("munged", ["munged", "-F", "--force", *(f"--{k}={folder}/munge.{v}" for k, v in files.items())])
        self._wait_for((folder / "munge.sock").exists, "munged")
        if cluster.has_database:
            self._start_accounting(ports[2])
        if cluster.qos:
            self._add_user()
        self.start_daemon("slurmctld")
        self._wait_for(lambda: _is_listening(address, ports[0]), "slurmctld")
        if cluster.qos:
            self._set_limits()
        for number in range(1, len(cluster.nodes) + 1):
            self.start_daemon(f"n{number}")
        idle = ("sinfo", "-h", "-a", "-N", "-t", "idle", "-o", "%N")
        self._wait_for(lambda: len(set(self.run(*idle).split())) == len(cluster.nodes), "the nodes")

    def _start_accounting(self, port: int) -> None:
        folder = self.folder
        common = ["--no-defaults", f"--datadir={folder}/db", f"--user={getpass.getuser()}"]
        # A server that starts deletes the temporary tables that it finds, another sandbox's too.
        common += [f"--tmpdir={folder}", "--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"]
        self.run("mariadb-install-db", *common, "--skip-test-db")
        # slurmdbd could make its database, but then connects a second time, which some MariaDB 11.8 clients botch.
        (folder / "db" / "slurm_acct_db").mkdir()
        listen = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/db.sock"]
        self._spawn("mariadbd", ["mariadbd", *common, *listen, "--skip-grant-tables"])
        self._wait_for(lambda: _is_listening("127.0.0.1", port), "the database")
        self._spawn("slurmdbd", ["slurmdbd", "-D"])
        self._wait_for(lambda: "cpu" in self.run("sacctmgr", "-n", "show", "tres"), "slurmdbd")

    def _add_user(self) -> None:
        """Before the controller starts, which refuses a partition whose QOS does not exist."""
        names, user = [line.split()[0] for line in self._cluster.qos], getpass.getuser()
        for name in set(names) - {"normal"}:
            self.administer("add", "qos", name)
        self.administer("add", "cluster", "sandbox")
        self.administer("add", "account", ACCOUNT)
        self.administer("add", "user", user, f"Account={ACCOUNT}", f"QOS={','.join(names)}", f"DefaultQOS={names[0]}")
        if user == "root":  # which has an account already
            self.administer("modify", "user", user, "set", f"DefaultAccount={ACCOUNT}")

    def _set_limits(self) -> None:
        self._wait_for(lambda: "gpu" in self.run("sacctmgr", "-n", "show", "tres"), "the database to learn of GPUs")
        for name, *settings in map(shlex.split, self._cluster.qos):
            if settings:
                self.administer("modify", "qos", name, "set", *settings)

    def administer(self, *words: str) -> None:
        argv = [_which("sacctmgr"), "--immediate", *words]
        done = subprocess.run(argv, env=self.environment, capture_output=True, text=True, timeout=TIMEOUT)
        if done.returncode:
            raise GpuError(f"The sandbox's `sacctmgr {shlex.join(words)}` failed: {done.stderr or done.stdout}".strip())

    def _loopback_name(self) -> tuple[str, str]:
        """Slurm listens on the address of the host's name. If that is not loopback, the daemons get another name."""
        host = socket.gethostname()
        with contextlib.suppress(OSError):
            if ipaddress.ip_address(address := socket.gethostbyname(host)).is_loopback:
                return host.partition(".")[0], address
        unprivileged = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
        self._prefix = ["unshare", "--uts", *unprivileged, sys.executable, "-c", _AS_LOCALHOST]
        if subprocess.run([*self._prefix, "true"], capture_output=True).returncode:
            raise GpuError(
                f"The sandbox listens on loopback only, but this machine's name resolves elsewhere. "
                f"Put the line `127.0.1.1 {host}` first in /etc/hosts."
            )
        return "localhost", "127.0.0.1"

    def _spawn(self, name: str, argv: list[str]) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            self.daemons[name] = subprocess.Popen(
                [*self._prefix, _which(argv[0]), *argv[1:]],
                env=self.environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the command, which may still have jobs to cancel
            )

    def _wait_for(self, is_ready: Callable[[], bool], what: str, timeout: float = TIMEOUT) -> None:
        give_up_at = time.monotonic() + timeout
        while not is_ready():
            dead = [name for name, daemon in self.daemons.items() if daemon.poll() is not None]
            if dead or time.monotonic() > give_up_at:
                name = (dead or list(self.daemons))[-1]
                log = (self.folder / f"{name}.log").read_text(errors="replace")[-2000:]
                raise GpuError(f"The sandbox gave up waiting for {what}. The log of {name} ends:\n{log}")
            time.sleep(0.05)


def _which(program: str) -> str:
    return shutil.which(program, path=SEARCH_PATH) or program


def _is_listening(address: str, port: int) -> bool:
    return any(c.laddr == (address, port) and c.status == "LISTEN" for c in psutil.net_connections("tcp4"))


def reserve_ports(address: str, count: int, held: contextlib.ExitStack) -> list[int]:
    """From below the ephemeral range, where no outgoing connection can take one meanwhile."""
    ports: list[int] = []
    for port in random.sample(range(10000, 20000), 1000):
        with contextlib.suppress(OSError):
            probe = held.enter_context(socket.socket())
            probe.bind((address, port))
            # From now on a daemon can listen there, but another sandbox's probe fails, even before the daemon is up.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            ports.append(port)
        if len(ports) == count:
            break
    return ports

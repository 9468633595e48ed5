"""Starts and stops a sandbox's daemons, as children of this process."""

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

# The programs that every sandbox needs.
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
# The further programs that accounting needs.
DATABASE_PROGRAMS = ("slurmdbd", "mariadbd")
# The user's account, in a sandbox that has a QOS.
ACCOUNT = "lab"
# Daemons are installed in folders that an ordinary user's PATH may lack.
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/usr/local/sbin"])
# The seconds that a command, or the start of a daemon, may take.
TIMEOUT = 60.0
# The seconds that cancelled jobs get to end when the sandbox is left, before they are killed.
CANCEL_TIMEOUT = 5.0
# The ports to choose from. They lie below the ephemeral range, so no outgoing
# connection can take one before its daemon listens.
PORTS = range(10000, 20000)
# The number of those that are probed.
MAX_PROBED_PORTS = 1000
# A Python program that renames its UTS namespace, and becomes the command in its arguments.
_AS_LOCALHOST = "import os, socket, sys; socket.sethostname('localhost'); os.execvp(sys.argv[1], sys.argv[1:])"


def missing_programs(names: tuple[str, ...] = PROGRAMS) -> list[str]:
    return [name for name in names if not shutil.which(name, path=SEARCH_PATH)]


class Sandbox:
    """A context manager that runs a cluster. Inside it, Slurm's commands reach the cluster through `environment`."""

    def __init__(self, cluster: config.Cluster) -> None:
        self._cluster = cluster
        # The daemons in the order of their start. A slurmd has its node's name.
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}
        # What to put before each daemon's command, if it needs another host name.
        self._daemon_prefix: list[str] = []
        self._reserved_ports = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._check_requirements()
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
        with contextlib.suppress(GpuError, subprocess.SubprocessError):
            self._cancel_jobs()
        for daemon in reversed(self.daemons.values()):
            daemon.kill()
            daemon.wait()
        self._end_detached_processes()
        self._reserved_ports.close()
        cgroups.remove(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *argv: str) -> str:
        """Run a command against the cluster, and return its output, even if it fails."""
        environ = self.environment | {"PATH": SEARCH_PATH}
        done = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=TIMEOUT)
        return done.stdout

    def administer(self, *words: str) -> None:
        """Change the accounting database with sacctmgr, and raise if that fails."""
        argv = [_which("sacctmgr"), "--immediate", *words]
        done = subprocess.run(argv, env=self.environment, capture_output=True, text=True, timeout=TIMEOUT)
        if done.returncode:
            message = f"The sandbox's `sacctmgr {shlex.join(words)}` failed: {done.stderr or done.stdout}"
            raise GpuError(message.strip())

    def start_daemon(self, name: str) -> None:
        """Start "slurmctld", or the slurmd of the node with this name. This also restarts one that was killed."""
        if name == "slurmctld":
            self._spawn(name, ["slurmctld", "-D"])
        else:
            prefix = cgroups.slurmd_prefix(self.folder) if self._cluster.confine else []
            self._spawn(name, [*prefix, _which("slurmd"), "-D", "-N", name])

    # Starting

    def _check_requirements(self) -> None:
        programs: tuple[str, ...] = PROGRAMS
        packages = "slurmctld slurmd slurm-client munge"
        if self._cluster.has_database:
            programs += DATABASE_PROGRAMS
            packages += " slurmdbd mariadb-server"
        if missing := missing_programs(programs):
            raise GpuError(f"The sandbox needs {', '.join(missing)}. On Debian or Ubuntu: apt-get install {packages}")
        if self._cluster.confine:
            obstacle = cgroups.obstacle()
            if obstacle:
                raise GpuError(obstacle)

    def _start(self) -> None:
        cluster = self._cluster
        endpoints = self._choose_endpoints()
        config.write(cluster, self.folder, endpoints, release=_slurm_release())
        if cluster.confine:
            cgroups.create(self.folder)
        self._start_munged()
        if cluster.has_database:
            self._start_accounting(endpoints.database_port)
        if cluster.qos:
            self._add_user()
        self.start_daemon("slurmctld")
        self._wait_for(lambda: _is_listening(endpoints.address, endpoints.slurmctld_port), "slurmctld")
        if cluster.qos:
            self._set_limits()
        for name in config.node_names(cluster):
            self.start_daemon(name)
        self._wait_for(self._are_all_nodes_idle, "the nodes")

    def _choose_endpoints(self) -> config.Endpoints:
        """Choose the daemons' address and ports.

        Slurm listens on the address of the host's name. If that is not
        loopback, the daemons run under the name localhost.
        """
        host = socket.gethostname()
        address = _loopback_address_of(host)
        if address:
            host = host.partition(".")[0]
        else:
            self._daemon_prefix = _prefix_to_run_as_localhost(host)
            host = "localhost"
            address = "127.0.0.1"
        ports = reserve_ports(address, 3 + len(self._cluster.nodes), self._reserved_ports)
        return config.Endpoints(
            host=host,
            address=address,
            slurmctld_port=ports[0],
            slurmdbd_port=ports[1],
            database_port=ports[2],
            node_ports=ports[3:],
        )

    def _start_munged(self) -> None:
        """Start the daemon that authenticates Slurm's messages, with a key for this sandbox alone."""
        key = self.folder / "munge.key"
        key.touch(mode=0o600)
        key.write_bytes(secrets.token_bytes(1024))
        munge_socket = config.munge_socket(self.folder)
        argv = [
            "munged",
            "-F",
            "--force",
            f"--key-file={key}",
            f"--socket={munge_socket}",
            f"--pid-file={self.folder}/munge.pid",
            f"--seed-file={self.folder}/munge.seed",
        ]
        self._spawn("munged", argv)
        self._wait_for(munge_socket.exists, "munged")

    def _start_accounting(self, database_port: int) -> None:
        """Start MariaDB on a new database, and then slurmdbd."""
        folder = self.folder
        common_options = [
            "--no-defaults",
            f"--datadir={folder}/db",
            f"--user={getpass.getuser()}",
            # A server that starts deletes the temporary tables that it finds, another sandbox's too.
            f"--tmpdir={folder}",
            "--innodb-log-file-size=8M",
            "--innodb-flush-log-at-trx-commit=0",
        ]
        self.run("mariadb-install-db", *common_options, "--skip-test-db")
        # slurmdbd could make its database, but then connects a second time,
        # which some MariaDB 11.8 clients botch.
        (folder / "db" / "slurm_acct_db").mkdir()
        argv = [
            "mariadbd",
            *common_options,
            "--bind-address=127.0.0.1",
            f"--port={database_port}",
            f"--socket={folder}/db.sock",
            "--skip-grant-tables",
        ]
        self._spawn("mariadbd", argv)
        self._wait_for(lambda: _is_listening("127.0.0.1", database_port), "the database")
        self._spawn("slurmdbd", ["slurmdbd", "-D"])
        self._wait_for(lambda: self._database_tracks("cpu"), "slurmdbd")

    def _add_user(self) -> None:
        """Add every QOS, and the user with an account.

        This comes before slurmctld's start, which refuses a partition whose
        QOS does not exist.
        """
        names = [line.split()[0] for line in self._cluster.qos]
        user = getpass.getuser()
        # Slurm makes the QOS "normal" itself.
        for name in set(names) - {"normal"}:
            self.administer("add", "qos", name)
        self.administer("add", "cluster", "sandbox")
        self.administer("add", "account", ACCOUNT)
        self.administer("add", "user", user, f"Account={ACCOUNT}", f"QOS={','.join(names)}", f"DefaultQOS={names[0]}")
        # root has an account already, which would stay its default.
        if user == "root":
            self.administer("modify", "user", user, "set", f"DefaultAccount={ACCOUNT}")

    def _set_limits(self) -> None:
        """Give each QOS its settings. A limit on GPUs needs slurmctld to have told the database of them."""
        self._wait_for(lambda: self._database_tracks("gpu"), "the database to learn of GPUs")
        for line in self._cluster.qos:
            name, *settings = shlex.split(line)
            if settings:
                self.administer("modify", "qos", name, "set", *settings)

    def _database_tracks(self, resource: str) -> bool:
        return resource in self.run("sacctmgr", "-n", "show", "tres")

    def _are_all_nodes_idle(self) -> bool:
        # A node is listed once for each of its partitions.
        listing = self.run("sinfo", "-h", "-a", "-N", "-t", "idle", "-o", "%N")
        return len(set(listing.split())) == len(self._cluster.nodes)

    def _spawn(self, name: str, argv: list[str]) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            self.daemons[name] = subprocess.Popen(
                [*self._daemon_prefix, _which(argv[0]), *argv[1:]],
                env=self.environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C is for the user's command, which may still have jobs to cancel.
                start_new_session=True,
            )

    def _wait_for(self, is_ready: Callable[[], bool], what: str, timeout: float = TIMEOUT) -> None:
        """Wait until `is_ready`. If a daemon dies, raise with its log, and after `timeout`, with the newest's."""
        deadline = time.monotonic() + timeout
        while not is_ready():
            dead = [name for name, daemon in self.daemons.items() if daemon.poll() is not None]
            if dead or time.monotonic() > deadline:
                suspects = dead or list(self.daemons)
                name = suspects[-1]
                log = (self.folder / f"{name}.log").read_text(errors="replace")
                raise GpuError(f"The sandbox gave up waiting for {what}. The log of {name} ends:\n{log[-2000:]}")
            time.sleep(0.05)

    # Stopping

    def _cancel_jobs(self) -> None:
        slurmctld = self.daemons.get("slurmctld")
        is_running = slurmctld is not None and slurmctld.poll() is None
        if is_running and self._has_jobs():
            self.run("scancel", f"--user={getpass.getuser()}")
            self._wait_for(lambda: not self._has_jobs(), "its jobs to end", timeout=CANCEL_TIMEOUT)

    def _has_jobs(self) -> bool:
        return bool(self.run("squeue", "-h"))

    def _end_detached_processes(self) -> None:
        """End the step daemons and jobs, which detach from slurmd and so outlive it."""
        spared = {parent.pid for parent in psutil.Process().parents()}
        spared.add(os.getpid())

        def find() -> list[psutil.Process]:
            others = (process for process in psutil.process_iter() if process.pid not in spared)
            return [process for process in others if self._is_ours(process)]

        processes.end_all(find)

    def _is_ours(self, process: psutil.Process) -> bool:
        """Return whether the process belongs to this sandbox, which shows in its SLURM_CONF."""
        # A step daemon overwrites its environment with a title, so its open files have to tell.
        with contextlib.suppress(psutil.Error):
            if process.name() == "slurmstepd":
                folders = [Path(file.path).parent for file in process.open_files()]
                if self.folder in folders:
                    return True
        return processes.variable(process, "SLURM_CONF") == self.environment["SLURM_CONF"]


def _which(program: str) -> str:
    return shutil.which(program, path=SEARCH_PATH) or program


def _slurm_release() -> int:
    """Return the first number of Slurm's version, as in 23 for 23.11."""
    version = subprocess.check_output([_which("slurmd"), "-V"], text=True)
    return int(re.findall(r"\d+", version)[0])


def _loopback_address_of(host: str) -> str | None:
    """Return the host's address, or None if it has none or another than loopback."""
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return None
    return address if ipaddress.ip_address(address).is_loopback else None


def _prefix_to_run_as_localhost(host: str) -> list[str]:
    """Return what to put before a command so that it finds this machine named localhost. Raises if that fails."""
    prefix = ["unshare", "--uts"]
    if os.geteuid() != 0:
        prefix += ["--map-current-user", "--keep-caps"]
    prefix += [sys.executable, "-c", _AS_LOCALHOST]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        raise GpuError(
            f"The sandbox listens on loopback only, but this machine's name resolves elsewhere. "
            f"Put the line `127.0.1.1 {host}` first in /etc/hosts."
        )
    return prefix


def _is_listening(address: str, port: int) -> bool:
    for connection in psutil.net_connections("tcp4"):
        if connection.laddr == (address, port) and connection.status == "LISTEN":
            return True
    return False


def reserve_ports(address: str, count: int, held: contextlib.ExitStack) -> list[int]:
    """Return free ports, which no other sandbox can choose until `held` is closed."""
    ports: list[int] = []
    for port in random.sample(PORTS, MAX_PROBED_PORTS):
        with contextlib.suppress(OSError):
            probe = held.enter_context(socket.socket())
            probe.bind((address, port))
            # From now on a daemon can listen there, but another sandbox's probe
            # fails, even before the daemon is up.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            ports.append(port)
        if len(ports) == count:
            break
    return ports

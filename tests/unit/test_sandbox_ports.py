"""Sandboxes that start side by side must not choose the same port."""

import contextlib
import socket

from snakemake_gpu_executor.sandbox import daemons


def test_a_port_is_kept_from_other_sandboxes_but_not_from_its_daemon(monkeypatch):
    # Both sandboxes probe the same ports, in the same order.
    monkeypatch.setattr(daemons.random, "sample", lambda ports, count: ports[:count])
    with contextlib.ExitStack() as held:
        first = daemons.reserve_ports("127.0.0.1", 3, held)
        second = daemons.reserve_ports("127.0.0.1", 3, held)
        assert len({*first, *second}) == 6
        socket.create_server(("127.0.0.1", first[0])).close()

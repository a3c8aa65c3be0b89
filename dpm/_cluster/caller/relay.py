"""A process that holds the connections of a large cluster's processes on one host.

It has one connection to the caller, whose descriptors therefore grow only with the hosts.
"""

from __future__ import annotations

import collections
import contextlib
import json
import pickle
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from dpm._base import connections, dialing
from dpm._cluster import wire
from dpm._cluster.caller.port import Arrival, Port
from dpm._cluster.wire import Packed


class RelayLink:
    """The caller's end."""

    def __init__(self, connection: Connection[Any, Any], address: connections.Address) -> None:
        self.connection, self.address = connection, address

    def send(self, pid: int, role: str, pickled: Packed) -> None:
        with contextlib.suppress(OSError):  # its death is noticed on reading
            self.connection.send((pid, role))
            self.connection.send_bytes(wire.view(pickled))

    def read(self) -> tuple[int, Arrival] | None:
        """Return a pid and what has come from it, or None once the relay has ended."""
        try:
            pid, arrival = self.connection.recv()
        except (EOFError, OSError):
            return None
        return pid, arrival

    def close(self) -> None:
        self.connection.close()
        if self.address.host == socket.gethostname():  # where it is killed with its launch
            dialing.remove_socket(self.address.path)


class _Relay:
    def __init__(self, caller: connections.Address, launch: int) -> None:
        self._ports = collections.defaultdict[int, Port](Port)
        self._joining, self._sending = threading.Lock(), threading.Lock()
        self.server = connections.Server(self._attend, None)
        path, key = self.server.address.path, self.server.address.key
        hello = {"ask": "relay", "launch": launch, "host": socket.gethostname()}
        with self._sending:  # a process may come as soon as the caller knows
            self._caller = connections.connect(caller, hello | {"path": path, "key": key})

    def _pass_up(self, pid: int, arrival: Arrival) -> None:
        with self._sending:
            self._caller.send_bytes(pickle.dumps((pid, arrival), pickle.HIGHEST_PROTOCOL))

    def _attend(self, connection: Connection[Any, Any], request: connections.Request) -> None:
        """The thread of a process's last connection goes on to read them all."""
        with self._joining:
            pid, port = request["pid"], self._ports[request["pid"]]
            if not port.add(request["role"], connection):
                return
        self._pass_up(pid, Arrival([], is_greeting=True))
        while port.is_open and port.poll(waits=True):
            self._pass_up(pid, arrival := port.read())
            if arrival.has_ended:
                del self._ports[pid]

    def pass_down(self) -> None:
        """Return when the caller has ended the launch, or has gone."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                (pid, role), pickled = self._caller.recv(), self._caller.recv_bytes()
                if port := self._ports.get(pid):
                    port.send(role, pickled)


def main() -> None:
    caller, launch = json.load(sys.stdin)
    connections.allow_most_open_files()
    relay = _Relay(connections.Address(*caller), launch)
    with contextlib.closing(relay.server):
        relay.pass_down()

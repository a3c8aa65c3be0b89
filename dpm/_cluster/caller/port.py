"""The far ends of one process's connections, in the caller or in a relay."""

from __future__ import annotations

import contextlib
import os
import select
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from dpm._cluster import wire
from dpm._cluster.messages import ROLES
from dpm._cluster.wire import Packed

STREAMS = ROLES[:2]
READ_BYTES = 1 << 20


class Arrival(NamedTuple):
    """What a process has sent since the last look."""

    output: list[tuple[str, bytes]]  # each with its stream
    message: Packed | None = None
    has_ended: bool = False
    is_greeting: bool = False  # a relay's news of another process


class Port:
    """``on_close`` gets each descriptor before it is closed."""

    def __init__(self, on_close: Callable[[int], None] = lambda descriptor: None) -> None:
        self._connections: dict[str, Connection[Any, Any]] = {}
        self._poller = select.poll()
        self._on_close = on_close

    @property
    def is_open(self) -> bool:
        return bool(self._connections)

    def add(self, role: str, connection: Connection[Any, Any]) -> list[int]:
        """Return the descriptors to wait for, once the port has all its connections."""
        self._connections[role] = connection
        if len(self._connections) < len(ROLES):
            return []
        descriptors = [self._connections[role].fileno() for role in (*STREAMS, "messages")]
        for descriptor in descriptors:
            self._poller.register(descriptor, select.POLLIN)
        return descriptors

    def send(self, role: str, message: Packed) -> None:
        with contextlib.suppress(OSError, KeyError):  # its death is noticed on reading
            self._connections[role].send_bytes(wire.view(message))

    def poll(self, waits: bool = False) -> bool:
        return bool(self._poller.poll(None if waits else 0))

    def _drop(self, role: str) -> None:
        connection = self._connections.pop(role)
        self._on_close(connection.fileno())
        with contextlib.suppress(KeyError):
            self._poller.unregister(connection.fileno())
        connection.close()

    def _read_output(self) -> tuple[list[tuple[str, bytes]], bool]:
        """Return the output so far, and whether a message is waiting."""
        ready, output = dict(self._poller.poll(0)), []
        for stream in STREAMS:
            if stream in self._connections and self._connections[stream].fileno() in ready:
                data = b""
                with contextlib.suppress(OSError):
                    data = os.read(self._connections[stream].fileno(), READ_BYTES)
                if data:
                    output.append((stream, data))
                else:
                    self._drop(stream)
        if output:
            ready = dict(self._poller.poll(0))
        messages = self._connections.get("messages")
        return output, messages is not None and messages.fileno() in ready

    def read(self) -> Arrival:
        """Output comes no later than the message that was sent after it."""
        output, has_message = self._read_output()
        if not has_message:
            return Arrival(output)
        message = None
        try:
            message = wire.receive(self._connections["messages"].fileno())
        except (EOFError, OSError):
            self._drop("messages")
            self._drop("signals")
        if output:
            output += self._read_output()[0]
        return Arrival(output, message, message is None)

    def close(self) -> None:
        for role in list(self._connections):
            self._drop(role)

"""The supervisor's end of a link."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from dpm._base import connections
from dpm._link.frames import Data, Frame, decode, encode


class LinkEnd:
    def __init__(self, launch: int, write: Callable[[bytes], None]) -> None:
        self.launch, self._write = launch, write

    def send(self, id_: int, message: Any, data: Data = b"") -> None:
        self._write(encode(id_, message) + data)

    def hang_up(self) -> None:
        """End the link, unless its connection is another's."""


class ConnectedEnd(LinkEnd):
    """It writes in a thread, so that a process that has stalled holds up nobody else."""

    def __init__(self, launch: int, connection: Connection[Any, Any]) -> None:
        super().__init__(launch, self._put)
        self._connection = connection
        self._unsent = queue.SimpleQueue[bytes]()
        self._writer = threading.Thread(target=self._pass_on, name="dpm link", daemon=True)
        self._lock = threading.Lock()

    def _put(self, frame: bytes) -> None:
        with self._lock:
            if not self._connection.closed:
                self._unsent.put(frame)
                if self._writer.ident is None:  # most links under --recover never need one
                    self._writer.start()

    def hang_up(self) -> None:
        with self._lock:
            connections.hang_up(self._connection)

    def _pass_on(self) -> None:
        with contextlib.suppress(OSError):
            while frame := self._unsent.get():
                self._connection.send_bytes(frame)

    def read(self) -> Iterator[Frame]:
        """Yield the frames until the link ends or brings what is none, and then close it."""
        with contextlib.suppress(EOFError, OSError, ValueError, KeyError, TypeError):
            while True:
                yield decode(self._connection.recv_bytes())
        with self._lock, self._connection:
            connections.hang_up(self._connection)
            self._unsent.put(b"")
            if self._writer.ident is not None:
                self._writer.join()

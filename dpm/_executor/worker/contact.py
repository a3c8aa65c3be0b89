"""How foremen and workers reach their manager."""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from dpm import _core
from dpm._base import connections, mpi_library, request_forms, time_limits
from dpm._base.errors import Error
from dpm._executor import parcels
from dpm._executor.messages import VARIABLE
from dpm._files import script

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

HANGUPS = EOFError, OSError


class WorkersWorld:
    """What ``dpm.current_world()`` gives a task."""

    def __init__(self, comm: Intracomm | None = None) -> None:
        self._comm = comm
        self.rank, self.size = (comm.rank, comm.size) if comm else (0, 1)

    @property
    def comm(self) -> Intracomm:
        """A worker of one process starts MPI only if a task asks for this."""
        own: Intracomm = mpi_library.load().COMM_SELF if self._comm is None else self._comm
        return own


def prepare_process() -> tuple[connections.Address, int]:
    """Begin a process that the manager has launched. Returns its address, and our number."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    script.stop_listening()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    address, number = json.loads(os.environ.pop(VARIABLE))
    return connections.Address(*address), number


def _connect(address: connections.Address, request: connections.Request) -> Connection[Any, Any]:
    try:
        connection = connections.connect(address, request)
    except Error as error:
        if address.host == os.uname().nodename:  # the executor has been shut down meanwhile
            raise EOFError from None
        raise SystemExit(f"dpm: {error}") from None
    connections.expect_answers(connection, time_limits.grace_seconds())
    return connection


def open_link(address: connections.Address, foreman: int) -> Connection[Any, Any]:
    return _connect(address, request_forms.for_link(foreman))


def ask_for_work(address: connections.Address, worker: int) -> Connection[Any, Any]:
    """The connection brings the set-up, and takes the answer to it. Then it carries tasks."""
    return _connect(address, {"ask": "work", "worker": worker})


def take_frames(stream: _core.Stream, handle: Callable[[int, int, Any], Any | None]) -> None:
    """Until the manager hangs up, pass on each frame, and send any result back."""
    with contextlib.suppress(EOFError):
        while True:
            kind, number, payload = stream.receive()
            if result := handle(kind, number, payload):
                stream.send(_core.RESULT, number, 0, b"", parcels.pack(result))
            del payload, result

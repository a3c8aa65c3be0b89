"""The caller's side of its manager: the process, the sockets to it, and the questions for it."""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
import threading
from multiprocessing.connection import Connection
from typing import Any

from dpm import _core
from dpm._base import connections, entry_points
from dpm._base.environment import for_new_job
from dpm._base.errors import SpawnError
from dpm._executor.caller.output import Output
from dpm._link import frames


class ManagerLink:
    """The manager waits to be told its Settings."""

    def __init__(
        self, name: str, variables: dict[str, str], cpus: set[int], has_near_workers: bool
    ) -> None:
        self.name = name
        self.address: connections.Address | None = None
        self.output = Output()
        self._telling = threading.Lock()
        own, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        for sock in *own, *theirs:
            sock.setblocking(True)  # whatever the script's default timeout
        descriptors = [sock.fileno() for sock in theirs]
        command = entry_points.python_command("dpm._executor.start")
        try:
            self._process = subprocess.Popen(
                [*command, json.dumps([descriptors, sorted(cpus), has_near_workers])],
                env=for_new_job() | variables,
                stdin=subprocess.DEVNULL,
                stdout=self.output.write_ends.get("stdout"),
                stderr=self.output.write_ends.get("stderr"),
                pass_fds=descriptors,
                start_new_session=True,  # an interrupt is for the caller alone
            )
        finally:
            self.output.close_write_ends()
            for sock in theirs:
                sock.close()
        self._sockets = own[:2]
        self.tasks, self.results = (_core.create_stream(it.fileno(), False) for it in own[:2])
        self.control: Connection[Any, Any] = Connection(own[2].detach())

    def tell(self, message: Any, data: bytes = b"") -> None:
        with self._telling, contextlib.suppress(OSError):  # its end is noticed on reading
            frames.send(self.control, message, data)

    def ask(self, request: connections.Request) -> Any:
        """Ask as the shell would. On a connection of its own, it holds up no other thread."""
        assert self.address is not None
        with connections.connect(self.address._replace(tcp=None), request) as connection:
            try:
                reply = json.loads(connection.recv_bytes())
            except (EOFError, OSError):
                raise SpawnError("the executor ended before it answered") from None
        if "error" in reply:
            raise SpawnError(reply["error"])
        return reply["answer"]

    def wait(self) -> int:
        return self._process.wait()

    def close(self) -> None:
        """Nothing may use the streams any more."""
        self.output.close()
        with self._telling:
            self.control.close()
        for sock in self._sockets:
            sock.close()

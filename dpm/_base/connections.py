"""Control connections: a Unix socket in a private directory, and between hosts TLS over TCP.

Both ends prove that they know the key, by the standard library's HMAC challenge, before anything
else is read. A connection then opens with one JSON request. dialing.py is the client's side.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from dpm._base import dialing, networks, request_forms, tunnel
from dpm._base.dialing import Address as Address
from dpm._base.dialing import Request as Request
from dpm._base.errors import Error, UsageError
from dpm._base.run_options import RUN_OPTIONS

_MOST_STRANGERS = 64  # connections that have yet to authenticate
_STRANGER_SECONDS = 0.5  # after which the oldest gives way to another
_REQUEST_BYTES = 1 << 22
_LONGEST_FOLDER = 80  # a socket's path holds 108 bytes


def expect_answers(connection: Connection[Any, Any], seconds: float) -> None:
    """Have a connection fail once its other host has been silent that long."""
    tunnel.expect_answers(connection.fileno(), seconds)


def hang_up(connection: Connection[Any, Any]) -> None:
    """End a connection that another thread may be reading, and will close."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as sock:
        sock.shutdown(socket.SHUT_RDWR)


def send_json(connection: Connection[Any, Any], value: Any) -> None:
    connection.send_bytes(json.dumps(value).encode())


def connect(address: Address, request: Request) -> Connection[Any, Any]:
    """Authenticate both ways, and send the request."""
    return Connection(dialing.connect(address, request).detach())


def allow_most_open_files() -> None:
    """For a process of dpm's own that holds a connection to each of many others."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def require_reach(far_hosts: list[str]) -> None:
    if far_hosts and not networks.chosen(spans_hosts=True):
        raise UsageError(
            f"processes on {far_hosts[0]} must reach this one by TCP, which DPM_LISTEN has turned "
            "off. Unset it"
        )


def _place_for_sockets() -> str:
    """Under ``dpm run`` it is the supervisor's folder, which goes with all that the dead left."""
    terms = RUN_OPTIONS.terms
    folder = os.path.dirname(Address(*terms[0]).path) if terms else ""
    if not os.path.isdir(folder):  # as on another host
        folder = tempfile.gettempdir()
    return folder if len(folder) < _LONGEST_FOLDER else "/tmp"


class Server:
    """Calls ``serve(connection, request)`` in a thread for each sound request with the key."""

    def __init__(
        self, serve: Callable[[Connection[Any, Any], Request], None], where: str | None
    ) -> None:
        """``where`` is the address for TCP, if any."""
        self._serve = serve
        self._strangers: dict[socket.socket, float] = {}  # each with the time at which it came
        self._greeted = threading.Condition()
        self._closing, self._listeners = threading.Event(), list[socket.socket]()
        listener, tcp = networks.listen(where) if where else (None, None)
        folder = tempfile.mkdtemp(prefix=dialing.FOLDER_PREFIX, dir=_place_for_sockets())
        path = os.path.join(folder, dialing.SOCKET_NAME)
        near = socket.create_server(path, family=socket.AF_UNIX, backlog=networks.BACKLOG)
        self.address = Address(socket.gethostname(), path, tcp, os.urandom(32).hex())
        for each in filter(None, (listener, near)):
            self._start_accepting(each)

    def listen(self, where: str) -> None:
        """Take TCP connections too, from now on."""
        listener, tcp = networks.listen(where)
        self.address = self.address._replace(tcp=tcp)
        self._start_accepting(listener)

    def _start_accepting(self, listener: socket.socket) -> None:
        self._listeners.append(listener)
        listener.setblocking(True)  # whatever the script's default timeout
        threading.Thread(
            target=self._accept, args=[listener], name="dpm control", daemon=True
        ).start()

    def _accept(self, listener: socket.socket) -> None:
        while not self._closing.is_set():
            try:
                self._admit(listener.accept()[0])
            except (OSError, RuntimeError, Error):  # closing, or out of descriptors or threads
                self._closing.wait(0.05)
        listener.close()

    def _make_room(self) -> None:
        with self._greeted:
            while len(self._strangers) >= _MOST_STRANGERS:
                oldest, since = next(iter(self._strangers.items()))
                if (left := since + _STRANGER_SECONDS - time.monotonic()) > 0:
                    self._greeted.wait(left)
                    continue
                del self._strangers[oldest]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)

    def _admit(self, sock: socket.socket) -> None:
        self._make_room()
        if is_tunnelled := sock.family != socket.AF_UNIX:
            sock = tunnel.wrap(sock, self.address.key, is_server=True)
        with self._greeted:
            self._strangers[sock] = time.monotonic()
        arguments = sock, is_tunnelled
        threading.Thread(target=self._greet, args=arguments, name="dpm client", daemon=True).start()

    def _greet(self, sock: socket.socket, is_tunnelled: bool) -> None:
        key = bytes.fromhex(self.address.key)
        # Whatever a client does wrong ends its own connection, and nothing else.
        with contextlib.suppress(Exception):
            with sock:
                try:
                    dialing.begin_handshake(sock, is_tunnelled)
                    connection = Connection(os.dup(sock.fileno()))
                    deliver_challenge(connection, key)
                finally:  # before the client can take itself for connected
                    with self._greeted:
                        self._strangers.pop(sock, None)
                        self._greeted.notify()
                answer_challenge(connection, key)
                request = json.loads(connection.recv_bytes(_REQUEST_BYTES))
                dialing.set_deadline(sock, 0)
            if not isinstance(request, dict):
                connection.close()
            elif problem := request_forms.find_problem(request):
                with connection:
                    send_json(connection, {"error": problem})
            else:
                self._serve(connection, request)

    def close(self) -> None:
        self._closing.set()
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        shutil.rmtree(os.path.dirname(self.address.path), ignore_errors=True)
        if self.address.tcp:
            tunnel.release()

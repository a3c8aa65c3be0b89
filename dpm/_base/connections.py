"""Control connections: a Unix socket in a private directory, and TCP if it is asked for.

Both ends prove that they know the key, by the standard library's HMAC challenge, before anything
else is read. A connection then opens with one JSON request.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import resource
import secrets
import select
import shutil
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

from dpm._base import request_forms
from dpm._base.errors import Error, Timeout, UsageError
from dpm._base.run_options import RUN_OPTIONS

Request = dict[str, Any]

_HANDSHAKE_SECONDS, _RETRY_SECONDS = 10.0, 0.5
_BACKLOG = 4096
_MOST_STRANGERS = 32  # connections that have yet to authenticate; the oldest gives way
_REQUEST_BYTES = 1 << 22
_LONGEST_FOLDER = 80  # a socket's path holds 108 bytes
_FOLDER_PREFIX, _SOCKET_NAME = "dpm-", "control"


class Address(NamedTuple):
    host: str
    path: str  # of the Unix socket
    tcp: tuple[str, int] | None
    key: str


def _set_deadline(sock: socket.socket, seconds: float) -> None:
    """A Connection reads the descriptor itself, so Python's timeouts do not apply."""
    span = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, span)


def _as_connection(sock: socket.socket) -> Connection[Any, Any]:
    sock.setblocking(True)
    _set_deadline(sock, _HANDSHAKE_SECONDS)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(os.dup(sock.fileno()))


def expect_answers(connection: Connection[Any, Any], seconds: float) -> None:
    """Have a connection fail once its other host has been silent that long."""
    with socket.socket(fileno=os.dup(connection.fileno())) as sock:
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            limit_ms = int(min(seconds * 1e3, 2**31 - 1))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit_ms)


def hang_up(connection: Connection[Any, Any]) -> None:
    """End a connection that another thread may be reading, and will close."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as sock:
        sock.shutdown(socket.SHUT_RDWR)


def send_json(connection: Connection[Any, Any], value: Any) -> None:
    connection.send_bytes(json.dumps(value).encode())


def remove_socket(path: str) -> None:
    folder, name = os.path.split(path)
    if name == _SOCKET_NAME and os.path.basename(folder).startswith(_FOLDER_PREFIX):
        with contextlib.suppress(OSError):
            os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _dial(address: Address) -> socket.socket:
    if address.host == socket.gethostname():
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(_HANDSHAKE_SECONDS)
            sock.connect(address.path)
            return sock
        except OSError:  # a batch job may have a /tmp of its own
            sock.close()
            if address.tcp is None:
                raise
    if address.tcp is None:
        raise UsageError(
            f"the job is on {address.host} and does not listen to other hosts. Run this command "
            "there, or start the job with DPM_LISTEN set to an address of its host"
        )
    return socket.create_connection((address.tcp[0], address.tcp[1]), _HANDSHAKE_SECONDS)


def _open(address: Address, request: Request) -> Connection[Any, Any]:
    """A server that many reach at once hangs up on some, who then come again."""
    key, deadline = bytes.fromhex(address.key), time.monotonic() + _HANDSHAKE_SECONDS
    while True:
        with _dial(address) as sock, contextlib.ExitStack() as undo:
            try:
                connection = undo.enter_context(_as_connection(sock))
                answer_challenge(connection, key)
                deliver_challenge(connection, key)
                send_json(connection, request)
                _set_deadline(sock, 0)
                undo.pop_all()
                return connection
            except (EOFError, ConnectionError):
                if time.monotonic() > deadline:
                    raise
        time.sleep(random.SystemRandom().uniform(0, _RETRY_SECONDS))


def connect(address: Address, request: Request) -> Connection[Any, Any]:
    """Authenticate both ways, and send the request."""
    try:
        return _open(address, request)
    except (BlockingIOError, TimeoutError):
        raise Timeout(
            f"the job did not answer within {_HANDSHAKE_SECONDS:g} s. It may be suspended, or in "
            "a long call that holds Python's global lock"
        ) from None
    except (AuthenticationError, AssertionError):
        raise Error("the job refused the key: its entry belongs to another job") from None
    except (OSError, EOFError) as error:
        raise Error(f"cannot reach the job on {address.host}: {error or 'it hung up'}") from None


def allow_most_open_files() -> None:
    """For a process of dpm's own that holds a connection to each of many others."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def require_reach(far_hosts: list[str]) -> None:
    if far_hosts and not chosen_address():
        raise UsageError(
            f"processes on {far_hosts[0]} must reach this one by TCP, which is off by default. Set "
            "DPM_LISTEN to an address of this host"
        )


def _split_port(where: str) -> tuple[str, str, str]:
    return where.rpartition(":") if where.count(":") == 1 else (where, "", "0")


def chosen_address(with_port: bool = True) -> str | None:
    """Return where the user has asked for TCP. A fixed port is for the job's first status alone."""
    where = os.environ.get("DPM_LISTEN") or None
    return where if with_port or not where else _split_port(where)[0]


def own_address_towards(address: Address) -> str | None:
    """Return this host's address on the network in which that server listens, if it uses TCP."""
    if address.tcp is None:
        return None
    if address.host == socket.gethostname():
        return chosen_address(with_port=False)
    family, kind, _, _, far_end = socket.getaddrinfo(*address.tcp, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(far_end)  # which only chooses a route
        return str(probe.getsockname()[0])


def _listen_on_tcp(where: str) -> socket.socket:
    host, _, port = _split_port(where)
    try:
        family = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, int(port)), family=family, backlog=_BACKLOG)
    except (OSError, ValueError, OverflowError) as error:
        raise ValueError(
            f"cannot listen on {where!r} ({error}). DPM_LISTEN must be a name or an address of "
            "this host, with :PORT if you need a fixed one"
        ) from None


def _place_for_sockets() -> str:
    """Under ``--recover`` it is the supervisor's folder, which goes with all that the dead left."""
    supervisor = RUN_OPTIONS.supervisor
    folder = os.path.dirname(Address(*supervisor[0]).path) if supervisor else ""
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
        self._strangers: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        tcp = None
        self._listeners = [_listen_on_tcp(where)] if where else []
        if where:
            host, port = self._listeners[0].getsockname()[:2]
            tcp = socket.gethostname() if host in ("0.0.0.0", "::") else host, port
        folder = tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=_place_for_sockets())
        path = os.path.join(folder, _SOCKET_NAME)
        self._listeners.append(socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG))
        self.address = Address(socket.gethostname(), path, tcp, secrets.token_hex(32))
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="dpm control", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        listeners, poller = {s.fileno(): s for s in self._listeners}, select.poll()
        for descriptor, listener in listeners.items():
            listener.setblocking(False)
            poller.register(descriptor, select.POLLIN)
        while not self._closing.is_set():
            for descriptor, _ in poller.poll():
                try:
                    self._admit(listeners[descriptor].accept()[0])
                except (OSError, RuntimeError):  # closing, or out of descriptors or threads
                    self._closing.wait(0.05)
        for listener in self._listeners:
            listener.close()

    def _admit(self, sock: socket.socket) -> None:
        with self._lock:
            self._strangers[sock] = None
            if len(self._strangers) > _MOST_STRANGERS:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        threading.Thread(target=self._greet, args=(sock,), name="dpm client", daemon=True).start()

    def _greet(self, sock: socket.socket) -> None:
        key = bytes.fromhex(self.address.key)
        # Whatever a client does wrong ends its own connection, and nothing else.
        with contextlib.suppress(Exception):
            with sock:
                try:
                    connection = _as_connection(sock)
                    deliver_challenge(connection, key)
                    answer_challenge(connection, key)
                    request = json.loads(connection.recv_bytes(_REQUEST_BYTES))
                    _set_deadline(sock, 0)
                finally:
                    with self._lock:
                        self._strangers.pop(sock, None)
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
